"""A/B comparison of two settings or servers. Runs alternate, so that machine drift affects both equally."""

from contextlib import ExitStack
from typing import Any

from acdir_server.bench.child import serving
from acdir_server.bench.load import send
from acdir_server.bench.options import BenchOptions
from acdir_server.bench.workloads import random_prompts
from acdir_server.metrics.intervals import Interval, paired_ratio
from acdir_server.options import EngineOptions
from acdir_server.settings import DecodingSettings

Side = str | dict[str, Any]  # A URL, or options.


def compare(common: EngineOptions, sides: list[Side], bench: BenchOptions) -> tuple[list[list[float]], Interval]:
    """Return each side's tokens/s per pair, and the B/A ratio. Sides that differ only in decoding share a server."""
    named = [common.named() | (side if isinstance(side, dict) else {}) for side in sides]
    decoding = [{name: side[name] for name in side if name in DecodingSettings.model_fields} for side in named]
    models = [{name: side[name] for name in side if name not in DecodingSettings.model_fields} for side in named]
    local = [model for model, side in zip(models, sides, strict=True) if isinstance(side, dict)]
    distinct = [model for index, model in enumerate(local) if model not in local[:index]]
    canvas = {"gen_length": common.gen_length, "ignore_eos": True}  # Other settings use each server's defaults.
    with ExitStack() as stack:
        children = [stack.enter_context(serving(options)) for options in _server_options(distinct, bench.shape)]
        runs = [
            (
                side if isinstance(side, str) else children[distinct.index(model)].url,
                canvas | settings,
            )
            for side, model, settings in zip(sides, models, decoding, strict=True)
        ]
        rates: list[list[float]] = [[], []]
        for pair in range(-1, bench.pairs):  # The first pair only warms up.
            for index, (side_rates, (url, settings)) in enumerate(zip(rates, runs, strict=True)):
                calls = random_prompts(bench.clients, bench.prompt_tokens, settings, seed=2 * pair + index)
                run = send(url, calls, bench.clients)
                side_rates += [run.tokens / run.seconds] * (pair >= 0)
    return rates, paired_ratio(rates[1], rates[0])


def _server_options(models: list[dict[str, Any]], shape: str | None) -> list[EngineOptions]:
    if not models:
        return []
    import torch  # Comparing two URLs does not need torch.

    from acdir_server.bench.suite import with_default_model
    from acdir_server.engine.loading.budget import GIB
    from acdir_server.engine.loading.devices import choose_device

    options = []
    for model in models:
        device = choose_device(EngineOptions(**model).first_device)
        half = {"max_memory_gib": 0.45 * torch.cuda.mem_get_info()[0] / GIB} if device.type == "cuda" else {}
        options.append(with_default_model(EngineOptions(**(half if len(models) > 1 else {}) | model), device, shape))
    return options
