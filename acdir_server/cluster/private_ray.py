"""A private Ray cluster for this process: on loopback, token-authenticated, and with no traffic off the machine.

Ray has no options for some of this, so two Ray internals are patched and the version is pinned. Before changing the
pin, run .ci/checks/ray.sh, which traces every address that any Ray process binds or contacts.
"""

import logging
import os
import secrets
import sys
from unittest import mock

from acdir_server.errors import UsageError

_OBJECT_STORE_BYTES = 2**28  # The store holds only jobs and results. Ray's default is 30% of memory.
_DEFAULTS = {
    "RAY_worker_niceness": "0",  # At Ray's default of 15, any busy process would starve the engine loop.
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",  # Deduplication would show only the first replica's copy of a log line.
    "RAY_SERVE_SLOW_STARTUP_WARNING_S": "600",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
}


def import_ray(private: bool) -> None:
    """Import Ray with the environment variables that Ray reads at import. Ray's subprocesses inherit them."""
    if "ray" in sys.modules:
        raise UsageError("Ray was imported before ACDiR could configure it. Run `acdir serve` as a process of its own.")
    os.environ.update({**_DEFAULTS, **os.environ})
    # With auto-connect on, a call after shutdown would start a new Ray without these settings.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_AUTO_CONNECT="0")
    if private:
        # Despite its name, the WINDOWS_OR_OSX variable is Ray's only loopback switch. Without it, Ray listens on every
        # interface, and finds its own IP address from the route to a public DNS server.
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_MODE="token")
        os.environ["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)

    from ray._private.node import Node

    # With the dashboard and usage reports both off, Ray still starts the dashboard process, which queries three
    # clouds' metadata services. Serve does not need that process.
    mock.patch.object(Node, "start_api_server").start()


def start_private_ray(cpus: int) -> str:
    """Start Ray, connect, and return its address. Ray exits with this process, even if this process is killed."""
    import_ray(private=True)
    import ray

    context = ray.init(
        address="local",
        num_cpus=cpus,
        resources={"TPU": 0},  # TPU detection also queries a metadata service.
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        logging_level=logging.WARNING,
    )
    return str(context.address_info["gcs_address"])


def keep_replica_on_loopback() -> None:
    """Bind the replica's gRPC port to loopback if the rest of Ray is there. Serve would bind every interface."""
    import ray
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == "127.0.0.1":
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")
