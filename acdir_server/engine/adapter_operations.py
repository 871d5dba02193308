"""Loading and unloading adapters while an engine runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from acdir_server.config.engine_config import EngineConfig
from acdir_server.config.identity import adapter_identity
from acdir_server.config.lora_modules import LoraModule
from acdir_server.engine.operation import Operation
from acdir_server.errors import RequestError
from acdir_server.settings.named_paths import absolute_if_local

if TYPE_CHECKING:
    from acdir_server.engine.core import EngineCore


@dataclass(frozen=True)
class _ChangeAdapters(Operation):
    """`prepare` lists all adapters that are to be served, so a restarted replica needs only the last change."""

    name: str
    served: Mapping[str, LoraModule] = field(default_factory=dict, kw_only=True)

    def check(self, config: EngineConfig) -> None:
        if module := self.served.get(self.name):
            config.adapters.read(module.name, module.path)

    def apply(self, core: "EngineCore") -> None:
        core.adapters.serve(self.served, core.models)

    def record(self, config: EngineConfig) -> None:
        config.adapters.served = dict(self.served)

    def replaces(self, earlier: Operation) -> bool:
        return isinstance(earlier, _ChangeAdapters)


@dataclass(frozen=True)
class LoadAdapter(_ChangeAdapters):
    path: str
    in_place: bool = False

    def prepare(self, config: EngineConfig) -> Self:
        adapters = config.adapters
        if self.name in adapters.served and not self.in_place:
            raise RequestError(f"The adapter {self.name} is loaded. To replace it, set load_inplace.", "lora_name")
        if len(adapters.served.keys() | {self.name}) > adapters.slots > 0:
            raise RequestError(f"All {adapters.slots} slots hold an adapter. Unload one, or raise --max_loras.")
        module = adapters.read(self.name, absolute_if_local(self.path))
        module.warn_of_tokenizer()
        pinned = replace(module, pinned_hash=adapter_identity(module)["adapter_hash"])
        return replace(self, served={**adapters.served, self.name: pinned})


@dataclass(frozen=True)
class UnloadAdapter(_ChangeAdapters):
    def prepare(self, config: EngineConfig) -> Self:
        served = dict(config.adapters.served)
        if not served.pop(self.name, None):
            problem = f"No adapter is called {self.name[:140]!r}. See /v1/models."
            raise RequestError(problem, "lora_name", "model_not_found")
        return replace(self, served=served)
