"""DiffusionGemma, for text: one stack of layers that encodes causally, and denoises canvases of random tokens."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config_file import ConfigFile
from ..loader.checkpoint import CheckpointError
from ..tensor_names import StoredTensor, TensorNames, mlp_tensors, row_slices, table_tensors
from ..transformer_config import ExpertsConfig, TransformerConfig

if TYPE_CHECKING:
    from torch import Tensor

    from ..models.transformer import Transformer

ENCODER_LAYER = "model.encoder.language_model.layers.{}"
LAYER_NORMS = (
    *("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "pre_feedforward_layernorm_2"),
    *("post_feedforward_layernorm", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"),
)
_SLIDING, _GLOBAL = "sliding_attention", "full_attention"
_SELF_CONDITIONING = "model.decoder.self_conditioning"
_FIXED = {
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "tie_word_embeddings": True,
    "use_bidirectional_attention": "vision",
}
# transformers' defaults, for a checkpoint without them.
_SAMPLER: dict[str, float] = {
    "max_denoising_steps": 48,
    "t_max": 0.8,
    "t_min": 0.4,
    "entropy_bound": 0.1,
    "stability_threshold": 1,
    "confidence_threshold": 0.005,
}


@dataclass(frozen=True)
class DiffusionGemmaConfig(TransformerConfig):
    """The inherited attention fields are those of the global layers."""

    family = "DiffusionGemma"
    architectures = ("DiffusionGemmaForBlockDiffusion",)
    model_type = "diffusion_gemma"
    default_context = 32768
    tensor_names = TensorNames(
        embedding="model.decoder.embed_tokens", final_norm="model.decoder.norm", layer="model.decoder.layers.{}"
    )
    skipped_tensors = ("model.encoder.vision_tower.", "model.encoder.embed_vision.")
    merges_adapters = False

    canvas_length: int = 256
    logit_cap: float = 30.0
    turning_share: float = 1.0  # The share of a head's pairs that RoPE turns.
    sliding_layers: tuple[int, ...] = ()
    sliding_fields: Mapping[str, Any] = field(default_factory=dict, hash=False)  # Where those layers differ.
    sampler: Mapping[str, float] = field(default_factory=dict, hash=False)

    @classmethod
    def fields_from(cls, file: ConfigFile) -> dict[str, Any]:
        file.require({"tie_word_embeddings": True})
        text = _section(file, "text_config")
        text.require(_FIXED)
        layers, kinds = text.size("num_hidden_layers"), text.get("layer_types")
        if not (
            isinstance(kinds, list) and len(kinds) == layers and all(kind in (_SLIDING, _GLOBAL) for kind in kinds)
        ):
            raise file.damaged(f"layer_types must name {_SLIDING} or {_GLOBAL} for each layer")
        if kinds[-1] != _GLOBAL:
            raise file.damaged(f"the last of layer_types must be {_GLOBAL}")
        dense_width, count = text.size("intermediate_size"), text.size("num_experts")
        experts = ExpertsConfig(count, text.size("top_k_experts"), text.size("moe_intermediate_size"), dense_width)
        if experts.per_token > count:
            raise file.damaged("top_k_experts must be at most num_experts")
        eos = file.get("eos_token_id", text.get("eos_token_id"))
        eos, *other_ends = eos if isinstance(eos, list) and eos else [eos]
        sliding = {"sliding_window": text.size("sliding_window"), **_attention_fields(text, kinds, _SLIDING)}
        return {
            "d_model": text.size("hidden_size"),
            "n_layers": layers,
            "n_heads": text.size("num_attention_heads"),
            "mlp_hidden_size": dense_width,
            "embedding_size": text.size("vocab_size"),
            "eos_token_id": eos,
            "other_end_ids": tuple(other_ends),
            "max_sequence_length": text.size("max_position_embeddings"),
            "rms_norm_eps": text.number("rms_norm_eps", 1e-6),
            "tied_head": True,
            "experts": experts,
            "stored_in_fp8": _is_fp8(file),
            "canvas_length": file.size("canvas_length"),
            "logit_cap": text.number("final_logit_softcapping", cls.logit_cap),
            "sliding_layers": tuple(layer for layer, kind in enumerate(kinds) if kind == _SLIDING),
            "sliding_fields": sliding,
            "sampler": _sampler_defaults(file.folder),
            **_attention_fields(text, kinds, _GLOBAL),
        }

    def decoding(self) -> dict[str, Any]:
        return {
            "algorithms": ("renoise",),
            "block_causal": True,
            "fast_modes": ("full_window",),
            "raw_bos": "<bos>",
            "canvas_length": self.canvas_length,
            "sliding_window": self.sliding_fields["sliding_window"] if self.sliding_layers else 0,
            "defaults": {"algorithm": "renoise", "block_length": self.canvas_length, **self.sampler},
        }

    def model_class(self) -> "type[Transformer]":
        from ..models.diffusion_gemma import DiffusionGemma  # It imports torch.

        return DiffusionGemma

    def of_layer(self, layer: int) -> "DiffusionGemmaConfig":
        return replace(self, **self.sliding_fields) if layer in self.sliding_layers else self

    def one_layer_of_each_kind(self) -> "DiffusionGemmaConfig":
        return replace(self, n_layers=2, sliding_layers=(0,) if self.sliding_layers else ())

    def scale_frequencies(self, frequencies: "Tensor") -> "Tensor":
        """Proportional RoPE pairs elements across the whole head, and leaves the slowest pairs as they are."""
        scaled = frequencies.clone()
        scaled[int(self.turning_share * self.head_size // 2) :] = 0
        return scaled

    @property
    def projected_widths(self) -> list[int]:
        """The outputs of the QKV projection. A global layer makes its values from the keys' projection."""
        return self.qkv_widths if self.sliding_window else self.qkv_widths[:2]

    def table_tensors(self) -> Iterator[StoredTensor]:
        yield from table_tensors(self)
        yield StoredTensor(f"{_SELF_CONDITIONING}.pre_norm.weight", (self.d_model,), "self_conditioning.norm")
        yield from self._mlp(_SELF_CONDITIONING, "self_conditioning.mlp")

    def layer_tensors(self, layer: int) -> Iterator[StoredTensor]:
        prefix, own = self.tensor_names.layer.format(layer), self.of_layer(layer)
        for name, shape, parameter, part in (*own._unquantized(), *own._matrices()):
            yield StoredTensor(f"{prefix}.{name}", shape, f"blocks.{layer}.{parameter}", part)
        for mode, stack in enumerate((ENCODER_LAYER.format(layer), prefix)):
            yield StoredTensor(f"{stack}.layer_scalar", (1,), f"blocks.{layer}.scalars", (mode,))

    def _unquantized(self) -> Iterator[StoredTensor]:
        assert self.experts
        width, count = self.d_model, self.experts.count
        for name in LAYER_NORMS:
            yield StoredTensor(f"{name}.weight", (width,), name)
        for index, name in enumerate(self.tensor_names.qk_norms):
            yield StoredTensor(f"{name}.weight", (self.head_size,), "head_norms", (index,))
        yield StoredTensor("router.proj.weight", (count, width), "router.weight")
        yield StoredTensor("router.scale", (width,), "router.scale")
        yield StoredTensor("router.per_expert_scale", (count,), "router.per_expert_scale")

    def _matrices(self) -> Iterator[StoredTensor]:
        widths = self.projected_widths
        tensors = [
            StoredTensor(f"{name}.weight", (size, self.d_model), "qkv.weight", (rows,))
            for name, size, rows in zip(self.tensor_names.qkv, widths, row_slices(widths), strict=False)
        ]
        tensors += [StoredTensor("self_attn.o_proj.weight", (self.d_model, widths[0]), "attn_out.weight")]
        for tensor in (*tensors, *self._mlp("mlp", "mlp"), *self._expert_tensors()):
            yield tensor
            if self.stored_in_fp8:
                name, shape, parameter, part = tensor
                yield StoredTensor(f"{name}_scale", (shape[0], 1), f"{parameter}_stored_scale", part)

    def _mlp(self, name: str, module: str) -> Iterator[StoredTensor]:
        names = [f"{name}.{part}" for part in self.tensor_names.mlp_parts]
        parameters = (f"{module}.gate_up.weight", f"{module}.ff_out.weight")
        return mlp_tensors(names, self.d_model, self.mlp_hidden_size, *parameters)

    def _expert_tensors(self) -> Iterator[StoredTensor]:
        """The original checkpoint stacks its experts, and an FP8 one stores each apart."""
        assert self.experts
        count, width, inner = self.experts.count, self.d_model, self.experts.width
        if not self.stored_in_fp8:
            yield StoredTensor("experts.gate_up_proj", (count, 2 * inner, width), "experts.gate_up")
            yield StoredTensor("experts.down_proj", (count, width, inner), "experts.down")
            return
        for expert in range(count):
            names = [f"experts.{expert}.{part}" for part in self.tensor_names.mlp_parts]
            yield from mlp_tensors(names, width, inner, "experts.gate_up", "experts.down", expert)


def _section(file: ConfigFile, key: str, default: dict[str, Any] | None = None) -> ConfigFile:
    """Return the object under `key`, to be read like the file itself."""
    section, values = copy(file), file.get(key, default)
    if not isinstance(values, dict):
        raise file.damaged(f"{key} must be an object")
    section.values = {name: value for name, value in values.items() if value is not None}
    return section


def _attention_fields(text: ConfigFile, kinds: list[str], kind: str) -> dict[str, Any]:
    """Return the config's fields for the layers of one kind."""
    rope = _section(_section(text, "rope_parameters"), kind)
    if (rope_type := rope.get("rope_type", "default")) not in ("default", "proportional"):
        raise CheckpointError(f"{text.path} has the rope_type {rope_type!r}. Only default and proportional work.")
    rope.require({"factor": 1} | ({"partial_rotary_factor": 1} if rope_type == "default" else {}))
    sizes = {_head_sizes(text, layer, kind) for layer, each in enumerate(kinds) if each == kind} or {(0, 0)}
    if len(sizes) > 1:
        raise text.damaged(f"all {kind} layers must have the same heads")
    key_value_heads, head_dim = sizes.pop()
    return {
        "key_value_heads": key_value_heads,
        "head_dim": head_dim,
        "rope_theta": rope.number("rope_theta"),
        "turning_share": rope.number("partial_rotary_factor", 1.0),
    }


def _head_sizes(text: ConfigFile, layer: int, kind: str) -> tuple[int, int]:
    """Return a layer's key heads and head size. transformers saves the global layers' as `per_layer_config`."""
    heads, size = text.size("num_key_value_heads"), text.size("head_dim")
    if text.get("per_layer_config") is not None:
        by_layer = _section(text, "per_layer_config")
        own = _section(by_layer, next((key for key in by_layer.values if key.lstrip("0") == str(layer or "")), ""), {})
        return own.size("num_key_value_heads", heads), own.size("head_dim", size)
    if kind == _GLOBAL:
        return text.size("num_global_key_value_heads", heads), text.size("global_head_dim")
    return heads, size


def _is_fp8(file: ConfigFile) -> bool:
    if file.get("quantization_config") is None:
        return False
    quantization = _section(file, "quantization_config")
    layout = quantization.get("quant_method"), quantization.get("format", "float-quantized")
    if layout not in [("compressed-tensors", name) for name in ("float-quantized", "naive-quantized")]:
        raise CheckpointError(
            f"{file.folder} is quantised as {layout[0]} ({quantization.get('format', 'no format')}), and only FP8 in "
            "compressed-tensors loads. Give the original checkpoint, with --quantization."
        )
    return True


def _sampler_defaults(folder: Path) -> dict[str, float]:
    if not (folder / "generation_config.json").exists():
        return _SAMPLER
    file = ConfigFile(folder, "generation_config.json")
    sampler = _section(file, "sampler_config", {})
    sampler.require({"_cls_name": "EntropyBoundSamplerConfig"})
    file.values = _SAMPLER | file.values | sampler.values
    return {
        "max_denoising_steps": file.size("max_denoising_steps"),
        "stability_threshold": file.size("stability_threshold", least=0),
        "t_min": 0.0 if file.get("t_min") == 0 else file.number("t_min"),
        **{name: file.number(name) for name in ("t_max", "entropy_bound", "confidence_threshold")},
    }
