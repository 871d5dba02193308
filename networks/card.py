"""What can be known of an actor before its weights are read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

PAGE_SIZE = (
    64  # Tokens in a page of the KV cache. Attention reads a page's keys in whole steps, so it is a power of two.
)
ALL_FAST_MODES = ("full_window", "truncate_future", "block_cache", "dual_cache")


@dataclass(frozen=True)
class ActorCard:
    """The fields that have a default say how a family decodes. The defaults are LLaDA's."""

    architecture: str
    width: int
    layers: int
    vocab_size: int  # Columns of the logits; the tokenizer may have fewer tokens.
    context: int  # The longest sequence that it was trained on.
    mask_id: int | None
    eos_id: int | None
    supports_cache: bool  # Whether it can keep keys and values from one pass to the next.
    hidden_layers: tuple[int, ...]  # The states that a critic reads, by the layers before them; 0 is the embedding.
    algorithms: tuple[str, ...] = ("diffusion",)  # Modules of `decoding.algorithms`. `defaults` names any but this one.
    # A token sees only its own block and earlier ones, so the cache is exact and always on. Blocks of 1 are causal.
    block_causal: bool = False
    logit_shift: int = 0  # Row `p - logit_shift` of the logits predicts position p.
    fast_modes: tuple[str, ...] = ALL_FAST_MODES
    schedule: Literal["even", "dream"] = "even"  # How a block's masks are shared out among its steps.
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)  # Of request settings.
    edits: bool = False  # Whether it may be trained to replace committed tokens.
    # Further defaults, by the version in the checkpoint's name, where the files of several versions look alike.
    version_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    # A candidate's confidence comes from the plain softmax, that after temperature, or that after top-p and top-k too.
    confidence: Literal["plain", "tempered", "truncated"] = "plain"
    top_p_first: bool = False  # Whether top-p cuts before top-k.
    steps_per_block: bool = False  # Whether `steps` counts in one block, instead of over the canvas.
    raw_bos: str | None = None  # The token before a text that has no chat template, if the tokenizer does not add it.
    eos_after_continuation: bool = False  # Whether a likelihood is that of the continuation and an eos.
