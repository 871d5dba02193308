"""`acdir matrix`: settings by tasks, with a report that compares them."""

import argparse
import asyncio
import dataclasses
from pathlib import Path

from acdir_server.commands.flags import add_model_flags
from acdir_server.errors import GenerationError, UsageError
from acdir_server.evaluation.matrix import OPTION_MODELS, read_matrix
from acdir_server.evaluation.options import Shard
from acdir_server.metrics.printable import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="The matrix, a TOML file.")
    parser.add_argument("--output", metavar="DIR", help="Default: the file's `output`, else results/ and its name.")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="Run just these settings or tasks, with no report.")
    parser.add_argument(
        "--shard", metavar="I/N", help="Run every Nth cell, from the Ith, with no report. Default: torchrun's rank."
    )
    parser.add_argument("--list", action="store_true", help="Check the file, name its cells and run nothing.")
    parser.add_argument("--figures", nargs="+", choices=("pdf", "svg"), default=[], help="Formats beside PNG.")
    parser.add_argument("--against", choices=("passes", "time"), default="passes", help="The figure's horizontal axis.")
    for model, title in zip(OPTION_MODELS, ("task", "requests", "decoding and model"), strict=True):
        add_model_flags(parser, model, f"{title}, for every cell whose setting does not say otherwise", skip=("task",))


def run(args: argparse.Namespace) -> int:
    from acdir_server.evaluation.folder import RunFolder, explain_disk_errors
    from acdir_server.evaluation.matrix_runner import MatrixRun
    from acdir_server.evaluation.report import check_report_folder, tables, write_report

    flags = {name: getattr(args, name) for model in OPTION_MODELS for name in model.model_fields if name in args}
    shard = Shard.choose(args.shard)
    try:
        whole = read_matrix(args.file, flags)
        cells = (whole.select(args.only) if args.only else whole.cells)[shard.index :: shard.count]
    except UsageError as error:  # The message quotes names and keys from the file.
        raise UsageError(printable(str(error))) from error
    if args.list:
        print("\n".join(f"{printable(cell.task)}\t{printable(cell.name)}" for cell in cells))
        return 0
    matrix = dataclasses.replace(whole, cells=cells, output=Path(args.output or whole.output).expanduser())
    if len(cells) == len(whole.cells):
        with explain_disk_errors(matrix.output):
            check_report_folder(matrix, args.figures, args.against)
    running = MatrixRun(matrix, shard.local_rank)
    asyncio.run(running.run())
    if matrix.output.is_dir():
        # The lock makes the last process to write the report also the last to read the results.
        with explain_disk_errors(matrix.output), RunFolder(matrix.output).lock("report"):
            if results := running.results():
                print(tables(matrix, results), end="\n\n")
            if len(cells) < len(whole.cells):
                print(f"{len(results)} of {len(whole.cells)} cells ran here. A plain run reports on all.")
            elif results:
                write_report(matrix, results, args.figures, args.against)
                print(f"Wrote {matrix.output / 'report.html'}, and the same as .md, .csv, .tex and .json")
    if errors := running.errors():
        raise GenerationError(f"{len(errors)} of {len(cells)} cells did not finish. The first: {errors[0]}")
    return 0
