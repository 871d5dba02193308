"""Resolves the options that depend on the model: the backend and the context length."""

import logging

from acdir_server.errors import UsageError
from acdir_server.networks.card import ActorCard
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.options import EngineOptions

log = logging.getLogger(__name__)


def choose_backend(options: EngineOptions, family: TransformerConfig | None, card: ActorCard) -> str:
    """Return the backend to try. `auto` becomes `hf` if the options rule LMDeploy out."""
    backend, obstacle = options.actor_forward_backend, None
    family_name = family.family if family else card.architecture
    for name, neutral in (("quantization", "none"), ("rope_scaling", 1), ("devices", ()), ("offload", [])):
        if not family and getattr(options, name) != neutral:
            raise UsageError(f"--{name} is not for masked LMs like {family_name}. Leave the flag out.")
    if card.sliding_window and "cache" in options.offload:
        raise UsageError(f"{family_name}'s sliding layers cannot offload their cache. Leave `cache` out.")
    if not (family and family.runs_on_lmdeploy):
        obstacle = f"it runs only LLaDA, and this actor is {family_name}"
    elif options.quantization != "none":
        obstacle = f"it has no --quantization {options.quantization}"
    elif options.lora_modules or options.max_loras or options.enable_lora:
        obstacle = "it has no slots for adapters"
    elif options.offload or len(options.devices) > 1:
        obstacle = f"it has no --{'offload' if options.offload else 'devices'}"
    if obstacle and backend == "lmdeploy":
        raise UsageError(f"The lmdeploy backend cannot run: {obstacle}. Use --actor_forward_backend hf.")
    if obstacle and backend == "auto":
        log.warning("Using the hf backend instead of LMDeploy: %s.", obstacle)
    return "hf" if obstacle else backend


def context_length(options: EngineOptions, family: TransformerConfig | None, card: ActorCard) -> int:
    """Return the longest sequence to serve, or raise `UsageError`."""
    trained = card.context
    context = options.max_model_len or min(trained, (family and family.default_context) or trained)
    if context > trained and not (family and "rope_scaling" in options.model_fields_set):
        remedy = "Lower it, or give --rope_scaling: above 1 it stretches the positions." if family else "Lower it."
        raise UsageError(
            f"--max_model_len {context} is beyond the {trained} tokens that the model was trained on. {remedy}"
        )
    if context <= card.canvas_length:
        raise UsageError(f"--max_model_len must hold a prompt and a canvas of {card.canvas_length}. Raise it.")
    return context
