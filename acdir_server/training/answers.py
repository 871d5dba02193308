"""The judge's examples (finished answers with the scorer's verdicts), loss and calibration."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from acdir_server.networks.critic.inputs import AnswerVerdict, VisibleSet
from acdir_server.networks.critic.layers import IMPOSSIBLE
from acdir_server.training.mistakes import gather_examples, shown_first
from acdir_server.training.probe import Probe
from acdir_server.training.references import aligned
from acdir_server.training.trajectories import NEVER, Trajectories

_TOKEN_WEIGHT = 2.0  # The weight of an answer's mean token loss, relative to the verdict loss.
_LEAST_SLOPE = 0.01  # Calibration never reverses or erases the order of scores.


class AnswerExamples(NamedTuple):
    seen: VisibleSet
    right: Tensor  # [answers]
    wrong_tokens: Tensor  # [answers, width]
    knows_tokens: Tensor  # [answers]; whether `wrong_tokens` is known
    blame: Tensor  # [answers, width]
    knows_blame: Tensor  # [answers]


def answer_examples(probe: Probe, answers: Trajectories) -> AnswerExamples:
    """Return examples of labelled tries, with the inputs that the engine's judging pass would give the judge."""
    assert answers.verdict is not None
    assert answers.gate_score is not None
    assert answers.blame is not None
    assert answers.has_target is not None
    ends, right = probe.special.ends, answers.verdict == 1
    shown, visible = answers.in_reply(ends), answers.commit_pass != NEVER
    canvas = answers.tokens.masked_fill(~visible, probe.special.mask)
    opinion = probe(answers.prompt, canvas, shown, answers.tokens, with_hidden=True)
    age = 1 + (answers.commit_pass * visible).amax(1, keepdim=True) - answers.commit_pass
    distance, wrong = torch.zeros_like(age), answers.differs(ends) & ~right[:, None]
    seen, labels = gather_examples(opinion, shown, answers.tokens, answers.probability, age, distance, visible, wrong)
    order = shown_first(shown)
    tokens, gate_score, blame = (each.gather(1, order) for each in (answers.tokens, answers.gate_score, answers.blame))
    seen = replace(seen, embedding=probe.embed(tokens), gate_score=gate_score)
    knows_tokens = answers.has_target & aligned(answers, ends)
    return AnswerExamples(seen, right.float(), labels, knows_tokens, blame, answers.has_target & ~right)


def answer_loss(verdict: AnswerVerdict, examples: AnswerExamples) -> Tensor:
    """Return the loss summed over answers: of the verdict, and where they are known, of the tokens and the blame."""
    assert verdict.blame is not None
    present, loss = examples.seen.present, functional.binary_cross_entropy_with_logits
    weights = present * examples.knows_tokens[:, None] * _TOKEN_WEIGHT / present.sum(1, keepdim=True)
    tokens = loss(verdict.token_scores, examples.wrong_tokens, weights, reduction="sum")
    on_blamed = verdict.blame.masked_fill(~examples.blame, IMPOSSIBLE).logsumexp(-1)
    on_none = (1 - verdict.blame.exp().sum(-1)).clamp(min=1e-6).log()
    blame = -(torch.where(examples.blame.any(-1), on_blamed, on_none) * examples.knows_blame).sum()
    return loss(verdict.logit, examples.right, reduction="sum") + tokens + blame


def fit_calibration(logits: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    """Return Platt scaling's maximum-likelihood slope and offset. Soft targets handle few or one-sided verdicts."""
    from scipy.optimize import minimize

    rights, wrongs = right.sum(), (~right).sum()
    targets = np.where(right, (rights + 1) / (rights + 2), 1 / (wrongs + 2))

    def loss(line: np.ndarray) -> float:
        odds = line[0] * logits.astype(np.float64) + line[1]
        return float((np.logaddexp(0, odds) - targets * odds).sum())

    slope, offset = minimize(loss, [1.0, 0.0], bounds=[(_LEAST_SLOPE, None), (None, None)]).x
    return float(slope), float(offset)
