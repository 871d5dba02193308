"""`acdir serve`: everything that can fail is checked before the weights load."""

import argparse
import contextlib
import sys
from typing import TYPE_CHECKING, Any

from acdir_server.api.options import ServerOptions
from acdir_server.cluster.options import ClusterOptions
from acdir_server.commands.config_file import read_config_file
from acdir_server.commands.flags import add_model_flags, read_flags
from acdir_server.commands.vllm_flags import GpuShare, add_vllm_flags, check_demands, gib_of, translate_aliases
from acdir_server.errors import UsageError
from acdir_server.options import EngineOptions
from acdir_server.settings import DecodingSettings
from acdir_server.utils.heap import tune_heap
from acdir_server.utils.stats_file import StatsFile

if TYPE_CHECKING:
    from acdir_server.config.engine_config import EngineConfig
    from acdir_server.engine.service import Service

_SWITCH_INTERVAL_S = 0.0005


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "acdir serve [MODEL] [flags]"
    parser.epilog = "Flags take underscores or dashes, and every switch has a --no- form."
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="The same as --ckpt_path.")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of long flags. The command line wins over it.")
    add_model_flags(parser, EngineOptions, "model and device", skip=DecodingSettings.model_fields)
    add_model_flags(parser, DecodingSettings, "decoding (each is also a request field)")
    add_model_flags(parser, ServerOptions, "server and limits")
    add_model_flags(parser, ClusterOptions, "scale-out")
    add_vllm_flags(parser)


def gather_flags(args: argparse.Namespace) -> argparse.Namespace:
    """Return the flags of `--config` below those of the command line, all under the names of their fields."""
    given: dict[str, Any] = translate_aliases(vars(args))
    if (model := args.model_argument) is not None:
        if model.lower() in ("true", "false"):
            raise UsageError(f"A switch takes no value, so leave out {model!r}. Its --no- form turns it off.")
        if given.setdefault("ckpt_path", model) != model:
            raise UsageError(f"Two models are given: {model!r} and {given['ckpt_path']!r}. Leave one out.")
    if args.config is not None:
        add_arguments(parser := argparse.ArgumentParser("acdir serve"))
        given = translate_aliases(read_config_file(args.config, parser)) | given
    if isinstance(share := given.get("max_memory_gib"), GpuShare):
        options = read_flags(argparse.Namespace(**given | {"max_memory_gib": None}), EngineOptions)
        given["max_memory_gib"] = gib_of(share, options, has_replicas=bool(given.get("replicas")))
    return argparse.Namespace(**given)


def run(args: argparse.Namespace) -> int:
    args = gather_flags(args)
    engine_options, options = read_flags(args, EngineOptions), read_flags(args, ServerOptions)
    cluster = read_flags(args, ClusterOptions)

    import asyncio

    from acdir_server.api import server
    from acdir_server.api.app import create_app
    from acdir_server.api.background_log import ORIGINAL_PREFIX, logging_in_background
    from acdir_server.api.loading import answering_503
    from acdir_server.api.recorder import preview_chars
    from acdir_server.cluster.deployment import check_can_deploy, deployed
    from acdir_server.config.engine_config import EngineConfig
    from acdir_server.planner import Planner

    preview_chars()
    if cluster.replicas:
        check_can_deploy(engine_options)
    config = EngineConfig(engine_options)
    check_demands(vars(args), config)
    planner = Planner(config)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(server.listen(options))
        stats = StatsFile(options.stats_jsonl) if options.stats_jsonl else None
        if stats:
            stack.callback(stats.close)
        with answering_503(listener):
            if config.is_local or cluster.replicas:  # A local engine checks its device first, then downloads.
                config.fetch_weights()
            service = stack.enter_context(deployed(config, cluster)) if cluster.replicas else load_service(config)
            app = create_app(planner, service, options, stats)
        _tune_process()
        line = _ready_line(config, service, url := server.url_of(listener))
        if config.options.preset == "original":  # Launchers of the research server wait for this line.
            line += f"\n{ORIGINAL_PREFIX} ready on {url}"
        with logging_in_background():
            return asyncio.run(server.serve(app, listener, lambda: print(line, flush=True)))


def load_service(config: "EngineConfig") -> "Service":
    from acdir_server.engine.local import LocalService

    return LocalService(config)


def _ready_line(config: "EngineConfig", service: "Service", url: str) -> str:
    line = f"ACDiR is ready at {url}/v1, serving {config.model_id} ({service.description})."
    if config.options.random_weights:
        return f"{line} The weights are random, so its answers mean nothing."
    if config.is_demo:
        return (
            f"{line} This is a small demonstration model, which only solves simple arithmetic word problems. "
            "For a real one, pass --ckpt_path GSAI-ML/LLaDA-8B-Instruct."
        )
    return line


def _tune_process() -> None:
    # The event loop and the engine thread share the GIL; by default either could block the other for 5 ms.
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    tune_heap()
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        # Each waiting request holds a socket, and the usual 1,024 open files are fewer than the queue allows.
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65536 if hard_limit == resource.RLIM_INFINITY else min(hard_limit, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, wanted), hard_limit))
