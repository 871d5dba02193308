"""Which named adapter lies in which of the model's slots. Only the engine's thread uses this."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

from acdir_server.config.engine_config import EngineConfig
from acdir_server.config.identity import adapter_identity
from acdir_server.config.lora_modules import LoraModule
from acdir_server.engine.loading.models import Models
from acdir_server.errors import CheckpointError, RequestError
from acdir_server.networks.lora.slots import Updates, read_updates, write_slot
from acdir_server.networks.models.transformer import Transformer


class LoadedAdapter(NamedTuple):
    slot: int = 0  # 0 is the base model.
    version: int = 0  # Differs between any two loads, so that no cached prefix outlives its weights.
    module: LoraModule | None = None


class AdapterSlots:
    def __init__(self, config: EngineConfig, models: Models) -> None:
        self.identities: dict[str, dict[str, Any]] = {}  # Each adapter's keys in a stats row.
        self._config, self._loaded, self._versions = config, dict[str, LoadedAdapter](), itertools.count(1)
        for module in config.adapters.served.values():
            self._write(module, *self._read(module, models), models)

    def find(self, name: str | None) -> LoadedAdapter:
        if name is not None and name not in self._loaded:
            raise RequestError(f"The adapter {name} was unloaded before the request began. Load it again.", "model")
        return LoadedAdapter() if name is None else self._loaded[name]

    def serve(self, wanted: Mapping[str, LoraModule], models: Models) -> None:
        """Hold exactly these adapters. No request may be running. A bad file changes nothing."""
        new = []
        for name, module in wanted.items():
            held = self._loaded.get(name, LoadedAdapter()).module
            if module.pinned_hash and not (held and (held.path, held.pinned_hash) == (module.path, module.pinned_hash)):
                # Under Ray, this node has its own copy of a hub's files.
                here = replace(self._config.adapters.read(name, module.path), pinned_hash=module.pinned_hash)
                new.append((here, *self._read(here, models)))
        for name in self._loaded.keys() - wanted.keys():
            del self._loaded[name], self.identities[name]
        for module, updates, identity in new:
            self._write(module, updates, identity, models)

    def _read(self, module: LoraModule, models: Models) -> tuple[Updates, dict[str, Any]]:
        updates = read_updates(module.files, models.dtype, not self._config.options.random_weights)
        identity = adapter_identity(module)
        if module.pinned_hash not in (None, identity["adapter_hash"]):
            raise CheckpointError(
                f"The files of the adapter {module.name} changed after its loading began. Load it again."
            )
        return updates, identity

    def _write(self, module: LoraModule, updates: Updates, identity: dict[str, Any], models: Models) -> None:
        taken = {each.slot for name, each in self._loaded.items() if name != module.name}
        slot = min(set(range(1, self._config.adapters.slots + 1)) - taken)
        write_slot(cast(Transformer, models.actor), slot, updates)
        self._loaded[module.name] = LoadedAdapter(slot, next(self._versions), module)
        self.identities[module.name] = identity
