"""The sizes and switches of the transformer, without torch. Each family in `families/` is a subclass."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from .card import ActorCard
from .config_file import ConfigFile
from .loader.checkpoint import MISMATCH_REMEDY, Shape, check_tensors, tensor_shapes, weight_files
from .tensor_names import StoredTensor, TensorNames, layer_tensors, stored_tensors, table_tensors

if TYPE_CHECKING:
    from torch import Tensor

    from .models.transformer import Transformer


@dataclass(frozen=True)
class ExpertsConfig:
    """Routed experts beside a shared one. The router takes the best groups first, then the best experts in them."""

    count: int
    per_token: int
    width: int
    shared_width: int
    groups: int = 1
    groups_per_token: int = 1
    scale: float = 1.0  # The sum of a token's weights.
    dense_layers: int = 0  # The first layers have no experts.


@dataclass(frozen=True)
class TransformerConfig:
    family: ClassVar[str]  # The name used in error messages.
    architectures: ClassVar[tuple[str, ...]]  # The names in config.json that select this family.
    model_type: ClassVar[str]
    claims_model_type: ClassVar[bool] = True  # Whether `model_type` selects the family if the architecture is unknown.
    tensor_names: ClassVar[TensorNames] = TensorNames()
    end_tokens: ClassVar[tuple[str, ...]] = ()  # These end a reply as eos does, if the tokenizer has them.
    bpe_split: ClassVar[str | None] = None  # The pattern that cuts text for BPE, if there may be no tokenizer.json.
    default_context: ClassVar[int | None] = None  # Caps the default context where config.json's is too large.
    runs_on_lmdeploy: ClassVar[bool] = False
    skipped_tensors: ClassVar[tuple[str, ...]] = ()  # The prefixes of stored tensors that text does not need.
    merges_adapters: ClassVar[bool] = True
    own_drafter: ClassVar[str | None] = None  # The subfolder in which a checkpoint may bring a drafting adapter.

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
    key_value_heads: int = 0  # 0 is as many as `n_heads`.
    head_dim: int = 0  # 0 is `d_model / n_heads`.
    rotary_dim: int = 0  # How many of a head's elements are rotated; 0 is all.
    sliding_window: int = 0  # Only the configs that `of_layer` returns set it.
    stored_in_fp8: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    tied_head: bool = False
    experts: ExpertsConfig | None = None
    other_end_ids: tuple[int, ...] = ()
    source: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # config.json, if it was read.

    @classmethod
    def fields_from(cls, file: ConfigFile) -> dict[str, Any]:
        """Return this class's fields, read from the family's config.json."""
        return file.llama_sizes()

    def decoding(self) -> dict[str, Any]:
        """Return the fields of `ActorCard` in which the family differs from LLaDA."""
        return {}

    def model_class(self) -> "type[Transformer]":
        """Return the model that runs this family. A family with its own `forward` returns a subclass."""
        from .models.transformer import Transformer  # It imports torch.

        return Transformer

    def of_layer(self, layer: int) -> "TransformerConfig":
        """Return the config with this layer's heads, RoPE and window. Sliding layers must be alike, as must others."""
        return self

    def one_layer_of_each_kind(self) -> "TransformerConfig":
        """Return a shallow config that still runs all of the family's kernels."""
        return replace(self, n_layers=1, experts=self.experts and replace(self.experts, dense_layers=0))

    def table_tensors(self) -> Iterator[StoredTensor]:
        """Yield the checkpoint's tensors that belong to no layer."""
        return table_tensors(self)

    def layer_tensors(self, layer: int) -> Iterator[StoredTensor]:
        return layer_tensors(self, layer)

    def scale_frequencies(self, frequencies: "Tensor") -> "Tensor":
        """Return the rotary frequencies as the family uses them."""
        return frequencies

    def query_scale(self, position: int) -> float:
        """Return the factor of the queries at a position. It must not fall as the position grows."""
        return 1.0

    @classmethod
    def read(cls, folder: Path) -> Self:
        file = ConfigFile(folder)
        source = file.values  # `fields_from` may replace it with a normalised copy.
        config = cls(**cls.fields_from(file), source=source)
        for own in map(config.of_layer, range(config.n_layers)):
            if own.n_heads % own.n_kv_heads:
                raise file.damaged("the number of key heads must divide that of query heads")
            if own.rotary_size % 2 or not 0 < own.rotary_size <= own.head_size:
                raise file.damaged("the rotated part of a head must have an even size, and fit in it")
        return config

    def as_json(self) -> dict[str, Any]:
        return dict(self.source)

    @property
    def card(self) -> ActorCard:
        return ActorCard(
            architecture=self.model_type,
            width=self.d_model,
            layers=self.n_layers,
            vocab_size=self.embedding_size,
            context=self.max_sequence_length,
            mask_id=self.mask_token_id,
            eos_id=self.eos_token_id,
            supports_cache=True,
            hidden_layers=(0, self.n_layers // 2, self.n_layers),
            **self.decoding(),
        )

    @property
    def n_kv_heads(self) -> int:
        return self.key_value_heads or self.n_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.d_model // self.n_heads

    @property
    def rotary_size(self) -> int:
        return self.rotary_dim or self.head_size

    @property
    def qkv_widths(self) -> list[int]:
        return [heads * self.head_size for heads in (self.n_heads, self.n_kv_heads, self.n_kv_heads)]

    @property
    def random_experts_in_use(self) -> int:
        """How many of a layer's experts a random router takes. A benchmark's shape may imitate a trained one's skew."""
        return self.source.get("random_experts_in_use", self.experts.count if self.experts else 0)

    def experts_in(self, layer: int) -> ExpertsConfig | None:
        return self.experts if self.experts and layer >= self.experts.dense_layers else None

    def dense_width(self, layer: int) -> int:
        """Return the width of the dense MLP, or of the shared expert in an MoE layer."""
        experts = self.experts_in(layer)
        return experts.shared_width if experts else self.mlp_hidden_size

    def tensor_shapes(self) -> dict[str, Shape]:
        """Return the shape of every tensor in the checkpoint, by its name on disk."""
        return {tensor.name: tensor.shape for tensor in stored_tensors(self)}

    def reads_tensor(self, name: str) -> bool:
        # The first Llamas store their rotary frequencies, which follow from the config.
        return not (name.endswith(".rotary_emb.inv_freq") or name.startswith(self.skipped_tensors))

    def check_weights(self, folder: Path) -> None:
        found = {name: shape for file in weight_files(folder) for name, shape in tensor_shapes(file).items()}
        found = {name: shape for name, shape in found.items() if self.reads_tensor(name)}
        if self.tied_head:  # Some trainers also save the tied head.
            found.pop(f"{self.tensor_names.head}.weight", None)
        remedy = MISMATCH_REMEDY
        if "quantization_config" in self.source:  # Not an error by itself: the key can survive dequantisation.
            remedy = "It is already quantised. Give the original checkpoint, with --quantization."
        check_tensors(found, self.tensor_shapes(), f"The checkpoint {folder}", remedy)
