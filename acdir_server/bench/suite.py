"""One run of the benchmark: the baselines first, then each server with its cases."""

import logging
from typing import Any

import torch
from torch import Tensor

from acdir_server.bench.baselines import Baselines, logit_error
from acdir_server.bench.card_rates import measure_card
from acdir_server.bench.cases import (
    Case,
    all_cases,
    choose_cases,
    main_cases,
)
from acdir_server.bench.child import serving
from acdir_server.bench.gpu_peak import GpuPeak
from acdir_server.bench.load import send
from acdir_server.bench.model_costs import model_costs
from acdir_server.bench.options import SHAPES, BenchOptions
from acdir_server.bench.passes import job_of, passes_of
from acdir_server.bench.peer import run_peer
from acdir_server.bench.transformers_generate import run_generate
from acdir_server.bench.workloads import Call
from acdir_server.config.engine_config import DEMO_ACTOR, EngineConfig
from acdir_server.engine.loading.budget import GIB
from acdir_server.engine.loading.devices import LINEAR_METHODS, choose_device, choose_dtype, free_unused_memory
from acdir_server.errors import GenerationError, UsageError
from acdir_server.metrics.physical_limit import limit_seconds
from acdir_server.networks.card import ActorCard
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from acdir_server.settings import DecodingSettings
from acdir_server.settings.algorithms import SCHEDULE_SETTINGS
from acdir_server.version import __version__

log = logging.getLogger(__name__)
FORMAT_VERSION = 2
_CYCLE_PASSES = 2  # A draft and its check.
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
    elif named.keys().isdisjoint(SCHEDULE_SETTINGS) and not card.seeded_blocks:
        named["tokens_per_step"] = 1 if named.get("block_length", card.defaults.get("block_length", 32)) <= 4 else 2
    return EngineOptions(**named)


def _lacks_critic(call: Call, config: EngineConfig) -> bool:
    method, policy = call.settings.get("remask_method", "actor_only"), call.settings.get("unmask_policy", "confidence")
    return method not in config.remask_methods or policy not in config.unmask_policies


class Suite:
    def __init__(self, options: EngineOptions, bench: BenchOptions) -> None:
        if fixed := sorted(options.with_preset().named().keys() & _FIXED_BY_CASES):
            raise UsageError(
                f"The cases set {fixed[0]} themselves. Leave out its flag or preset, or compare with --ab."
            )
        self.device = choose_device(options.first_device)
        self.options = with_default_model(options, self.device, bench.shape)
        card = EngineConfig(self.options).card
        if card.is_only_autoregressive:
            raise UsageError("The cases are for diffusion models. Compare an autoregressive one's settings with --ab.")
        self.options = _with_standard_schedule(self.options, card)
        self._config = config = EngineConfig(self.options)
        cases = all_cases(bench, Planner(config).defaults.gen_length, config.critic_config is not None, card)
        self.cases = choose_cases(cases, bench.cases or main_cases(card, self.device.type == "cuda"))
        if not bench.cases and self.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
            log.warning("This card has no FP8, so those cases are left out.")
            self.cases = [case for case in self.cases if self._quantization(case) != "fp8"]
        for case in self.cases:  # Report missing data or a missing critic now, not minutes into the run.
            if any(_lacks_critic(call, config) for call in case.calls()):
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
        card = self._config.card
        if card.canvas_length:
            self._transformers_generate()
        elif not card.seeded_blocks:  # The plain loop lacks Nemotron's sampler.
            self._baselines()
        free_unused_memory()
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
        if measured >= {"autoregressive", "self_speculation"} and Planner(self._config).defaults.block_steps == 1:
            pass_s = {row["case"]: row["seconds"] / row["passes"] for row in self.report["cases"]}
            self.report["steps_per_cycle"] = _CYCLE_PASSES * pass_s["self_speculation"] / pass_s["autoregressive"]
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

    def _transformers_generate(self) -> None:
        dtype = choose_dtype(self.options.actor_forward_dtype, self.device)
        for case in (case for case in self.cases if case.server is None):
            try:
                self._add(case, run_generate(self._config, self.device, dtype, case.calls()).figures())
            except torch.OutOfMemoryError:
                log.error("transformers ran out of memory. It needs twice the weights' size to build a random model.")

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
            free_unused_memory()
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
                figures["ms_per_pass"] = 1000 * run.seconds / max(figures["passes"], 1)
                figures |= {"peak_memory_gib": memory / GIB, "start_s": child.start_s, "engine": after["engine"]}
                if limit := limits.get(case.name):
                    figures |= {"limit_tokens_per_s": run.tokens / limit, "share_of_limit": limit / run.seconds}
                self._add(case, figures)

    def _add(self, case: Case, figures: dict[str, Any]) -> None:
        log.info("%s: %.0f tokens/s", case.name, figures["tokens_per_s"])
        self.report["cases"].append({"case": case.name, "clients": case.clients, "series": case.series, **figures})

    def _quantization(self, case: Case) -> str:
        return "none" if case.server is None else case.server.get("quantization", self.options.quantization)
