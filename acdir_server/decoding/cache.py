"""Cache policies: which tokens a pass computes and attends to, and which KV entries are kept or invalidated.

Positions here count from the first token of the prompt.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from acdir_server.jobs import Job
from acdir_server.networks.card import ActorCard

_NO_TOKENS = np.empty(0, np.int32)
_NOWHERE = 2**62


class Segment(NamedTuple):
    """A pass computes `tokens[start:stop]`, and they attend to the first `seen` positions."""

    start: int
    stop: int
    seen: int
    tokens: np.ndarray = _NO_TOKENS
    page_table: int | None = None  # The index of the request's page table, or None for no KV cache.
    block_length: int = 0  # The attention kind: 0 is bidirectional, 1 is causal, and more is block-causal.
    unstored: int = 0  # Leading tokens that are computed only for their logits, and not written to the cache.
    twin_of: int | None = None  # Under guidance: the segment that this one repeats with its prompt masked.
    is_prefill: bool = False  # Whether the pass only fills the cache, and decides nothing.
    denoising: bool = False  # Whether the tokens are whole canvases. Their blocks count from `start`.
    conditioning: Any = None  # A canvas's `Draws.conditioning` from its last step.
    mode: int = 0  # `DRAFTING` in a draft. The request's adapter slot joins it in `ForwardBatch.modes`.
    unshifted: bool = False  # Whether row p predicts position p, whatever the card's `logit_shift`.
    key_shift: int = 0  # Without a cache: moves the rows that hold the keys. All tokens must then be `unstored`.


class Focus(NamedTuple):
    """The part of the sequence that a step works on."""

    start: int  # The block's start, or the start of the check's window if that is earlier.
    stop: int  # The block's end, which also identifies the block.
    first_read: int  # No position before this gets logits.


class CachePolicy(ABC):
    """One request's use of the KV cache."""

    keeps_cache: ClassVar[bool] = False
    prompt_blocks_stop = 0  # The length of the prompt prefix that other requests can share through the prefix tree.
    exact: ClassVar[bool] = False  # Whether the logits always equal those of an uncached pass over the full context.

    @abstractmethod
    def segment(self, tokens: np.ndarray, focus: Focus) -> Segment: ...

    def exact_segment(self, tokens: np.ndarray, focus: Focus) -> Segment:
        """Return a segment without approximation, for judging the whole answer."""
        return Segment(0, len(tokens), len(tokens), tokens, 0 if self.keeps_cache else None)

    def store(self, segment: Segment) -> None:  # noqa: B027
        """Note that a pass has computed the segment."""

    def invalidate(self, position: int) -> None:  # noqa: B027
        """Note that the token at `position` has changed since it was computed."""

    def force_refresh(self) -> None:  # noqa: B027
        """Recompute the whole approximate cache on the next pass, as a retry requires."""


class FullWindow(CachePolicy):
    exact = True

    def segment(self, tokens: np.ndarray, focus: Focus) -> Segment:
        return self.exact_segment(tokens, focus)


class TruncateFuture(CachePolicy):
    """Hides later blocks. A tokenizer's closing tokens, such as BERT's [SEP], follow the current block."""

    def __init__(self, closing_tokens: int) -> None:
        self._closing_tokens = closing_tokens

    def segment(self, tokens: np.ndarray, focus: Focus) -> Segment:
        shown = np.concatenate((tokens[: focus.stop], tokens[len(tokens) - self._closing_tokens :]))
        return Segment(0, len(shown), len(shown), shown)


class BlockCache(CachePolicy):
    """Fast-dLLM's prefix cache. A block's first pass refreshes the cache; later passes compute from the block onward.

    A full refresh computes every token. A partial refresh computes only the block and its two neighbours.
    """

    keeps_cache = True

    def __init__(self, job: Job, logit_shift: int) -> None:
        self._offset, self._block_length = len(job.prompt.ids), job.settings.block_length
        self._whole_every = job.settings.cache_refresh_blocks
        self._logit_shift = logit_shift
        self._planned_for = self._refreshed_for = 0  # Blocks, by their stop.
        self._first_changed = _NOWHERE

    def segment(self, tokens: np.ndarray, focus: Focus) -> Segment:
        self._planned_for = focus.stop
        start, stop = min(focus.start, self._first_changed), focus.stop
        if self._refreshed_for != focus.stop:
            block = (focus.stop - 1 - self._offset) // self._block_length
            if not self._refreshed_for or (self._whole_every and block % self._whole_every == 0):
                return self.exact_segment(tokens, focus)
            start = min(start, self._offset + (block - 1) * self._block_length)
            stop = min(stop + self._block_length, len(tokens))
        unstored = max(start - max(focus.first_read - self._logit_shift, 0), 0)
        return Segment(start - unstored, self._stop(tokens, stop), len(tokens), tokens, 0, 0, unstored)

    def store(self, segment: Segment) -> None:
        self._refreshed_for, self._first_changed = self._planned_for, _NOWHERE

    def invalidate(self, position: int) -> None:
        self._first_changed = min(self._first_changed, position)

    def force_refresh(self) -> None:
        self._refreshed_for = 0

    def _stop(self, tokens: np.ndarray, block_stop: int) -> int:
        return len(tokens)


class DualCache(BlockCache):
    """Fast-dLLM's dual cache: the tokens after the block are cached too."""

    def _stop(self, tokens: np.ndarray, block_stop: int) -> int:
        return block_stop


class CausalCache(CachePolicy):
    """For block-causal attention. A block's keys are final once a pass has seen its final tokens.

    So the pass that stores a finished block is the next block's first, and a remask recomputes from its block on.
    """

    keeps_cache = exact = True

    def __init__(self, block_length: int, prompt_length: int, chunk_tokens: int) -> None:
        """`prompt_length` leaves out any last tokens of the prompt whose logits are read."""
        self.block_length = block_length
        self.prompt_blocks_stop = self._round_down(prompt_length)
        self.valid = 0  # The number of leading tokens whose cached keys are up to date.
        self._chunk = max(self._round_down(chunk_tokens), block_length)

    def segment(self, tokens: np.ndarray, focus: Focus) -> Segment:
        start, stop = min(self.valid, focus.start), focus.stop
        start -= start % self.block_length
        # The step's pass also stores the previous block. Earlier blocks can be prefilled in chunks.
        earlier = max(self.prompt_blocks_stop, self._round_down(min(focus.start, focus.first_read)) - self.block_length)
        if stop - start > self._chunk and start < earlier:
            stop = min(start + self._chunk, earlier)
            return Segment(start, stop, stop, tokens, 0, self.block_length, is_prefill=True)
        return Segment(start, stop, stop, tokens, 0, self.block_length)

    def exact_segment(self, tokens: np.ndarray, focus: Focus) -> Segment:
        return self.segment(tokens, focus)

    def store(self, segment: Segment) -> None:
        self.valid = segment.stop

    def invalidate(self, position: int) -> None:
        if position < self.valid:
            self.valid = position

    def _round_down(self, position: int) -> int:
        return position - position % self.block_length


class CanvasCache(CausalCache):
    """For a model that encodes causally and denoises canvases. Only the keys from encoding count as stored."""

    def __init__(self, prompt_length: int, canvas_length: int, chunk_tokens: int) -> None:
        super().__init__(1, prompt_length, max(chunk_tokens, canvas_length))
        self._canvas_length = canvas_length

    def segments(self, tokens: np.ndarray, start: int, stop: int, conditioning: Any = None) -> list[Segment]:
        """Return the next pass towards denoising these tokens. The last chunk of encoding shares the step's pass."""
        encoded = min(self.valid + self._chunk, start)
        encoding = Segment(self.valid, encoded, encoded, tokens, 0, 1)
        if encoded < start:
            return [encoding._replace(is_prefill=True)]
        step = Segment(start, stop, stop, tokens, 0, self._canvas_length, denoising=True, conditioning=conditioning)
        return [step, encoding] if self.valid < start else [step]

    def store(self, segment: Segment) -> None:
        self.valid = segment.start if segment.denoising else segment.stop


class BidirectionalContext(CanvasCache):
    """The prompt is one block, and each finished block is stored as it is denoised. No other request can share them."""

    def __init__(self, prompt_length: int, canvas_length: int, chunk_tokens: int) -> None:
        super().__init__(0, canvas_length, chunk_tokens)
        self._offset = prompt_length

    def segments(self, tokens: np.ndarray, start: int, stop: int, conditioning: Any = None) -> list[Segment]:
        if self.valid < self._offset:
            return [Segment(0, self._offset, self._offset, tokens, 0, self._offset, is_prefill=True)]
        start = min(start, self.valid - (self.valid - self._offset) % self._canvas_length)
        return [Segment(start, stop, stop, tokens, 0, self._canvas_length, denoising=True)]

    def store(self, segment: Segment) -> None:
        self.valid = segment.stop


def cache_policy(job: Job, card: ActorCard, chunk_tokens: int) -> CachePolicy:
    if card.block_causal:
        block_length = 1 if job.settings.in_order else job.settings.block_length
        return CausalCache(block_length, len(job.prompt.ids) - card.logit_shift, chunk_tokens)
    match job.settings.llada_fast_mode:
        case "full_window":
            return FullWindow()
        case "truncate_future":
            return TruncateFuture(len(job.prompt.suffix_ids))
        case "block_cache":
            return BlockCache(job, card.logit_shift)
        case "dual_cache":
            return DualCache(job, card.logit_shift)
