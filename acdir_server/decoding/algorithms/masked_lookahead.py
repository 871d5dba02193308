"""The segment that follows a pending pass of `MaskedDiffusion`, so that the engine can start the next pass early.

These functions mirror `MaskedDiffusion.plan`. A subclass that plans other segments must override `guess_next_segment`,
and under a block-causal model also `predict_next_segment`.
"""

from copy import copy
from typing import TYPE_CHECKING

from acdir_server.decoding.cache import Focus, Segment

if TYPE_CHECKING:
    from acdir_server.decoding.algorithms.masked_diffusion import MaskedDiffusion

_FIXED_SHARE_POLICIES = ("confidence", "entropy", "margin", "random", "sequential")
_SHORT_BLOCK = 8  # Computing such a block in vain costs almost nothing.


def changes_only_ids(algorithm: "MaskedDiffusion") -> bool:
    """Return whether a pass can change nothing but token ids, once no check is left."""
    job, settings = algorithm.job, algorithm.job.settings
    return (
        algorithm.cache.keeps_cache  # Without a cache, a pass after the reply's end would waste too much.
        and settings.unmask_policy in _FIXED_SHARE_POLICIES
        and settings.edit_threshold is None
        and not (settings.bad_words or settings.cfg_scale or settings.min_tokens)
        and not (algorithm.context.judge or algorithm.speculates or job.grammar)
    )


def predict_segment(algorithm: "MaskedDiffusion", share: int) -> Segment | None:
    """Return the next segment of an algorithm that `changes_only_ids`, or None if the pending pass decides."""
    segment, block, card = algorithm.segments[0], algorithm.block, algorithm.context.card
    if algorithm.checks.active or algorithm.canvas.remasked or segment.is_prefill:
        return None
    if not card.block_causal:  # With shifted logits, the first position's commit changes the segment.
        is_unsure = card.logit_shift and block.masks[:1] == [block.start]
        return None if is_unsure else algorithm.guess_next_segment(share)
    start, stop = segment.stop - segment.block_length, segment.stop
    if share >= len(block.masks):  # The next block's first pass stores this block's final tokens.
        if block.index + 1 == algorithm.schedule.blocks:
            return None
        stop += segment.block_length
    return Segment(start, stop, stop, algorithm.canvas.sequence, 0, segment.block_length)


def guess_segment(algorithm: "MaskedDiffusion", share: int) -> Segment | None:
    """Guess that the block stays open. A short block-causal segment also has the next block, in case that opens."""
    if not (_is_plain_step(algorithm) and _keeps_its_window(algorithm)):
        return None
    block, offset, last, context = algorithm.block, algorithm.offset, algorithm.segments[0], algorithm.context
    has_next = context.card.block_causal and last.block_length <= _SHORT_BLOCK and block.stop < len(algorithm.canvas)
    if share >= len(block.masks) and not has_next:
        return None
    start = first_read = algorithm.start_of_window(block.index) if algorithm.checks.active else block.start
    if not (algorithm.checks.active or algorithm.editing or context.gate):
        first_read = block.masks[0]
    stop = algorithm.schedule.stop(block.index + 1) if has_next and not algorithm.speculates else block.stop
    cache = copy(algorithm.cache)
    cache.store(last)
    return cache.segment(algorithm.canvas.sequence, Focus(offset + start, offset + stop, offset + first_read))


def _is_plain_step(algorithm: "MaskedDiffusion") -> bool:
    """Return whether the pending pass is one segment that fills masks freely, in a reply that has not ended."""
    return not (
        algorithm.job.grammar
        or algorithm.job.answer is not None
        or algorithm.copies > 1
        or algorithm.judging
        or algorithm.segments[0].is_prefill
        or algorithm.detokenizer.end
        or not algorithm.block.masks
    )


def _keeps_its_window(algorithm: "MaskedDiffusion") -> bool:
    """Return whether the next pass is sure to compute the open block and its window."""
    settings, canvas, checks, block = algorithm.settings, algorithm.canvas, algorithm.checks, algorithm.block
    budget = settings.max_total_remask_per_sample
    may_end_checks = budget and budget - checks.counters.remasks <= settings.max_remasks_per_step
    return not (
        (may_end_checks if checks.active else canvas.remasked)
        or (canvas.remasked and min(canvas.remasked) < algorithm.start_of_window(block.index))
        # A draft that ends the block keeps keys that a guess overwrites.
        or (algorithm.speculates and algorithm.editing)
        or canvas.decided[block.stop :].any()  # A partial refresh could skip to a later block.
    )
