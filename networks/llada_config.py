"""LLaDA's config.json, and the tensors that a checkpoint with that config holds."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from .card import ActorCard
from .checkpoint import CheckpointError, Shape, check_tensors, read_json, tensor_shapes, weight_files

PREFIX = "model.transformer."

# The official code has switches for other architectures. Every released LLaDA sets them like this.
_FIXED: dict[str, Any] = {
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "block_group_size": 1,
    **dict.fromkeys(("layer_norm_with_affine", "rope", "rope_full_precision"), True),
    **dict.fromkeys(("alibi", "weight_tying", "scale_logits", "input_emb_norm", "attention_layer_norm"), False),
    **dict.fromkeys(("include_bias", "include_qkv_bias", "bias_for_layer_norm"), False),
}
_SIZES = ("d_model", "n_layers", "n_heads", "mlp_hidden_size", "embedding_size", "max_sequence_length")


@dataclass(frozen=True)
class LLaDAConfig:
    d_model: int
    n_layers: int
    n_heads: int
    mlp_hidden_size: int
    embedding_size: int
    mask_token_id: int | None = None
    eos_token_id: int | None = None
    max_sequence_length: int = 4096
    rope_theta: float = 500000.0
    rms_norm_eps: float = 1e-5

    @property
    def head_size(self) -> int:
        return self.d_model // self.n_heads

    @property
    def card(self) -> ActorCard:
        return ActorCard(
            architecture="llada",
            width=self.d_model,
            layers=self.n_layers,
            vocab_size=self.embedding_size,
            context=self.max_sequence_length,
            mask_id=self.mask_token_id,
            eos_id=self.eos_token_id,
            supports_cache=True,
            hidden_layers=(0, self.n_layers // 2, self.n_layers),
        )

    @classmethod
    def read(cls, folder: Path) -> "LLaDAConfig":
        path = folder / "config.json"
        found = {key: value for key, value in read_json(path).items() if value is not None}
        if found.get("model_type") != "llada":
            raise CheckpointError(
                f"{path} describes a model of type {found.get('model_type')!r}, which ACDiR cannot decode. "
                "Give a LLaDA checkpoint, such as GSAI-ML/LLaDA-8B-Instruct."
            )
        for key, value in {**_FIXED, "n_kv_heads": found.get("n_heads")}.items():
            if found.get(key, value) != value:
                raise CheckpointError(f"{path} sets {key} to {found[key]!r}. Only LLaDA with {value!r} is supported.")
        found.setdefault("embedding_size", found.get("vocab_size"))
        for key in _SIZES:
            if not isinstance(found.get(key), int) or found[key] < 1:
                raise CheckpointError(f"{path} needs a positive whole number as {key}. Copy or download it again.")
        if found["d_model"] % (2 * found["n_heads"]):
            raise CheckpointError(f"{path}: d_model over n_heads must be an even number. Copy or download it again.")
        return cls(**{field.name: found[field.name] for field in fields(cls) if field.name in found})

    def as_json(self) -> dict[str, Any]:
        derived = {"n_kv_heads": self.n_heads, "vocab_size": self.embedding_size, "pad_token_id": self.eos_token_id}
        return {"model_type": "llada", "architectures": ["LLaDAModelLM"], **asdict(self), **derived, **_FIXED}

    def tensor_shapes(self) -> dict[str, Shape]:
        """Every tensor of the checkpoint, by its name on disk."""
        width, inner = self.d_model, self.mlp_hidden_size
        block: dict[str, Shape] = {
            **dict.fromkeys(("attn_norm", "ff_norm"), (width,)),
            **dict.fromkeys(("q_proj", "k_proj", "v_proj", "attn_out"), (width, width)),
            **dict.fromkeys(("ff_proj", "up_proj"), (inner, width)),
            "ff_out": (width, inner),
        }
        shapes: dict[str, Shape] = {
            **dict.fromkeys(("wte", "ff_out"), (self.embedding_size, width)),
            "ln_f": (width,),
            **{f"blocks.{layer}.{name}": shape for layer in range(self.n_layers) for name, shape in block.items()},
        }
        return {f"{PREFIX}{name}.weight": shape for name, shape in shapes.items()}

    def check_weights(self, folder: Path) -> None:
        found = {name: shape for file in weight_files(folder) for name, shape in tensor_shapes(file).items()}
        check_tensors(found, self.tensor_shapes(), f"The checkpoint {folder}")
