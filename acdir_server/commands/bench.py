"""`acdir bench`: measure the server, or compare two settings or servers."""

import argparse
import json
import shlex
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from acdir_server.bench.options import BenchOptions
from acdir_server.commands.flags import add_model_flags, explain_unknown, read_flags
from acdir_server.errors import UsageError
from acdir_server.metrics.files import replace_file
from acdir_server.metrics.tables import markdown_table
from acdir_server.options import EngineOptions

_AB_ONLY, _SUITE_ONLY = {"clients", "pairs"}, {"cases", "data", "plot"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "acdir bench [flags]"
    parser.epilog = (
        "Without --ckpt_path or --shape, a GPU runs LLaDA-8B's shape with random weights, and a CPU the demo."
    )
    add_model_flags(parser, BenchOptions, "benchmark")
    add_model_flags(parser, EngineOptions, "model and decoding")


def run(args: argparse.Namespace) -> int:
    options, bench = read_flags(args, EngineOptions), read_flags(args, BenchOptions)
    if unused := sorted(bench.model_fields_set & (_SUITE_ONLY if bench.ab else _AB_ONLY)):
        raise UsageError(f"--{unused[0]} does nothing {'with' if bench.ab else 'without'} --ab. Leave it out.")
    for path in filter(None, (bench.output, bench.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"{path} cannot be written. Name a file in a folder that exists.")
    if bench.ab:
        _compare(options, bench, bench.ab)
    else:
        _measure(options, bench)
    return 0


def _measure(options: EngineOptions, bench: BenchOptions) -> None:
    from acdir_server.bench.suite import Suite
    from acdir_server.metrics.speed_report import draw_speed, speed_table

    suite = Suite(options, bench)
    try:
        suite.run()
    finally:
        if rows := suite.report["cases"]:
            title = f"{suite.report['family']} on {suite.report['device']}, {suite.report['weights']} weights"
            _write(bench.output or Path("bench.json"), suite.report)
            print(f"{title}\n\n{speed_table(rows)}")
            for name in ("FP8", "int8", "int4"):
                if error := suite.report.get(f"{name.lower()}_logit_error"):
                    size, same = error["relative_l2"], error["same_argmax"]
                    print(f"\n{name} logits: relative error {size:.3f}, same argmax {same:.1%}")
            if steps := suite.report.get("steps_per_cycle"):
                print(f"\nA cycle of self-speculation takes as long as {steps:.2f} autoregressive steps.")
            if bench.plot:
                draw_speed(rows, title, bench.plot)


def _compare(options: EngineOptions, bench: BenchOptions, names: list[str]) -> None:
    from acdir_server.bench.ab import compare

    rates, ratio = compare(options, [_side(name) for name in names], bench)
    sides = zip("AB", names, rates, strict=True)
    rows = [(label, name, median(runs), min(runs), max(runs)) for label, name, runs in sides]
    print(markdown_table(("side", "what", "tokens/s, median", "least", "most"), rows))
    print(f"\nB over A, with its 95% interval from {bench.pairs} pairs: {ratio.text('.3f')}")
    if bench.output:
        _write(bench.output, {"format_version": 1, "sides": names, "tokens_per_s": rates, "b_over_a": asdict(ratio)})


def _side(text: str) -> str | dict[str, Any]:
    """Parse one side of `--ab`: a URL, flags, or name=value pairs."""
    if text.startswith(("http://", "https://")):
        return text
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"--ab {text!r} cannot be read ({error}). Check its quotes.") from error
    if not text.lstrip().startswith("--"):
        if not all("=" in word for word in words):
            raise UsageError(f"--ab {text!r} is neither a URL nor settings such as llada_fast_mode=dual_cache.")
        pairs = (word.partition("=") for word in words)
        return EngineOptions.model_validate({name.replace("-", "_"): value for name, _, value in pairs}).named()
    parser = argparse.ArgumentParser(prog="acdir bench", allow_abbrev=False)
    add_model_flags(parser, EngineOptions)
    args, unknown = parser.parse_known_args(words)
    if unknown:
        raise UsageError(explain_unknown(parser, unknown))
    return read_flags(args, EngineOptions).named()


def _write(path: Path, report: dict[str, Any]) -> None:
    replace_file(path, json.dumps(report, indent=2) + "\n")
