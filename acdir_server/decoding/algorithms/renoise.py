"""`algorithm: renoise`, DiffusionGemma's sampler. It writes a reply in canvases, and has no mask.

A canvas starts as random tokens. Each step predicts all of it, keeps a sample where the entropy is lowest, and puts
new random tokens elsewhere. The likeliest tokens of the last step are the result, which the next canvas's first pass
encodes. In `Canvas` and in the trace, a kept token is a commit, and one that is noised again is a remask.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from acdir_server.decoding.algorithms.base import (
    Change,
    Commit,
    DecodingAlgorithm,
    DecodingContext,
    Judgement,
    LogitsRequest,
    Remask,
    StepOutput,
    Tempering,
)
from acdir_server.decoding.algorithms.generation import GenerationAlgorithm
from acdir_server.decoding.algorithms.masked_diffusion import Checks, MaskedDiffusion
from acdir_server.decoding.cache import CanvasCache, Segment
from acdir_server.decoding.noise import Use, noise_bits, step_keys
from acdir_server.decoding.schedule import Schedule, divide_up
from acdir_server.decoding.tries import Tries
from acdir_server.errors import RequestError
from acdir_server.jobs import Job
from acdir_server.networks.card import PAGE_SIZE


def build(job: Job, context: DecodingContext) -> DecodingAlgorithm:
    # These subclasses import this module.
    from acdir_server.decoding.algorithms.renoise_constrained import ConstrainedRenoise
    from acdir_server.decoding.algorithms.renoise_replay import RenoiseReplay

    if context.rule.name != "actor_only" and context.rule != context.judge:
        raise RequestError(f"This model has no masks, and {context.rule.name} judges no answers. Use actor_only.")
    if job.answer is not None:
        return RenoiseReplay(job, job.answer, context)
    return ConstrainedRenoise(job, job.grammar, context) if job.grammar else Renoise(job, context)


def within_entropy_bound(entropy: np.ndarray, bound: float) -> np.ndarray:
    """Return the indices, by rising entropy, for which the entropies before their own add up to at most `bound`."""
    order = np.argsort(entropy, kind="stable")
    return order[np.cumsum(entropy[order]) - entropy[order] <= bound]


@dataclass
class OpenCanvas:
    index: int
    start: int
    stop: int
    step: int = 0
    counted_from: int = 0  # The step from which `max_denoising_steps` counts.
    conditioning: Any = None  # From the last step, on the device.
    best: list[int] = field(default_factory=list)  # The last step's likeliest tokens.
    agreeing_steps: int = 0  # How many steps before the last had the same `best`.
    pinned: dict[int, Commit] = field(default_factory=dict)  # Tokens that a grammar or a given answer has fixed.


class Proposal(NamedTuple):
    """What the sampler makes of one step. The dictionaries are by position, and leave pinned positions out."""

    best: dict[int, Commit]
    accepted: dict[int, Commit]  # The sampled tokens that stay for the next step.
    is_settled: bool  # Whether the canvas has converged, or has had all its steps.


class Renoise(GenerationAlgorithm):
    """With a judge in the context, a finished reply is scored, and a doubted one is decoded anew with other noise."""

    cache: CanvasCache
    open: OpenCanvas
    remask_room = 0

    def __init__(self, job: Job, context: DecodingContext) -> None:
        size = context.card.canvas_length
        super().__init__(job, context, _reply_length(job, context), filler=0)
        self.tries = Tries(job.settings.max_tries, context.accept_score)
        # A judge's window reads these attributes of `MaskedDiffusion`.
        self.schedule, self.checks = Schedule(len(self.canvas), size, 1), Checks(active=False)
        self.drafted: dict[int, MaskedDiffusion] = {}
        self._open_canvas(0)
        self.plan()

    @property
    def finished(self) -> bool:
        return self.tries.kept is not None if self.context.judge else self.detokenizer.end is not None

    @property
    def final_tokens(self) -> int:
        if self.settings.max_tries > 1:
            return 0
        return self.open.stop if self.detokenizer.end else self.open.start

    @property
    def canvas_ids(self) -> list[int]:
        """The finished canvases, whole."""
        end = self.detokenizer.end
        return self.canvas.tokens[: self._whole_canvases(end.reach) if end else self.open.start].tolist()

    @property
    def cache_tokens(self) -> int:
        return self.offset + self.open.stop

    @property
    def window_tokens(self) -> int:
        return self.context.card.window_slots(_reply_length(self.job, self.context) if self.context.judge else 0)

    @property
    def earliest_start(self) -> int:
        """A judge's pass and a further try go back to the end of the prompt."""
        return min(self.cache.valid, self.offset) if self.context.judge else self.cache.valid

    @property
    def has_given_text(self) -> bool:
        return self.job.prompt.is_prefilled or self.job.grammar is not None

    @property
    def masked_share(self) -> float:
        return 0.0

    @property
    def rank_score(self) -> float:
        return self.tries.kept_score

    def unforced_probability(self) -> np.ndarray:
        """Return the actor's probability of each commit, or NaN where a grammar had a say."""
        probability = self.canvas.commit_probability.copy()
        probability[[at for at, commit in self.canvas.commits.items() if commit.is_forced]] = np.nan
        return probability

    def stats(self) -> dict[str, Any]:
        return super().stats() | self.tries.stats(self.passes > 0, self.has_given_text)

    def trace_layout(self) -> dict[str, int]:
        return {"length": len(self.canvas), "block_length": self.schedule.block_length}

    def plan(self) -> None:
        tokens, own, offset = self.canvas.sequence, self.open, self.offset
        if not (end := self.detokenizer.end):
            self.segments = self.cache.segments(tokens, offset + own.start, offset + own.stop, own.conditioning)
            return
        tokens = tokens[: offset + self._whole_canvases(end.reach)].copy()
        tokens[offset + end.reach :] = judged_filler(self.context.special.ends)
        self.segments = self.cache.segments(tokens, offset, len(tokens))

    def guess_next_segment(self, share: int) -> Segment | None:
        """Guess that the canvas gets another step. Its tokens are that step's noise, which accepted samples replace."""
        own, segment = self.open, self.segments[0]
        is_plain = not self.job.grammar and self.job.answer is None
        if self._is_last_step or segment.is_prefill or self.detokenizer.end or not is_plain:
            return None
        tokens = segment.tokens.copy()
        tokens[segment.start : segment.stop] = self._random_tokens(own.step + 1)
        return segment._replace(tokens=tokens)

    @property
    def _is_last_step(self) -> bool:
        return self.open.step + 1 - self.open.counted_from >= self.settings.max_denoising_steps

    def _empty_cache(self) -> CanvasCache:
        context, card = self.context, self.context.card
        spare = context.window_tokens - self.window_tokens
        return CanvasCache(self.offset, card.canvas_length, min(context.chunk_tokens, card.canvas_length + spare))

    def _logits_request(self) -> LogitsRequest:
        if end := self.detokenizer.end:
            return LogitsRequest([], [], [], 0, judged=range(end.reach))
        own, settings = self.open, self.settings
        positions, steps = np.arange(own.start, own.stop), settings.max_denoising_steps
        temperature = settings.t_min + (settings.t_max - settings.t_min) * max(steps - own.step, 1) / steps
        tempering = Tempering(temperature, self._noise(Use.TOKEN, own.step), np.isin(positions, list(own.pinned)))
        asked = np.stack((np.zeros_like(positions), positions, self.canvas.tokens[positions]), axis=1)
        return self._with_min_tokens(LogitsRequest([], [], [], 0, asked=asked, tempering=tempering))

    def _update(self, output: StepOutput) -> Change:
        if output.judgement:
            return self._end_try(output.judgement)
        assert output.draws
        own, draws = self.open, output.draws
        own.conditioning = draws.conditioning
        entropy = draws.entropy.astype(np.float64)
        entropy[[position - own.start for position in own.pinned]] = 0
        proposal = self._propose(output, entropy)
        accepted = len(proposal.accepted) + len(own.pinned)
        standing, is_finished = self._decide(proposal, output)
        change = self._write(standing | own.pinned, entropy)
        if is_finished:
            self._finish_canvas()
        else:
            own.step += 1
            self._add_noise()
        return change._replace(figures={"accepted": accepted, "mean_entropy": entropy.mean().item()})

    def _propose(self, output: StepOutput, entropy: np.ndarray) -> Proposal:
        assert output.draws
        own, settings, draws = self.open, self.settings, output.draws
        tokens = [own.pinned.get(each.position, each).token for each in output.candidates]
        own.agreeing_steps, own.best = own.agreeing_steps + 1 if tokens == own.best else 0, tokens
        converged = (
            own.agreeing_steps >= settings.stability_threshold and entropy.mean() < settings.confidence_threshold
        )
        best, accepted = {each.position: each for each in output.candidates if each.position not in own.pinned}, {}
        for column in np.sort(within_entropy_bound(entropy, settings.entropy_bound)).tolist():
            if likeliest := best.get(own.start + column):
                token, logprob = draws.tokens.item(column), draws.logprobs.item(column)
                accepted[likeliest.position] = likeliest._replace(
                    token=token, confidence=math.exp(logprob), logprob=logprob
                )
        return Proposal(best, accepted, converged or self._is_last_step)

    def _decide(self, proposal: Proposal, output: StepOutput) -> tuple[dict[int, Commit], bool]:
        """Return the tokens that stand after the step, besides any pinned ones, and whether the canvas is finished."""
        return proposal.best if proposal.is_settled else proposal.accepted, proposal.is_settled

    def _write(self, standing: dict[int, Commit], entropy: np.ndarray) -> Change:
        """Make these the open canvas's commits. A token that stays keeps its earlier commit."""
        own, canvas = self.open, self.canvas
        before = {at: canvas.commits[at] for at in canvas.decided_between(own.start, own.stop).tolist()}
        remasks = [
            Remask(at, commit.token, commit.confidence, entropy.item(at - own.start))
            for at, commit in before.items()
            if at not in standing
        ]
        canvas.erase([remask.position for remask in remasks])
        commits = [each for at, each in sorted(standing.items()) if at not in before or before[at].token != each.token]
        for commit in commits:
            canvas.write(commit, self.passes)
        replaced = {each.position: before[each.position].token for each in commits if each.position in before}
        return Change(own.index, commits, replaced, remasks, try_index=len(self.tries.scores))

    def _finish_canvas(self) -> None:
        own = self.open
        own.conditioning = None
        self.detokenizer.extend(self.canvas.tokens[own.start : own.stop].tolist())
        if not self.detokenizer.end:
            self._open_canvas(own.index + 1)

    def _open_canvas(self, index: int) -> None:
        self.open = OpenCanvas(index, self.schedule.start(index), self.schedule.stop(index))
        self._add_noise()

    def _add_noise(self) -> None:
        """Put the open step's random tokens wherever the canvas has no commit."""
        own, tokens = self.open, self.canvas.tokens
        undecided = ~self.canvas.decided[own.start : own.stop]
        np.copyto(tokens[own.start : own.stop], self._random_tokens(own.step), where=undecided)
        tokens[list(own.pinned)] = [commit.token for commit in own.pinned.values()]

    def _random_tokens(self, step: int) -> np.ndarray:
        return (self._noise(Use.RENOISE, step).view(np.uint32) % self.context.card.vocab_size).astype(np.int32)

    def _noise(self, use: Use, step: int) -> np.ndarray:
        """Return bits for each position. They depend only on the seed, the try, the canvas and the step."""
        own = self.open
        counter = len(self.tries.scores) << 56 | own.index << 32 | step
        return noise_bits(step_keys([(self.settings.seed, counter)]), np.arange(own.stop - own.start), use)

    def _end_try(self, judgement: Judgement) -> Change:
        """Begin another try, or keep the best one if this is the last."""
        tries, canvas = self.tries, self.canvas
        change = Change(self.open.index, [], {}, [], try_index=len(tries.scores), judgement=judgement)
        change = change._replace(has_given_text=self.has_given_text)
        tries.add(judgement.score, canvas.snapshot(), self.detokenizer)
        if not tries.wants_another:
            self.detokenizer = tries.keep_best(canvas)
            return change
        canvas.erase(reopened := sorted(canvas.commits))
        self.detokenizer = self._new_detokenizer()
        self._open_canvas(0)
        return change._replace(reopened=reopened)

    def _whole_canvases(self, tokens: int) -> int:
        return tokens + -tokens % self.schedule.block_length


def judged_filler(ends: tuple[int, ...]) -> int:
    """Return the token that fills a judged reply's last canvas, so that nothing after the end changes its score."""
    return ends[0] if ends else 0


def _reply_length(job: Job, context: DecodingContext) -> int:
    """Return the length of all canvases. An open-ended reply ends where the cache does, if before the context."""
    size = context.card.canvas_length
    canvases = divide_up(job.settings.gen_length, size)
    if job.open_ended and job.answer is None:
        room = context.cache_tokens - len(job.prompt.ids)
        if context.judge:
            room = min(room, context.window_tokens - context.card.window_slots() + size - PAGE_SIZE)
        canvases = min(canvases, max(room // size, 1))
    return canvases * size
