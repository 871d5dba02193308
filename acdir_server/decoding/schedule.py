"""Block and step schedules, which differ between model families."""

import functools
from dataclasses import dataclass

import numpy as np

from acdir_server.networks.card import ActorCard
from acdir_server.settings import CACHED_MODES, DecodingSettings

_DREAM_LAST_TIME = 0.001


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def steps_per_block(steps: int, gen_length: int, block_length: int) -> int:
    """Return the steps per full block, given `steps` for a whole canvas of `gen_length`."""
    if gen_length < block_length:
        # The only block is short and gets a proportional part of the result, so scale up to make that part `steps`.
        return min(steps, gen_length) * block_length // gen_length
    return divide_up(steps, divide_up(gen_length, block_length))


@dataclass(frozen=True)
class Schedule:
    """A canvas cut into blocks, with LLaDA's even split of tokens over steps. Positions are canvas-relative."""

    gen_length: int
    block_length: int
    block_steps: int
    lead: int = 0  # Tokens of the prompt that lie in the first block.

    @property
    def blocks(self) -> int:
        return divide_up(self.lead + self.gen_length, self.block_length)

    @property
    def steps(self) -> int:
        return (self.blocks - 1) * self.block_steps + self.steps_in(self.blocks - 1)

    def start(self, block: int) -> int:
        """Return the block's start. Blocks before the first and after the last are empty."""
        return min(max(block * self.block_length - self.lead, 0), self.gen_length)

    def stop(self, block: int) -> int:
        return self.start(block + 1)

    def block_of(self, positions: np.ndarray) -> np.ndarray:
        return (positions + self.lead) // self.block_length

    def steps_in(self, block: int) -> int:
        """Return the block's number of steps. A short last block gets proportionally fewer, rounded up."""
        return divide_up(self.block_steps * (self.stop(block) - self.start(block)), self.block_length)

    def share(self, block: int, step: int) -> int:
        """Return the number of tokens that a step commits. Earlier steps take the remainder."""
        even, remainder = divmod(self.stop(block) - self.start(block), self.steps_in(block))
        return even + (step < remainder)

    def competing(self, masks: list[int], step: int) -> list[int]:
        """Return the block's masks that this step may commit."""
        return masks


class CausalSchedule(Schedule):
    """SDAR's and LLaDA2's schedule: blocks align to the prompt's start, and the first is scheduled as if full."""

    def steps_in(self, block: int) -> int:
        return self.block_steps

    def share(self, block: int, step: int) -> int:
        even, remainder = divmod(self.block_length, self.block_steps)
        return even + (step < remainder)


class SeededSchedule(CausalSchedule):
    """Nemotron's schedule: a causal pass commits a block's first position alone, before the steps fill the rest."""

    def share(self, block: int, step: int) -> int:
        even, remainder = divmod(self.block_length - 1, self.block_steps)
        return even + (step <= remainder)

    def competing(self, masks: list[int], step: int) -> list[int]:
        return masks[:1] if masks and masks[0] % self.block_length == 0 else masks


class DreamSchedule(Schedule):
    """Dream's schedule: masks shrink in proportion to a time going from 1 to nearly 0. Empty steps are skipped."""

    def share(self, block: int, step: int) -> int:
        shares = self._shares(self.stop(block) - self.start(block), self.steps_in(block))
        return shares[min(step, len(shares) - 1)]

    def _shares(self, masks: int, steps: int) -> tuple[int, ...]:
        return dream_shares(masks, steps)


class CachedDreamSchedule(DreamSchedule):
    """Fast-dLLM's schedule: a block's first step commits only its first position, whose logits precede the block."""

    def competing(self, masks: list[int], step: int) -> list[int]:
        return masks if step else masks[:1]

    def _shares(self, masks: int, steps: int) -> tuple[int, ...]:
        return 1, *dream_shares(masks - 1, steps, first_step=1)


@functools.lru_cache(maxsize=256)
def dream_shares(masks: int, steps: int, first_step: int = 0) -> tuple[int, ...]:
    """Return the nonzero commit counts per step, reproducing the float32 rounding of `torch.linspace`."""
    first, last = np.float32(1), np.float32(_DREAM_LAST_TIME)
    stride, index = np.float64((last - first) / np.float32(steps)), np.arange(steps + 1)
    times = np.where(index < (steps + 1) // 2, first + stride * index, last - stride * (steps - index))
    times = times.astype(np.float32)
    shares = []
    for fraction in (1 - times[1:] / times[:-1])[first_step:-1]:
        shares.append(int(np.float32(masks) * fraction))
        masks -= shares[-1]
    return tuple(share for share in (*shares, masks) if share)


def schedule_of(settings: DecodingSettings, card: ActorCard, prompt_length: int) -> Schedule:
    """Return a request's schedule. A block-causal canvas is padded beyond `gen_length` to the end of a block."""
    length, block_length, block_steps = settings.gen_length, settings.block_length, settings.block_steps
    if card.seeded_blocks:
        seeded = SeededSchedule if getattr(settings, "causal_context", True) else CausalSchedule
        return seeded(length + -length % block_length, block_length, block_steps)
    if card.block_causal:
        lead = prompt_length % block_length
        return CausalSchedule(length + -(lead + length) % block_length, block_length, block_steps, lead)
    if card.schedule == "dream":
        kind = CachedDreamSchedule if settings.llada_fast_mode in CACHED_MODES else DreamSchedule
        return kind(length, block_length, block_steps)
    return Schedule(length, block_length, block_steps)
