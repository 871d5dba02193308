"""Reference labels: a token is a mistake if the reference has a different token at that position.

These labels suit a task with one right text, where the actor does not reject a mistake that later tokens build on,
and an actor too weak at the task to judge tokens. In both cases other texts are nearly always scored wrong.
"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from acdir_server.engine.engine import Engine
from acdir_server.metrics.datafile import Item
from acdir_server.settings import RequestSettings
from acdir_server.training.mistakes import Examples, block_at, gather_examples
from acdir_server.training.probe import Probe
from acdir_server.training.problem_sets import reference_text
from acdir_server.training.trajectories import NEVER, Trajectories, among, padded_canvases, padded_prompts

log = logging.getLogger(__name__)

_NEARLY_ALWAYS = 0.9
_ROLLOUT_SHARE = 0.75  # The largest fraction of a batch from rollouts. Planted guesses supply further mistakes.
_PLANTED_PASSES = 16  # A planted canvas's token ages assume this many passes.


def choose_labels(trajectories: Trajectories, ends: Sequence[int]) -> str:
    """Return `reference` if nearly all answers that differ from the reference are wrong, else `rejection`."""
    answers = trajectories.scored()
    if answers.verdict is None:
        return "rejection"
    verdicts = answers.verdict[(answers.differs(ends) & answers.in_reply(ends)).any(1)]
    wrong = int((verdicts == 0).sum())
    labels = "reference" if wrong >= _NEARLY_ALWAYS * len(verdicts) else "rejection"
    log.info("labels: %s; of %d answers that depart from the reference, %d are wrong", labels, len(verdicts), wrong)
    return labels


def aligned(answers: Trajectories, ends: Sequence[int]) -> Tensor:
    """Return [answers]: whether at least half of a reply matches the reference, so positions can be compared."""
    reply = answers.in_reply(ends)
    return 2 * (answers.differs(ends) & reply).sum(1) <= reply.sum(1)


class ReferenceMistakes:
    """Builds examples from the actor's aligned answers at a random pass, and from references with planted guesses."""

    def __init__(self, probe: Probe, engine: Engine, late_share: float) -> None:
        self.probe, self.planner, self.config, self.late_share = probe, engine.planner, engine.config, late_share
        self.mask, self.ends, self.device = engine.config.special.mask, engine.config.special.ends, engine.models.device
        self.length = engine.planner.defaults.gen_length

    def examples(self, rollouts: Trajectories, items: list[Item], window: int) -> Examples:
        """Return one example per item, with a window of `window` blocks. Uses torch's global generator."""
        answers = rollouts.scored()
        usable = aligned(answers, self.ends).nonzero()[:, 0]
        count = int(len(items) * _ROLLOUT_SHARE * len(usable) / len(answers))
        batch = self._planted(items[count:])
        judged_at = torch.full((len(batch), 1), _PLANTED_PASSES, device=self.device)
        if count:
            sampled = answers[usable[torch.randint(len(usable), (count,), device=self.device)]]
            last = sampled.commit_pass.masked_fill(sampled.commit_pass == NEVER, -1).amax(1, keepdim=True)
            moments = 1 + (torch.rand(count, 1, device=self.device) * (last + 1)).long()
            batch, judged_at = Trajectories.join([sampled, batch], self.device), torch.cat((moments, judged_at))

        visible = batch.commit_pass < judged_at
        blocks = self.probe.blocks(batch.prompt, self.length, self.probe.block_length)
        distance = block_at(judged_at - 1, batch.commit_pass, blocks) - blocks
        shown = visible & (distance >= 0) & (distance < window)
        canvas = batch.tokens.masked_fill(~visible, self.mask)
        opinion = self.probe(batch.prompt, canvas, shown, batch.tokens, with_hidden=True)
        age, wrong = judged_at - batch.commit_pass, batch.differs(self.ends)
        return gather_examples(opinion, shown, batch.tokens, batch.probability, age, distance, visible, wrong)

    def _planted(self, items: list[Item]) -> Trajectories:
        """Return references cut at a random block, with some tokens masked and the actor's surer guesses committed."""
        jobs = self.planner.jobs([item.messages for item in items], RequestSettings(seed=0))
        prompt = padded_prompts([job.prompt.ids for job in jobs]).to(self.device)
        texts = [self.config.tokenizer.encode_plain(reference_text(item)) for item in items]
        reference = padded_canvases(texts, self.length, self.config).to(self.device)
        is_end = among(reference, self.ends).int()
        written = (is_end.cumsum(1) - is_end == 0) & (reference != self.mask)

        place, rate, threshold_draw, spread, late, delay = torch.rand(6, len(items), 1, device=self.device)
        hole_noise, age_noise, doubt = torch.rand(3, *reference.shape, device=self.device)
        anchor = (place * written.sum(1, keepdim=True)).long()
        blocks = self.probe.blocks(prompt, self.length, self.probe.block_length)
        known = written & (blocks <= blocks.gather(1, anchor))
        holes = (known & (blocks == blocks.gather(1, anchor)) & (hole_noise < rate**2)).scatter(1, anchor, True)
        guesses, confidence, *_ = self.probe(prompt, reference.masked_fill(holes | ~known, self.mask), holes, reference)
        guessed = holes & (confidence >= torch.minimum(2 * threshold_draw - 1, confidence.amax(1, keepdim=True)))

        longest = _PLANTED_PASSES - 2
        guess_age = 1 + ((late < self.late_share) * delay**2 * longest).int()
        age = torch.where(guessed, guess_age, 2 + (age_noise * spread * longest).int())
        return Trajectories(
            prompt=prompt,
            tokens=torch.where(guessed, guesses, reference),
            commit_pass=(_PLANTED_PASSES - age).masked_fill(~(guessed | known & ~holes), NEVER),
            probability=torch.where(guessed, confidence, 1 - 0.7 * doubt**8),
            hasty=guessed,
            reference=reference,
        )
