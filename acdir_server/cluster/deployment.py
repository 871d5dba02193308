"""Replicas on Ray Serve, which places, health-checks and restarts them.

Each replica is a separate Serve application. Serve would otherwise route each call, and the front end must address
a specific replica, both to cancel a job and to batch many jobs into one call.
"""

import asyncio
import contextlib
import functools
import importlib.util
import logging
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from acdir_server.cluster.link import Remote
from acdir_server.cluster.messages import Greeting
from acdir_server.cluster.options import ClusterOptions
from acdir_server.cluster.plugin_files import PluginFiles, pack_plugins, unpack_plugins
from acdir_server.cluster.private_ray import import_ray, keep_replica_on_loopback, start_private_ray
from acdir_server.cluster.service import ClusterService
from acdir_server.config.engine_config import EngineConfig
from acdir_server.config.identity import plugin_fingerprints
from acdir_server.errors import UsageError
from acdir_server.networks.loader.checkpoint import Commits
from acdir_server.options import NAMED_PATH_OPTIONS, PATH_OPTIONS, EngineOptions
from acdir_server.settings.named_paths import absolute_if_local, with_paths
from acdir_server.utils.heap import tune_heap
from acdir_server.utils.logs import set_up_logging
from acdir_server.version import __version__

log = logging.getLogger(__name__)

_NAMESPACE = "acdir"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class Lease:
    """A Ray actor that dies with the front end. Replicas then delete themselves, since Serve would keep them."""


class Engine:
    """The Serve deployment. Engine modules are imported lazily, so that the front end does not import torch."""

    def __init__(
        self,
        options: EngineOptions,
        lease: str | None,
        plugins: Sequence[PluginFiles] = (),
        commits: Commits | None = None,
    ) -> None:
        from acdir_server.cluster.replica import Replica
        from acdir_server.engine.local import LocalService

        set_up_logging()
        keep_replica_on_loopback()
        self._lease = lease
        if plugins:
            options = options.model_copy(update={"plugins": unpack_plugins(plugins)})
        self._replica = Replica(LocalService(EngineConfig(options, commits)))
        tune_heap()

    async def call(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._replica, method)(*arguments)

    async def check_health(self) -> None:
        if self._lease:
            await asyncio.to_thread(_leave_if_orphaned, self._lease)
        self._replica.check_engine()


def _leave_if_orphaned(lease: str) -> None:
    import ray
    from ray import serve

    try:
        ray.get_actor(lease, _NAMESPACE)
    except ValueError:
        serve.delete(serve.get_replica_context().app_name, _blocking=False)


def check_can_deploy(options: EngineOptions) -> None:
    if not all(importlib.util.find_spec(name) for name in ("ray", "aiohttp", "grpc")):
        raise UsageError("--replicas needs Ray Serve. Install the extra: pip install '.[ray]' in ACDiR's folder.")
    if options.devices:
        raise UsageError("--devices does not go with --replicas, since Ray gives each replica one GPU. Leave one out.")
    if options.device not in (None, "", "auto", "cpu", "cuda"):
        raise UsageError(
            f"--device {options.device} does not go with --replicas, since Ray gives each replica a GPU. "
            "Use cpu or cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )


@contextlib.contextmanager
def deployed(config: EngineConfig, options: ClusterOptions) -> Iterator[ClusterService]:
    """Deploy the replicas, yield a service once all have loaded, and remove the replicas on exit."""
    count, name = options.replicas or 1, f"acdir-{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as stack:
        _connect(options.ray_address, count)

        import ray
        from ray import serve
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        stack.callback(ray.shutdown)
        for library in ("ray", "ray.serve"):
            logging.getLogger(library).setLevel(logging.WARNING)
        resources = _resources(config.options, options)
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
        names = [f"{name}-{index}" for index in range(count)]
        if options.ray_address:
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            lease = ray.remote(Lease).options(name=name, namespace=_NAMESPACE, num_cpus=0, scheduling_strategy=here)
            stack.callback(ray.kill, lease.remote())
            for app_name in names:
                stack.callback(serve.delete, app_name, _blocking=False)
        application = serve.deployment(
            Engine,
            ray_actor_options=resources,
            max_ongoing_requests=16,
            max_constructor_retry_count=1,  # Applies to the first start only; Serve retries later starts forever.
            health_check_period_s=2,
            graceful_shutdown_timeout_s=5,
            graceful_shutdown_wait_loop_s=0.5,
            logging_config=_QUIET,
        ).bind(
            _for_replicas(config.options, "num_gpus" in resources),
            name if options.ray_address else None,
            pack_plugins(config.options.plugins),
            config.commits,
        )
        log.info("Starting %d replicas, %s-0 and on.", count, name)
        try:
            handles = serve.run_many([serve.RunTarget(application, app, route_prefix=None) for app in names])
        except RuntimeError as error:
            found = (status for app, status in serve.status().applications.items() if app in names)
            parts = [part for status in found for part in status.deployments.values() if part.status == "DEPLOY_FAILED"]
            cause = _last_cause(parts[0].message if parts else str(error))
            raise UsageError(f"A replica did not start: {cause}{_hint(options)}") from error
        yield ClusterService(config, [_greet(handle, config) for handle in handles], options)


def _connect(address: str | None, count: int) -> None:
    if not address:
        start_private_ray(cpus=count)
        return
    os.environ.pop("RAY_ADDRESS", None)  # The variable overrides `auto`, and may tell Ray to start a cluster.
    import_ray(private=False)
    import ray

    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise UsageError(
            f"No Ray cluster answers at --ray_address {address} ({_last_cause(str(error))}). "
            "Join this machine to one with `ray start`, or leave the flag out."
        ) from error


def _resources(engine: EngineOptions, options: ClusterOptions) -> dict[str, Any]:
    import ray

    count, present = options.replicas or 1, ray.cluster_resources()
    on_gpus = engine.device == "cuda" or (engine.device != "cpu" and present.get("GPU", 0) > 0)
    kind = "GPU" if on_gpus else "CPU"
    if (available := int(present.get(kind, 0))) < count:
        if not options.ray_address:
            raise UsageError(f"--replicas {count} needs as many GPUs, and Ray sees {available}. Lower it.")
        log.warning("The cluster has %d %ss for %d replicas. Waiting for more.", available, kind, count)
    resources: dict[str, Any] = {"num_cpus": 1, **({"num_gpus": 1} if on_gpus else {})}
    if not options.ray_address and "OMP_NUM_THREADS" not in os.environ:  # Ray would allow each replica one thread.
        import psutil

        threads = max((psutil.cpu_count(logical=False) or 1) // count, 1)
        resources["runtime_env"] = {"env_vars": {"OMP_NUM_THREADS": str(threads)}}
    return resources


def _for_replicas(options: EngineOptions, on_gpus: bool) -> EngineOptions:
    """Return the options with an explicit device and absolute paths, since a replica's working directory differs."""
    paths: dict[str, Any] = {name: absolute_if_local(path) for name in PATH_OPTIONS if (path := getattr(options, name))}
    paths |= {name: with_paths(getattr(options, name), absolute_if_local) for name in NAMED_PATH_OPTIONS}
    return options.model_copy(update={**paths, "device": "cuda" if on_gpus else "cpu"})


def _greet(handle: Any, config: EngineConfig) -> tuple[Remote, Greeting]:
    greeting: Greeting = handle.call.remote("open", "").result()
    if greeting.version != __version__:
        raise UsageError(f"A node has ACDiR {greeting.version}, and this one {__version__}. Install the same on all.")
    for name, fingerprint in plugin_fingerprints(config).items():
        if greeting.facts["plugins"].get(name) != fingerprint:
            raise UsageError(f"A node lacks the plug-in {name}, or has another version. Install the same on all.")
    return functools.partial(_call, handle), greeting


async def _call(handle: Any, method: str, *arguments: Any) -> Any:
    response = handle.call.remote(method, *arguments)
    try:
        return await response
    except asyncio.CancelledError:
        response.cancel()
        raise


def _last_cause(message: str) -> str:
    """Return the last exception's text from a Ray message, which ends with the remote traceback."""
    return re.sub(r"^[\w.]+Error: ", "", message.strip().rpartition("\n")[2].strip())


def _hint(options: ClusterOptions) -> str:
    return " Every node needs ACDiR, and the checkpoints at the same paths or hub ids." if options.ray_address else ""
