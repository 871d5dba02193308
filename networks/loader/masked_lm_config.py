"""The config of a transformers masked language model. transformers is imported only when such a config is read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..card import ActorCard
from ..config_file import ConfigFile
from ..families import family_list
from .checkpoint import CheckpointError, first_line, read_json, tensor_shapes, weight_files

_USUAL_CONTEXT = 512  # For models with relative positions, whose configs name no limit.


@dataclass(frozen=True)
class MaskedLMConfig:
    card: ActorCard
    pretrained: Any  # The transformers config object.

    @classmethod
    def read(cls, folder: Path) -> "MaskedLMConfig":
        path = folder / "config.json"
        _check_architecture(read_json(path), path)

        import torch
        from transformers import AutoConfig, AutoModelForMaskedLM

        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            with torch.device("meta"):
                model = AutoModelForMaskedLM.from_config(config, trust_remote_code=False)
            layers = config.num_hidden_layers
            card = ActorCard(
                architecture=config.model_type,
                width=config.hidden_size,
                layers=layers,
                vocab_size=config.vocab_size,
                context=_context(model),
                mask_id=getattr(config, "mask_token_id", None),
                eos_id=eos if isinstance(eos := getattr(config, "eos_token_id", None), int) else None,
                supports_cache=False,
                fast_modes=("full_window", "truncate_future"),
                hidden_layers=(0, layers // 2, layers),
            )
        except Exception as error:  # Each architecture checks its config in its own way.
            raise CheckpointError(f"transformers cannot build {path} ({first_line(error)}). {_remedy()}") from error
        return cls(card, config)

    def check_weights(self, folder: Path) -> None:
        """Check that the files are complete. Tensor names are checked at load time, when transformers renames them."""
        for file in weight_files(folder):
            tensor_shapes(file)


def _remedy() -> str:
    return (
        f"Give a checkpoint of one of these families: {family_list()}. Or give a masked language model that "
        "AutoModelForMaskedLM loads without remote code, such as answerdotai/ModernBERT-base."
    )


def _check_architecture(found: dict[str, Any], path: Path) -> None:
    from transformers.models.auto import modeling_auto

    kind = str(found.get("model_type"))
    masked = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    causal = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    decodes = kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    if (causal and not masked) or decodes or found.get("is_decoder") or found.get("causal"):
        raise CheckpointError(
            f"{path} describes an autoregressive model ({kind}), which cannot fill masks in parallel. {_remedy()}"
        )
    if not masked:
        names = "".join(f"{name}, " for name in ConfigFile(path.parent).architectures)
        raise CheckpointError(f"{path} describes an unknown architecture ({names}model_type {kind}). {_remedy()}")


def _context(model: Any) -> int:
    for name, module in model.named_modules():
        # RoBERTa-style models start their position ids after the padding token's id.
        if name.endswith(".position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return len(module.weight) - module.padding_idx - 1
    return getattr(model.config, "max_position_embeddings", None) or _USUAL_CONTEXT
