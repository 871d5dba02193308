"""Gives an idle engine new weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from acdir_server.engine.core import EngineCore
from acdir_server.engine.loading.host_memory import check_host_room
from acdir_server.errors import EngineStoppedError, UsageError
from acdir_server.networks.loader.checkpoint import first_line
from acdir_server.networks.loader.live_weights import Staged, checkpoint_tensors, network_of, writable

_NO_ROOM = (
    "The GPU has no room to convert a layer beside the KV cache. Call sleep and wake_up with the tag weights, update "
    "the weights, and call wake_up again."
)


def check_room_to_stage(core: EngineCore) -> None:
    needed = sum(tensor.nbytes for tensor in checkpoint_tensors(network_of(core.models.actor)))
    check_host_room(needed, "Checking the new weights while the old ones stay", "Free some, or restart the server")


@torch.inference_mode(False)
@torch.no_grad()
def replace_weights(core: EngineCore, stage: Callable[[Any], Staged], identity: Mapping[str, Any]) -> None:
    """Copy in what `stage` returns for the actor's network, and forget the keys that the old weights computed."""
    network = network_of(core.models.actor)
    if core.has_runner:
        core.runner.recover()  # Waits for a pass that was started ahead with the old weights, and forgets it.
    with writable(network):
        try:
            staged = stage(network)
        except torch.OutOfMemoryError as error:
            raise UsageError(_NO_ROOM) from error
        try:
            for place, value in staged:
                place.copy_(value)
            core.models.synchronize()
        except Exception as error:
            raise EngineStoppedError(f"Only some weights were replaced ({first_line(error)}).") from error
    core.clear_cache()
    core.facts.update(identity)
