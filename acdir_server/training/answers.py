"""The answer head's examples (finished answers with the scorer's verdicts), loss and calibration."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from acdir_server.networks.critic.inputs import AnswerVerdict, VisibleSet
from acdir_server.training.mistakes import gather_examples
from acdir_server.training.probe import Probe
from acdir_server.training.references import aligned
from acdir_server.training.trajectories import NEVER, Trajectories

_TOKEN_WEIGHT = 4.0  # The weight of an answer's mean token loss, relative to the verdict loss.
_MIN_ACCEPT = 0.9  # The lowest cut-off, unless `_DOUBTED_SHARE` requires less.
_CAUGHT_SHARE = 0.99  # The target fraction of wrong answers to retry.
_DOUBTED_SHARE = 0.25  # The largest fraction of right answers to retry.
_LEAST_SLOPE = 0.01  # Calibration never reverses or erases the order of scores.


class AnswerExamples(NamedTuple):
    seen: VisibleSet
    right: Tensor  # [answers]
    wrong_tokens: Tensor  # [answers, width]
    labelled: Tensor  # [answers]; whether `wrong_tokens` is known


def answer_examples(probe: Probe, answers: Trajectories, by_reference: bool) -> AnswerExamples:
    """Return examples of scored answers, with the inputs that the engine's judging pass would give the head."""
    assert answers.verdict is not None
    ends, right = probe.special.ends, answers.verdict == 1
    shown, visible = answers.in_reply(ends), answers.commit_pass != NEVER
    canvas = answers.tokens.masked_fill(~visible, probe.special.mask)
    opinion = probe(answers.prompt, canvas, shown, answers.tokens, with_hidden=True)
    unused, wrong = torch.zeros_like(answers.probability), answers.differs(ends) & ~right[:, None]
    seen, labels = gather_examples(opinion, shown, answers.tokens, answers.probability, unused, unused, visible, wrong)
    return AnswerExamples(seen, right.float(), labels, right | (aligned(answers, ends) & by_reference))


def answer_loss(verdict: AnswerVerdict, examples: AnswerExamples) -> Tensor:
    """Return the verdict loss summed over answers, plus an auxiliary token loss where token labels are known."""
    present = examples.seen.present
    weights = present * examples.labelled[:, None] * _TOKEN_WEIGHT / present.sum(1, keepdim=True)
    loss = functional.binary_cross_entropy_with_logits
    tokens = loss(verdict.token_scores, examples.wrong_tokens, weights, reduction="sum")
    return loss(verdict.logit, examples.right, reduction="sum") + tokens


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


def choose_accept_score(scores: np.ndarray, right: np.ndarray) -> float:
    """Return a cut-off that retries nearly all wrong answers, lowered if many right answers would be retried too."""
    catching = max(np.quantile(scores[~right], _CAUGHT_SHARE), _MIN_ACCEPT) if not right.all() else _MIN_ACCEPT
    return float(min(catching, np.quantile(scores[right], _DOUBTED_SHARE)) if right.any() else catching)
