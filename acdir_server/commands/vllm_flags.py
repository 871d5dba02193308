"""The flags of `vllm serve`. Each one sets a flag of ours, asks for what already holds, or is refused with a remedy."""

import argparse
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from acdir_server.errors import UsageError

if TYPE_CHECKING:
    from acdir_server.config.engine_config import EngineConfig
    from acdir_server.options import EngineOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GpuShare:
    """A `--max_memory_gib` that is given as a share of the GPU, and resolved once the devices are known."""

    share: float


class Alias(NamedTuple):
    target: str  # The field that the flag sets.
    convert: Callable[[Any], Any] = lambda value: value  # Returns None for the field's default, or raises ValueError.
    nargs: str | int | None = None


class Demand(NamedTuple):
    """A flag that sets nothing. `holds` tells whether the server does what the flag's value asks for."""

    holds: Callable[[Any, "EngineConfig"], bool]
    remedy: str
    nargs: int | None = None


def _one_name(names: list[str]) -> str:
    if len(names) > 1:
        raise ValueError("Give one name, after MODEL. Without adapters, requests may use any name")
    return names[0]


def _gpu_share(text: str) -> GpuShare:
    if not 0 < (share := float(text)) <= 1:
        raise ValueError("Give a share above 0, up to 1")
    return GpuShare(share)


def _is_random(load_format: str) -> bool:
    if load_format not in ("auto", "safetensors", "dummy"):
        raise ValueError("Weights are read from safetensors files. Leave the flag out")
    return load_format == "dummy"


def _only(*values: str) -> Callable[[Any, "EngineConfig"], bool]:
    return lambda value, config: value in values


def _reads_calls_as(parser_name: str, config: "EngineConfig") -> bool:
    from acdir_server.planner import Planner
    from acdir_server.text.prompts import native_call_format
    from acdir_server.text.tool_parsers.generic import GENERIC_FORMAT

    served = native_call_format(config.tokenizer, Planner(config).defaults) or GENERIC_FORMAT
    return parser_name in served.parser_names


_ALWAYS = Demand(lambda is_on, config: is_on, "This is always on. Leave the flag out", nargs=0)
_SPLITTING = "To split the layers over GPUs, give --devices cuda:0,cuda:1. For a copy on each GPU, give --replicas"

ALIASES = {
    "model": Alias("ckpt_path"),
    "served_model_name": Alias("model_id", _one_name, "+"),
    "tokenizer": Alias("tokenizer_path"),
    "dtype": Alias("actor_forward_dtype", lambda name: {"auto": None, "float": "float32"}.get(name, name)),
    "max_num_seqs": Alias("max_batch_size"),
    "max_num_batched_tokens": Alias("max_batch_tokens"),
    "data_parallel_size": Alias("replicas", lambda count: None if count == "1" else count),
    "gpu_memory_utilization": Alias("max_memory_gib", _gpu_share),
    "enforce_eager": Alias("kernels", lambda is_on: "torch" if is_on else None, 0),
    "load_format": Alias("random_weights", _is_random),
    "default_chat_template_kwargs": Alias("chat_template_kwargs"),
}
DEMANDS = {
    "tensor_parallel_size": Demand(_only("1"), f"There is no tensor parallelism. {_SPLITTING}"),
    "pipeline_parallel_size": Demand(_only("1"), _SPLITTING),
    "kv_cache_dtype": Demand(_only("auto"), "The cache has the model's dtype. To save memory, give --offload cache"),
    "cpu_offload_gb": Demand(_only("0"), "Give --offload weights, or --devices cuda:0,cpu"),
    "swap_space": Demand(_only("0"), "To keep the cache in host memory, give --offload cache"),
    "tokenizer_mode": Demand(_only("auto", "hf"), "Only Hugging Face tokenizers are read. Leave the flag out"),
    # It permits a checkpoint's code to run. None is ever needed or run.
    "trust_remote_code": Demand(lambda is_on, config: True, "", nargs=0),
    "enable_prefix_caching": Demand(
        lambda is_on, config: is_on == config.card.block_causal,
        "Causal and block-causal models always share prefixes, except between requests with different cache_salt. "
        "Bidirectional models cannot. Leave the flag out",
        nargs=0,
    ),
    "enable_chunked_prefill": Demand(
        lambda is_on, config: is_on == config.card.block_causal,
        "Causal and block-causal models always prefill in chunks, and bidirectional models cannot. Leave the flag out",
        nargs=0,
    ),
    "tool_call_parser": Demand(_reads_calls_as, "The chat template decides the format of calls. Leave the flag out"),
    "enable_auto_tool_choice": _ALWAYS,
    "enable_request_id_headers": _ALWAYS,
    "enable_server_load_tracking": _ALWAYS,
}
_REFUSED_BY_REMEDY = {
    "A page of the KV cache always holds 64 tokens. Leave it out; --block_length is a decoding setting": ["block_size"],
    "Set $HF_HUB_CACHE instead": ["download_dir"],
    "Send it as a request field instead": ["return_tokens_as_token_ids"],
    "Set $HF_TOKEN instead": ["hf_token"],
    "Set $ACDIR_SERVER_LOG_LEVEL instead": ["uvicorn_log_level", "disable_uvicorn_access_log"],
    "Set $ACDIR_SERVER_REQUEST_LOG to 0 or 1 instead": ["disable_log_requests", "enable_log_requests"],
    "The log has no periodic statistics. Leave it out": ["disable_log_stats"],
    "Give each default as a flag, such as --temperature": ["generation_config", "override_generation_config"],
    "Edit a copy of the checkpoint's config.json, or give --rope_scaling": ["hf_overrides", "rope_theta"],
    "Give a folder with that tokenizer as --tokenizer_path": ["tokenizer_revision"],
    "Every adapter stays in a slot, in the model's dtype. Give --max_loras": ["max_cpu_loras", "lora_dtype"],
    "Give --speculate": ["speculative_config"],
    "The server speaks plain HTTP. Put a TLS proxy in front": ["ssl_keyfile", "ssl_certfile", "ssl_ca_certs"],
    "Grammars always run on llguidance. Leave it out": ["guided_decoding_backend", "structured_outputs_config"],
    _SPLITTING: ["distributed_executor_backend", "enable_expert_parallel"],
}
_REFUSED = {name: remedy for remedy, names in _REFUSED_BY_REMEDY.items() for name in names}
_SHORT = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"], "data_parallel_size": ["-dp"]}


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `ALIASES` and `DEMANDS` name. One that is not given leaves no attribute on the namespace."""
    shown = ", ".join(f"{_flag(name)} (--{alias.target})" for name, alias in ALIASES.items())
    group = parser.add_argument_group("vLLM's spellings", f"{shown}. Its other flags are taken where they hold.")
    flags: dict[str, Alias | Demand] = {**ALIASES, **DEMANDS}
    for name, flag in flags.items():
        shared: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        spellings = dict.fromkeys([_flag(name), f"--{name}", *_SHORT.get(name, [])])
        if flag.nargs == 0:
            group.add_argument(*spellings, action=argparse.BooleanOptionalAction, **shared)
        else:
            group.add_argument(*spellings, nargs=flag.nargs, **shared)


def translate_aliases(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return parsed flags with each of vLLM's spellings replaced by the field that it sets."""
    translated = {name: value for name, value in given.items() if name not in ALIASES}
    for name in sorted(given.keys() & ALIASES.keys()):
        target, convert, _ = ALIASES[name]
        try:
            value = convert(given[name])
        except ValueError as error:
            raise UsageError(f"{_flag(name)} {given[name]!r}: {error}.") from error
        if translated.setdefault(target, value) != value and value is not None:
            raise UsageError(f"{_flag(name)} sets --{target}, which is given too. Leave one out.")
    return translated


def gib_of(asked: GpuShare, options: "EngineOptions", has_replicas: bool) -> float:
    """Return the share in GiB of the smallest GPU that the model runs on."""
    remedy = "Give --max_memory_gib instead, or leave it out."
    if has_replicas:
        raise UsageError(f"--gpu-memory-utilization does not go with replicas, whose GPUs may differ. {remedy}")

    import torch

    from acdir_server.engine.loading.budget import GIB
    from acdir_server.engine.loading.devices import choose_devices

    gpus = [device for device in choose_devices(options) if device.type == "cuda"]
    if not gpus:
        raise UsageError(f"--gpu-memory-utilization needs a GPU, and the model runs on the CPU. {remedy}")
    limit_gib = asked.share * min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus) / GIB
    log.info("--gpu-memory-utilization %g is --max_memory_gib %.1f.", asked.share, limit_gib)
    return limit_gib


def check_demands(given: Mapping[str, Any], config: "EngineConfig") -> None:
    for name in sorted(given.keys() & DEMANDS.keys()):
        value, demand = given[name], DEMANDS[name]
        typed = _flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{_flag(name)} {value}"
        if not demand.holds(value, config):
            raise UsageError(f"{typed} is not supported. {demand.remedy}.")
        log.info("%s changes nothing, and can be left out.", typed)


def advice_on(flag: str, parser: argparse.ArgumentParser) -> str | None:
    """Return what to do about a flag of vLLM's that a command with a model does not take, else None."""
    name, known = flag.lstrip("-").replace("-", "_"), parser._option_string_actions
    if name in ALIASES and f"--{ALIASES[name].target}" in known:
        return f"Did you mean --{ALIASES[name].target}?"
    if "--ckpt_path" not in known:
        return None
    if name in DEMANDS:
        return "Only `acdir serve` takes this flag of vLLM's."
    remedy = _REFUSED.get(name) or _REFUSED.get(name.removeprefix("no_"))
    return remedy and f"{remedy}."


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
