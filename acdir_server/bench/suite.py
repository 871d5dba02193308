"""One run of the benchmark: the baselines first, then each server with its cases."""

import gc
import logging
from typing import Any

import torch
from torch import Tensor

from acdir_server.bench.baselines import Baselines, logit_error
from acdir_server.bench.card_rates import measure_card
from acdir_server.bench.cases import (
    BLOCK_CAUSAL_MAIN_CASES,
    CANVAS_MAIN_CASES,
    DEMO_CASES,
    MAIN_CASES,
    Case,
    all_cases,
    choose_cases,
)
from acdir_server.bench.child import serving
from acdir_server.bench.gpu_peak import GpuPeak
from acdir_server.bench.load import send
from acdir_server.bench.model_costs import model_costs
from acdir_server.bench.options import SHAPES, BenchOptions
from acdir_server.bench.passes import job_of, passes_of
from acdir_server.bench.peer import run_peer
from acdir_server.bench.workloads import Call
from acdir_server.config.engine_config import DEMO_ACTOR, EngineConfig
from acdir_server.engine.loading.budget import GIB
from acdir_server.engine.loading.devices import LINEAR_METHODS, choose_device, choose_dtype
from acdir_server.errors import GenerationError, UsageError
from acdir_server.metrics.physical_limit import limit_seconds
from acdir_server.networks.card import ActorCard
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from acdir_server.settings import SCHEDULE_SETTINGS, DecodingSettings
from acdir_server.version import __version__

log = logging.getLogger(__name__)
FORMAT_VERSION = 2
_FIXED_BY_CASES = DecodingSettings.model_fields.keys() - {"gen_length", "block_length", *SCHEDULE_SETTINGS}


def with_default_model(options: EngineOptions, device: torch.device, shape: str | None = None) -> EngineOptions:
    """Return options that name a model. The GPU default is LLaDA-8B's shape with random weights."""
    if options.ckpt_path and shape:
        raise UsageError("--shape and --ckpt_path both name the model. Leave one out.")
    if not shape and (options.ckpt_path or device.type != "cuda"):
        return options
    folder = SHAPES / (shape or "llada-8b")
    model: dict[str, Any] = {"ckpt_path": folder, "tokenizer_path": DEMO_ACTOR, "random_weights": True}
    if (critic := SHAPES / f"{folder.name}-critic").exists():
        model["critic_ckpt_path"] = critic
    return EngineOptions(**model | options.named())


def _with_standard_schedule(options: EngineOptions, card: ActorCard) -> EngineOptions:
    """Add the standard schedule unless one is set: two tokens per step, or one in SDAR's blocks of 4."""
    named = options.named()
    if card.canvas_length:
        named.setdefault("gen_length", 4 * card.canvas_length)
    elif named.keys().isdisjoint(SCHEDULE_SETTINGS):
        named["tokens_per_step"] = 1 if named.get("block_length", card.defaults.get("block_length", 32)) <= 4 else 2
    return EngineOptions(**named)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Suite:
    def __init__(self, options: EngineOptions, bench: BenchOptions) -> None:
        if fixed := sorted(options.with_preset().named().keys() & _FIXED_BY_CASES):
            raise UsageError(
                f"The cases set {fixed[0]} themselves. Leave out its flag or preset, or compare with --ab."
            )
        self.device = choose_device(options.first_device)
        self.options = with_default_model(options, self.device, bench.shape)
        card = EngineConfig(self.options).card
        if "autoregressive" in card.algorithms:
            raise UsageError("The cases are for diffusion models. Compare an autoregressive one's settings with --ab.")
        self.options = _with_standard_schedule(self.options, card)
        self._config = config = EngineConfig(self.options)
        cases = all_cases(bench, Planner(config).defaults.gen_length, config.critic_config is not None, card)
        main_cases = BLOCK_CAUSAL_MAIN_CASES if card.block_causal else MAIN_CASES
        main_cases = CANVAS_MAIN_CASES if card.canvas_length else main_cases
        patterns = bench.cases or (main_cases if self.device.type == "cuda" or card.block_causal else DEMO_CASES)
        self.cases = choose_cases(cases, patterns)
        if not bench.cases and self.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
            log.warning("This card has no FP8, so those cases are left out.")
            self.cases = [case for case in self.cases if self._quantization(case) != "fp8"]
        for case in self.cases:  # Report missing data or a missing critic now, not minutes into the run.
            if {call.settings.get("remask_method", "actor_only") for call in case.calls()} - config.remask_methods:
                raise UsageError(f"The case {case.name} needs a critic. Give --critic_ckpt_path, or leave it out.")
        weights = "demo" if config.is_demo else "the checkpoint's"
        cpu = f"CPU, {torch.get_num_threads()} threads"
        self.report: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "version": __version__,
            "torch": torch.__version__,
            "device": torch.cuda.get_device_name() if self.device.type == "cuda" else cpu,
            "family": config.family_name,
            "shape": bench.shape,
            "weights": "random" if self.options.random_weights else weights,
            "options": options.named(),
            "cases": [],
        }

    def run(self) -> None:
        """Run the cases, filling `report`. If one server fails, the other servers' cases still run."""
        limits = self._limits()
        if not self._config.card.canvas_length:  # The plain loop and the probe of logits need masks.
            self._baselines()
        _free_memory()
        served = [case for case in self.cases if case.server is not None and not case.peer]
        servers = [case.server or {} for case in served]
        for index, server in enumerate(servers):
            if server not in servers[:index]:
                try:
                    self._serve(server, [case for case in served if case.server == server], limits)
                except (UsageError, GenerationError) as error:
                    log.error("%s", error)
        if peers := [case for case in self.cases if case.peer]:
            try:
                for case, run in zip(peers, run_peer(self._config, peers), strict=True):
                    self._add(case, run.figures())
            except UsageError as error:
                log.error("%s", error)
        measured = {row["case"] for row in self.report["cases"]}
        if missing := [case.name for case in self.cases if case.name not in measured]:
            raise UsageError(f"Not measured: {', '.join(missing)}. The cause is logged above.")

    def _limits(self) -> dict[str, float]:
        """Return the physical limit, in seconds, of each case that runs a fixed schedule on a GPU."""
        model, cases = self._config.actor_config, [case for case in self.cases if case.has_limit]
        if not (cases and self.device.type == "cuda" and isinstance(model, TransformerConfig)):
            return {}
        dtype, planner = choose_dtype(self.options.actor_forward_dtype, self.device), Planner(self._config)
        rates, limits = measure_card(self.device, dtype), {}
        self.report["card"] = rates._asdict()
        for case in cases:
            requests = [list(passes_of(job_of(call, planner), model.card)) for call in case.calls()]
            costs = model_costs(model, LINEAR_METHODS[self._quantization(case)], dtype)
            limits[case.name] = limit_seconds(requests, case.clients, costs, rates)
        return limits

    def _baselines(self) -> None:
        """Measure the plain loops, and the logit error of each weight format in use."""
        plain = [case for case in self.cases if case.server is None]
        formats = [name for name in dict.fromkeys(map(self._quantization, self.cases)) if name != "none"]
        logits: dict[str, Tensor] = {}
        for quantization in ["none", *formats] if plain or formats else []:
            try:
                baselines = Baselines(self.options, quantization)
            except UsageError as error:  # For example, the GPU holds the model only when quantised.
                log.error("No plain loops or logit errors, which need the whole model on one device. %s", error)
                break
            with torch.no_grad():
                for case in plain if quantization == "none" else ():
                    self._add(case, baselines.plain_loop(case.calls()).figures())
            if formats:
                logits[quantization] = baselines.probe_logits()
            del baselines
            _free_memory()
        for name in logits.keys() - {"none"}:
            self.report[f"{name}_logit_error"] = logit_error(logits["none"], logits[name])

    def _serve(self, server: dict[str, Any], cases: list[Case], limits: dict[str, float]) -> None:
        with GpuPeak(self.device) as peak, serving(EngineOptions(**self.options.named() | server)) as child:
            first = cases[0].calls()[0]  # The first request also loads the HTTP stack's lazy parts.
            send(child.url, [Call(first.prompt[-32:], {"gen_length": 2})], 1)
            for case in cases:
                before = child.health()
                run = send(child.url, case.calls(), case.clients)
                after = child.health()
                memory = peak.bytes or after["peak_memory_bytes"]
                figures = run.figures() | {name: after[name] - before[name] for name in ("passes", "graph_passes")}
                figures |= {"peak_memory_gib": memory / GIB, "start_s": child.start_s, "engine": after["engine"]}
                if limit := limits.get(case.name):
                    figures |= {"limit_tokens_per_s": run.tokens / limit, "share_of_limit": limit / run.seconds}
                self._add(case, figures)

    def _add(self, case: Case, figures: dict[str, Any]) -> None:
        log.info("%s: %.0f tokens/s", case.name, figures["tokens_per_s"])
        self.report["cases"].append({"case": case.name, "clients": case.clients, "series": case.series, **figures})

    def _quantization(self, case: Case) -> str:
        return "none" if case.server is None else case.server.get("quantization", self.options.quantization)
