"""`algorithm: diffusion` for Nemotron, whose blocks attend to a causal context.

A causal pass stores the finished block, and predicts the next block's first token: the seed. So a finished block has no
logits in later passes. It gets its closing check before the next block opens, and a check covers the open block only.
"""

from collections.abc import Collection
from dataclasses import replace

from acdir_server.decoding.algorithms.base import Change, DecodingAlgorithm, DecodingContext, LogitsRequest, StepOutput
from acdir_server.decoding.algorithms.constrained import ConstrainedDiffusion
from acdir_server.decoding.algorithms.replay import Replay
from acdir_server.decoding.algorithms.retrying import RetryingDiffusion
from acdir_server.decoding.cache import BidirectionalContext, CanvasCache, Focus
from acdir_server.decoding.thinking import closing_commit
from acdir_server.jobs import Job


def build(job: Job, context: DecodingContext) -> DecodingAlgorithm:
    if job.answer is not None:
        return SeededReplay(job, job.answer, context)
    return ConstrainedSeededBlocks(job, job.grammar, context) if job.grammar else SeededBlocks(job, context)


class SeededBlocks(RetryingDiffusion):
    cache: CanvasCache

    def plan(self) -> None:
        tokens, start, stop = self.canvas.sequence, self.offset + self.block.start, self.offset + self.block.stop
        self.judging = bool(self.context.judge) and self._try_finished
        if self._needs_seed and not self.judging:
            self.segments = [self.cache.segment(tokens, Focus(start - 1, start, start - 1))]
            return
        if self.settings.causal_context:  # A block pass was never trained to fill its first position.
            self.canvas.times_remasked[self.block.start] = self.settings.max_remasks_per_position
        segments = self.cache.segments(tokens, self.offset if self.judging else start, stop)
        self.segments = [each._replace(unshifted=each.denoising) for each in segments]

    def predict_next_segment(self, share: int) -> None:
        return None

    def guess_next_segment(self, share: int) -> None:
        return None

    def trace_layout(self) -> dict[str, int]:
        return {"length": len(self.canvas), "block_length": self.schedule.block_length}

    @property
    def _needs_seed(self) -> bool:
        return self.settings.causal_context and self.block.masks[:1] == [self.block.start]

    @property
    def _reply_written(self) -> bool:
        return self.detokenizer.end is not None and not self.canvas.remasked

    def _empty_cache(self) -> CanvasCache:
        kind = CanvasCache if self.settings.causal_context else BidirectionalContext
        prompt_length = self.offset - self.settings.causal_context  # The prompt's last logits give the first seed.
        return kind(prompt_length, self.settings.block_length, self.context.chunk_tokens)

    def _window_start(self) -> int:
        return self.block.start

    def _fixed_positions(self) -> Collection[int]:
        return [position for position, commit in self.canvas.commits.items() if commit.is_forced]

    def _position_to_replace(self) -> int | None:
        if self._needs_seed:
            return self.block.start if self.block.start in self.backtracking.bans else None
        return super()._position_to_replace()

    def _logits_request(self) -> LogitsRequest:
        request = super()._logits_request()
        return request._replace(visible=[], context=()) if self._needs_seed else request

    def _take_step(self, output: StepOutput) -> Change:
        block = self.block
        # As in the official sampler, the marker is written before the block's first step, even over the seed.
        closing = closing_commit(self, range(block.start, block.stop))
        if closing and closing.position in block.masks:
            kept = [commit for commit in output.commits if commit.position != closing.position]
            self.canvas.times_remasked[closing.position] = self.settings.max_remasks_per_position
            output = replace(output, commits=[*kept, closing])
        return super()._take_step(output)

    def _advance_block(self) -> None:
        if not (self.checks.active and self.checks.pending):
            super()._advance_block()
        self.checks.block = self.block.index


class ConstrainedSeededBlocks(ConstrainedDiffusion, SeededBlocks):
    """`SeededBlocks` under a grammar."""


class SeededReplay(Replay, SeededBlocks):
    def _logits_request(self) -> LogitsRequest:
        request = super()._logits_request()
        return request._replace(asked=request.asked[:1]) if self._needs_seed else request
