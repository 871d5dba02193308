"""Building the actor: its weights, its adapter, and the backend that runs it."""

import gc
import importlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.loading.hidden_layers import HiddenLayers
from acdir_server.errors import UsageError
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.layers.lora import LoraLinear
from acdir_server.networks.loader.checkpoint import first_line
from acdir_server.networks.loader.masked_lm_config import MaskedLMConfig
from acdir_server.networks.loader.placement import Placement, Share
from acdir_server.networks.loader.transformer_store import load_transformer, random_transformer
from acdir_server.networks.lora.drafting import attach_drafter
from acdir_server.networks.lora.slots import reserve_slots
from acdir_server.networks.models.base import Model
from acdir_server.networks.models.transformer import Transformer
from acdir_server.networks.transformer_config import TransformerConfig

# PEFT, transformers and LMDeploy each take seconds to import, so they are imported lazily.

log = logging.getLogger(__name__)


def load_actor(
    config: EngineConfig,
    kernels: PlainKernels,
    device: torch.device,
    dtype: torch.dtype,
    hidden: HiddenLayers,
    placement: Placement | None = None,
) -> tuple[Model, str]:
    """Return the actor and the name of its backend. Without `placement`, the whole actor is on `device`."""
    model_config = config.actor_config
    if isinstance(model_config, MaskedLMConfig):
        return _masked_lm(config, model_config, device, dtype, hidden), "hf"
    if hidden.extra:
        _check_keeps_extra_layers(model_config)
    on_lmdeploy = _import_lmdeploy(config) if config.backend != "hf" else None  # Fail before the slow weight load.
    placement = placement or Placement([Share(device, kernels, range(model_config.n_layers))])
    actor = _transformer(config, model_config, placement, dtype, hidden.extra)
    if on_lmdeploy and any(isinstance(layer, LoraLinear) for layer in actor.modules()):
        reason = "the adapter is too small to merge into 16-bit weights, and LMDeploy's layers cannot run it unmerged"
        if config.backend == "lmdeploy":
            raise UsageError(f"The lmdeploy backend cannot run: {reason}. Use --actor_forward_backend hf.")
        log.warning("Using the hf backend instead of LMDeploy: %s.", reason)
    elif on_lmdeploy:
        try:
            return on_lmdeploy(actor), "lmdeploy"
        except Exception as error:  # From LMDeploy, a compiler or the driver.
            _fall_back_or_raise(config, f"its trial pass failed ({first_line(error)})", error)
        gc.collect()  # Outside `except`, where the traceback no longer holds the trial's tensors.
        torch.cuda.empty_cache()
    return actor, "hf"


def _check_keeps_extra_layers(model_config: TransformerConfig) -> None:
    model_class = model_config.model_class()
    if any(getattr(model_class, name) is not getattr(Transformer, name) for name in ("forward", "finish", "hidden")):
        raise UsageError(
            f"{model_config.family} has its own forward pass, which keeps only the hidden layers "
            f"{model_config.card.hidden_layers}. Use only those in the rule's needs_hidden."
        )


def _import_lmdeploy(config: EngineConfig) -> Callable[[Transformer], Model] | None:
    try:
        with _preserve_logging():
            return importlib.import_module("acdir_server.networks.models.lmdeploy_llama").LMDeployActor
    except Exception as error:  # Not installed, another version, or a library that does not fit this torch.
        _fall_back_or_raise(config, f"it does not import ({first_line(error)})", error)
        return None


@contextmanager
def _preserve_logging() -> Iterator[None]:
    """Undo the side effects of importing LMDeploy, which mutes our log below errors and logs to stdout."""
    levels = {handler: handler.level for handler in logging.root.handlers}
    try:
        yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)
        logging.getLogger("lmdeploy").setLevel(logging.WARNING)


def _fall_back_or_raise(config: EngineConfig, reason: str, error: Exception) -> None:
    log.debug("LMDeploy failed: %s", reason, exc_info=error)
    if config.backend == "lmdeploy":
        raise UsageError(
            f"The lmdeploy backend cannot run: {reason}. In ACDiR's folder, `pip install '.[lmdeploy]'` installs the "
            "release that it needs. Or use --actor_forward_backend hf."
        ) from error
    log.warning("Using the hf backend instead of LMDeploy: %s.", reason)


def _transformer(
    config: EngineConfig,
    model_config: TransformerConfig,
    placement: Placement,
    dtype: torch.dtype,
    extra_layers: tuple[int, ...],
) -> Transformer:
    """Load the model. With an adapter, layers are placed afterwards, since PEFT needs the unconverted model."""
    device, placed_on_load = (placement.merging_device, None) if config.adapter_folder else (placement.home, placement)
    if config.options.random_weights:
        model = random_transformer(model_config, device, dtype, placement=placed_on_load)
    else:
        model = load_transformer(config.fetch_weights(), device, dtype, model_config.embedding_size, placed_on_load)
    if config.adapter_folder:
        from acdir_server.networks.lora.serving import adapt_transformer

        adapt_transformer(model, config.adapter_folder, config.adapter_table_rows, placement.home)
        placement.place_tables(model)
        for block in model.blocks:
            placement.place_block(block)
    model.extra_layers = extra_layers
    placement.build_stages(model.requires_grad_(False), config.context, config.options.rope_scaling)
    if config.drafter:
        attach_drafter(model, config.drafter, not config.options.random_weights)
    reserve_slots(model, config.adapters.slots, config.adapters.max_rank)
    return model


def _masked_lm(
    config: EngineConfig, model_config: MaskedLMConfig, device: torch.device, dtype: torch.dtype, hidden: HiddenLayers
) -> Model:
    from acdir_server.networks.loader.masked_lm_store import load_masked_lm, random_masked_lm
    from acdir_server.networks.models.masked_lm import MaskedLMActor

    if hidden.requested:  # Only a pass shows the states' shapes, so run one on random weights before the download.
        available = MaskedLMActor(random_masked_lm(model_config, device, dtype), model_config.card).available_layers()
        if missing := [layer for layer in hidden.requested if layer not in available]:
            raise UsageError(
                f"This {config.family_name} model has no state of its full width for each token at hidden layer "
                f"{missing[0]}. Set the rule's needs_hidden to True"
                + (f", or choose from {available}." if available else ".")
            )
    if config.options.random_weights:
        model = random_masked_lm(model_config, device, dtype)
    else:
        model = load_masked_lm(config.fetch_weights(), device, dtype)
    if config.adapter_folder:
        from acdir_server.networks.lora.serving import adapt_masked_lm

        adapt_masked_lm(model, config.adapter_folder)
    return MaskedLMActor(model, model_config.card, hidden.extra)
