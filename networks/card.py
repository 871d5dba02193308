"""The facts about an actor that are known before its weights load."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

PAGE_SIZE = 64  # Tokens per KV cache page. A power of two, so that no step of the attention kernel crosses a page.
DRAFTING = 1  # The phase of a draft's tokens, in which the drafting adapter acts. Other tokens have phase 0.
ALL_FAST_MODES = ("full_window", "truncate_future", "block_cache", "dual_cache")


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class ActorCard:
    """An actor's sizes, and how its family decodes. The defaults are LLaDA's."""

    architecture: str
    width: int
    layers: int
    vocab_size: int  # Columns of the logits; the tokenizer may have fewer tokens.
    context: int  # The longest sequence in training.
    mask_id: int | None
    eos_id: int | None
    supports_cache: bool  # Whether the model has a KV cache.
    hidden_layers: tuple[int, ...]  # The hidden states that a critic reads, by layer count; 0 is the embedding.
    algorithms: tuple[str, ...] = ("diffusion",)  # Modules of `decoding.algorithms`. Any other is set in `defaults`.
    # A token sees only its own block and earlier ones, so the cache is exact and always on. Blocks of 1 are causal.
    block_causal: bool = False
    # Above 0, the model has no mask. It denoises canvases of this many random tokens, and its cache is causal.
    canvas_length: int = 0
    # The model is causal, and also fills a block of masks after a real token. Such a block's logits are not shifted.
    seeded_blocks: bool = False
    sliding_window: int = 0  # Above 0, some layers see only this many tokens, and keep them in a cache of their own.
    logit_shift: int = 0  # Row `p - logit_shift` of the logits predicts position p.
    fast_modes: tuple[str, ...] = ALL_FAST_MODES
    schedule: Literal["even", "dream"] = "even"  # How a block's masks are shared out among its steps.
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)  # Overrides of request defaults.
    edits: bool = False  # Whether the family's checkpoints may be trained to edit committed tokens.
    # Further defaults, by the version in the checkpoint's name, where the files of several versions look alike.
    version_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    # The softmax that gives confidence: plain, after temperature, or after temperature, top-p and top-k.
    confidence: Literal["plain", "tempered", "truncated"] = "plain"
    top_p_first: bool = False  # Whether top-p cuts before top-k.
    steps_per_block: bool = False  # Whether `steps` counts in one block, instead of over the canvas.
    raw_bos: str | None = None  # Prepended to raw prompts, if the tokenizer does not add it.
    eos_after_continuation: bool = False  # Whether scoring appends eos to the continuation.

    @property
    def is_only_autoregressive(self) -> bool:
        return "autoregressive" in self.algorithms and not self.seeded_blocks

    @property
    def blocks_include_prompt(self) -> bool:
        """Whether blocks count from the prompt's first token, as SDAR's and LLaDA2's do, and not from the reply's."""
        return self.block_causal and not (self.canvas_length or self.seeded_blocks)

    def whole_blocks(self, context: int, prompt_tokens: int, block_length: int) -> int:
        """Return the room for a block-causal reply, whose last block is whole."""
        room = context - prompt_tokens
        return room - (context if self.blocks_include_prompt else room) % block_length

    def window_slots(self, reply_tokens: int = 0) -> int:
        """Return the slots that a request needs in sliding layers: the window, and two canvases or a whole reply."""
        tokens = self.sliding_window + self.canvas_length + max(self.canvas_length, reply_tokens)
        return (pages_for(tokens) + 1) * PAGE_SIZE if self.sliding_window else 0
