"""`acdir eval`: one task under one setting."""

import argparse
import asyncio
from pathlib import Path
from typing import Any

from acdir_server.commands.flags import add_model_flags, read_flags
from acdir_server.errors import GenerationError, UsageError
from acdir_server.evaluation.options import ClientOptions, Plan, Shard, TaskOptions
from acdir_server.options import EngineOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", required=True, metavar="DIR", help="The run's folder. A run in it is resumed.")
    parser.add_argument(
        "--shard", metavar="I/N", help="Do every Nth problem, from the Ith, counted from 0. Default: torchrun's rank."
    )
    parser.add_argument(
        "--merge", nargs="+", metavar="DIR", help="Run nothing: join these shards' folders in --output."
    )
    add_model_flags(parser, TaskOptions, "task")
    add_model_flags(parser, ClientOptions, "requests")
    add_model_flags(parser, EngineOptions, "decoding and model, as for `acdir serve`", skip=("seed",))
    parser.add_argument(
        "--seed", default=argparse.SUPPRESS, metavar="N", help="Seeds generated problems and sampling. Default: 113."
    )


def run(args: argparse.Namespace) -> int:
    from acdir_server.evaluation.summary import check_some_fit, describe

    output = Path(args.output).expanduser()
    if args.merge:
        summary = _merge(args, output)
    else:
        plan = Plan(read_flags(args, TaskOptions), read_flags(args, ClientOptions), read_flags(args, EngineOptions))
        summary = asyncio.run(_evaluate(plan, output, Shard.choose(args.shard)))
    if summary["count"]:
        print(f"{describe(summary)}\n\nWrote {output / 'summary.json'}")
    if args.merge and not summary["complete"]:
        raise GenerationError(
            f"{summary['total'] - summary['count']} problems are in none of these folders. "
            "Add the other shards, or finish them."
        )
    check_some_fit(summary)
    return 0


async def _evaluate(plan: Plan, output: Path, shard: Shard) -> dict[str, Any]:
    from acdir_server.evaluation.local_source import Engines
    from acdir_server.evaluation.runner import Evaluation

    engines = Engines(shard.local_rank)
    label = plan.task.task + (f", shard {shard.index}/{shard.count}" if shard.count > 1 else "")
    try:
        return await Evaluation(plan, output, engines).complete(shard, label)
    finally:
        await engines.close()


def _merge(args: argparse.Namespace, output: Path) -> dict[str, Any]:
    from acdir_server.evaluation.folder import RunFolder, explain_disk_errors
    from acdir_server.evaluation.runner import write_results

    models = (TaskOptions, ClientOptions, EngineOptions)
    given = [name for model in models for name in model.model_fields if name in args] + ["shard"] * bool(args.shard)
    if given:
        raise UsageError(f"--merge takes the settings from the folders. Leave --{given[0]} out.")
    folder, shards = RunFolder(output), [RunFolder(Path(path).expanduser()) for path in args.merge]
    shards.sort(key=lambda shard: shard.run()["format_version"])  # The merged run takes the oldest shard's version.
    for shard in shards:
        shard.check(shards[0].run(), across_shards=True)
    with explain_disk_errors(output):
        for shard in shards:
            folder.absorb(shard)
        return write_results(folder)
