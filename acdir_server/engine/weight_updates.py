"""The operations that replace the actor's weights. The tokenizer, the defaults, critics and adapters stay."""

import hashlib
import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from acdir_server.config.engine_config import EngineConfig
from acdir_server.config.identity import actor_hash, actor_stamps, fingerprint
from acdir_server.config.run_state import ServedCheckpoint
from acdir_server.config.same_model import check_same_model
from acdir_server.engine.loading.host_memory import check_host_room
from acdir_server.engine.operation import Operation
from acdir_server.errors import CheckpointError, UsageError
from acdir_server.networks.loader.checkpoint import first_line

if TYPE_CHECKING:
    from torch import Tensor

    from acdir_server.engine.core import EngineCore

log = logging.getLogger(__name__)

NamedTensors = Mapping[str, "Tensor"] | Iterable[tuple[str, "Tensor"]]
_TENSORS_AT_ONCE = 8


def check_can_update(config: EngineConfig, problem: str = "The weights cannot be updated") -> None:
    if config.adapter_folder:
        raise UsageError(f"{problem}, since --adapter_path is merged into them. Give the adapter in --lora_modules.")


@dataclass(frozen=True)
class UpdateFromDisk(Operation):
    """`prepare` fills in the folder and its hashes, so that every replica loads the same bytes or none."""

    name: str  # The path as the caller gave it.
    folder: str = ""
    remedy: str = "The old weights stay."
    hashes: Mapping[str, str | None] = field(default_factory=dict)
    stamps: tuple[str, ...] = ()  # Of the files that were hashed. A file with the same stamp needs no second reading.

    def prepare(self, config: EngineConfig) -> Self:
        check_can_update(config)
        try:
            folder = Path(self.folder or self.name).expanduser().absolute()
            if not (self.name and folder.is_dir()):
                raise CheckpointError(f"{self.name!r} is no folder on the server. Give a checkpoint's folder there.")
            check_same_model(config, folder := folder.resolve())
            stamps = actor_stamps(folder)
            hashes = {"actor_hash": actor_hash(folder), "actor_fingerprint": fingerprint(folder)}
        except CheckpointError as error:
            raise CheckpointError(f"{error} {self.remedy}") from error
        except (OSError, RuntimeError) as error:  # RuntimeError is for an unknown ~user, or a loop of links.
            raise CheckpointError(f"{self.name!r} cannot be read ({first_line(error)}). {self.remedy}") from error
        return replace(self, folder=str(folder), hashes=hashes, stamps=stamps)

    def check(self, config: EngineConfig) -> None:
        folder = Path(self.folder)
        if actor_stamps(folder) != self.stamps and actor_hash(folder) != self.hashes["actor_hash"]:
            raise CheckpointError(
                f"{folder} has changed since the update was asked for, or differs between nodes. Write each checkpoint "
                "to a new folder that all nodes share, and update again."
            )

    def apply(self, core: "EngineCore") -> None:
        from acdir_server.engine.loading.models import refuse_to_round_merged_adapter
        from acdir_server.engine.loading.reload import check_room_to_stage, replace_weights
        from acdir_server.networks.loader.live_weights import Staged, stage_folder

        def stage(network: Any) -> Staged:
            self.check(core.config)  # A replica that restarts comes here long after `prepare`.
            staged = stage_folder(network, Path(self.folder), core.models.dtype, core.config.calibrates)
            self.check(core.config)
            return staged

        if not core.config.options.actor_forward_dtype and core.facts["dtype"] != "float32":
            refuse_to_round_merged_adapter(Path(self.folder), self.name)
        check_room_to_stage(core)
        replace_weights(core, stage, {"actor": self.name, **self.hashes, **_no_longer_random(core.config)})
        log.info("Now serving the weights of %r, with the hash %s.", self.name, self.hashes["actor_hash"])

    def record(self, config: EngineConfig) -> None:
        config.state.checkpoint, config.state.weights_dropped = ServedCheckpoint(self.name, self.folder), False

    def replaces(self, earlier: Operation) -> bool:
        return isinstance(earlier, UpdateFromDisk)


class UpdateFromTensors(Operation):
    """For the library only. It copies the tensors to host memory at once, so a generator may reuse one buffer."""

    def __init__(self, tensors: NamedTensors) -> None:
        self._given = tensors
        self._tensors: dict[str, Tensor] = {}
        self._digest = b""
        self.hashes: dict[str, str] = {}  # Set by `apply`.

    def prepare(self, config: EngineConfig) -> Self:
        import torch

        check_can_update(config)
        for pair in self._given.items() if isinstance(self._given, Mapping) else self._given:
            match pair:
                case (str(name), torch.Tensor() as tensor) if (
                    type(tensor.detach()) is torch.Tensor and not tensor.is_meta
                ):
                    check_host_room(tensor.nbytes, f"A copy of {name}", "Free some, or update fewer tensors at once")
                    self._tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()
                case _:
                    raise CheckpointError(
                        "Give a folder, or names with whole torch tensors. Gather sharded ones first."
                    )
        if not self._tensors:
            raise CheckpointError("The update has no tensors. Give at least one.")
        with ThreadPoolExecutor(_TENSORS_AT_ONCE) as pool:
            self._digest = b"".join(pool.map(self._digest_of, sorted(self._tensors)))
        return self

    def apply(self, core: "EngineCore") -> None:
        from acdir_server.engine.loading.reload import replace_weights
        from acdir_server.networks.loader.live_weights import stage_tensors

        config = core.config
        # The tensors that were not given are the earlier ones, so the hash covers the earlier hash.
        digest = hashlib.sha256(str(core.facts["actor_hash"]).encode() + self._digest).hexdigest()[:16]
        self.hashes = {"actor_hash": digest, "actor_fingerprint": digest}
        how = core.models.dtype, config.calibrates, config.state.weights_dropped
        replace_weights(
            core, lambda network: stage_tensors(network, self._tensors, *how), {"actor": "tensors", **self.hashes}
        )

    def record(self, config: EngineConfig) -> None:
        config.state.checkpoint, config.state.weights_dropped = None, False

    def _digest_of(self, name: str) -> bytes:
        import torch

        tensor = self._tensors[name]
        digest = hashlib.sha256(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        return digest.digest()


def _no_longer_random(config: EngineConfig) -> dict[str, bool]:
    """Under `--random_weights`, a critic or a drafter is random too, and stays so."""
    return {} if config.critic_path or config.drafter else {"random_weights": False}
