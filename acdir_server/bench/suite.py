"""One run of the benchmark: the baselines first, then each server with its cases."""

import gc
import logging
from typing import Any

import torch

from acdir_server.bench.baselines import Baselines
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
from acdir_server.bench.options import SHAPES, BenchOptions
from acdir_server.bench.peer import run_peer
from acdir_server.bench.workloads import Call
from acdir_server.config.engine_config import DEMO_ACTOR, EngineConfig
from acdir_server.engine.loading.budget import GIB
from acdir_server.engine.loading.devices import choose_device
from acdir_server.errors import GenerationError, UsageError
from acdir_server.networks.card import ActorCard
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from acdir_server.settings import SCHEDULE_SETTINGS, DecodingSettings
from acdir_server.version import __version__

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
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
        floors = {} if self._config.card.canvas_length else self._baselines()  # The plain loop needs masks.
        served = [case for case in self.cases if case.server is not None and not case.peer]
        servers = [case.server or {} for case in served]
        for index, server in enumerate(servers):
            if server not in servers[:index]:
                try:
                    self._serve(server, [case for case in served if case.server == server], floors)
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

    def _baselines(self) -> dict[str, float]:
        """Measure the plain loops and logit errors; return the hardware floors. Integer formats have no floor."""
        floors: dict[str, float] = {}
        for quantization in dict.fromkeys(["none", *map(self._quantization, self.cases)]):
            try:
                floors |= self._baselines_of(quantization)
            except UsageError as error:  # For example, the GPU holds the model only when quantised.
                log.error("No floors, plain loops or logit errors, which need the whole model on one device. %s", error)
            gc.collect()
            torch.cuda.empty_cache()
        return floors

    @torch.no_grad()
    def _baselines_of(self, quantization: str) -> dict[str, float]:
        cases = [case for case in self.cases if self._quantization(case) == quantization]
        plain = [case for case in cases if case.server is None]
        has_experts = getattr(self._config.actor_config, "experts", None) is not None  # Their FP8 has no kernel.
        has_floor = self.device.type == "cuda" and (
            quantization == "none" or (quantization == "fp8" and not has_experts)
        )
        floored = [case for case in cases if case.floor and has_floor]
        if quantization == "none" and not plain and not floored:
            return {}
        baselines = Baselines(self.options)
        if quantization != "none":
            self.report[f"{quantization}_logit_error"] = baselines.switch_to(quantization)
        floors = {case.name: baselines.floor_seconds(case) for case in floored}
        for case in plain:
            self._add(case, baselines.plain_loop(case.calls()).figures())
        return floors

    def _serve(self, server: dict[str, Any], cases: list[Case], floors: dict[str, float]) -> None:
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
                if floor := floors.get(case.name):
                    figures |= {"floor_tokens_per_s": run.tokens / floor, "share_of_floor": floor / run.seconds}
                self._add(case, figures)

    def _add(self, case: Case, figures: dict[str, Any]) -> None:
        log.info("%s: %.0f tokens/s", case.name, figures["tokens_per_s"])
        self.report["cases"].append({"case": case.name, "clients": case.clients, "series": case.series, **figures})

    def _quantization(self, case: Case) -> str:
        return "none" if case.server is None else case.server.get("quantization", self.options.quantization)
