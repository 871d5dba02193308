"""Frees an idle engine's device memory, and takes it back."""

import torch

from acdir_server.decoding.rules.count_set import CountSet
from acdir_server.engine.core import EngineCore
from acdir_server.engine.loading.devices import free_unused_memory
from acdir_server.engine.loading.host_memory import check_host_room
from acdir_server.engine.loading.warmup import warm_up
from acdir_server.errors import UsageError
from acdir_server.networks.loader.checkpoint import first_line
from acdir_server.networks.loader.live_weights import checkpoint_tensors, network_of
from acdir_server.networks.offload import PinningError
from acdir_server.networks.parking import module_tensors


def release_memory(core: EngineCore, drop_weights: bool) -> None:
    """Free the cache and the graphs, and park the actor and the critics. A plug-in's own tensors stay."""
    actor = network_of(core.models.actor)
    networks = [actor, *(rule.critic for rule in core.models.rules.values() if isinstance(rule, CountSet))]
    on_gpus = [tensor for network in networks for tensor in module_tensors(network).values() if tensor.is_cuda]
    dropped = checkpoint_tensors(actor) if drop_weights else []
    check_host_room(core.parking.bytes_to_keep(on_gpus, dropped), "Sleep at level 1", "Use level 2")
    core.models.synchronize()
    core.parking.copy_to_host(on_gpus, dropped)  # The one step that can fail comes before any change.
    core.stop_runner()
    core.parking.free(on_gpus, dropped)
    _return_to_driver(core)


def restore_memory(core: EngineCore, with_cache: bool) -> None:
    """Bring back the weights, and then the cache and the graphs. After a failure, the engine is still asleep."""
    if core.has_runner:
        return
    try:
        with core.parking.restoring():
            if with_cache:
                _start_runner(core)
        return
    except (torch.OutOfMemoryError, PinningError, UsageError) as error:
        cause = first_line(error)
    _return_to_driver(core)  # Outside `except`, where the traceback no longer holds the new tensors.
    raise UsageError(f"The engine could not wake ({cause}). Free the memory that it had, and call wake_up again.")


def _start_runner(core: EngineCore) -> None:
    passes = core.passes, core.graph_passes
    try:
        core.start_runner()
        if core.device.type == "cuda":
            warm_up(core, core.warmed_methods)
    except BaseException:
        core.stop_runner()
        raise
    finally:
        core.passes, core.graph_passes = passes


def _return_to_driver(core: EngineCore) -> None:
    if core.device.type == "cuda":
        free_unused_memory()
