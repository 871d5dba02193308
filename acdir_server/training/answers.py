"""What the answer head learns from: finished answers with the scorer's verdicts, and how its score is calibrated."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from acdir_server.networks.critic.network import AnswerVerdict, VisibleSet
from acdir_server.training.mistakes import gather_examples
from acdir_server.training.probe import Probe
from acdir_server.training.references import aligned
from acdir_server.training.trajectories import NEVER, Trajectories

_TOKEN_WEIGHT = 4.0  # Of the mean loss of an answer's tokens, beside the loss of its verdict.
_SURE_ENOUGH = 0.9
_CAUGHT_SHARE = 0.99  # Of wrong answers.
_DOUBTED_SHARE = 0.25  # Of right answers, at most.
_LEAST_SLOPE = 0.01  # Calibration never reverses or erases the order of scores.


class AnswerExamples(NamedTuple):
    seen: VisibleSet
    right: Tensor  # [answers]
    wrong_tokens: Tensor  # [answers, width]
    labelled: Tensor  # [answers]; whether `wrong_tokens` is known


def answer_examples(probe: Probe, answers: Trajectories, by_reference: bool) -> AnswerExamples:
    """What the engine's judging pass would show of these scored answers."""
    assert answers.verdict is not None
    ends, right = probe.special.ends, answers.verdict == 1
    shown, visible = answers.in_reply(ends), answers.commit_pass != NEVER
    canvas = answers.tokens.masked_fill(~visible, probe.special.mask)
    opinion = probe(answers.prompt, canvas, shown, answers.tokens, with_hidden=True)
    unused, wrong = torch.zeros_like(answers.probability), answers.differs(ends) & ~right[:, None]
    seen, labels = gather_examples(opinion, shown, answers.tokens, answers.probability, unused, unused, visible, wrong)
    return AnswerExamples(seen, right.float(), labels, right | (aligned(answers, ends) & by_reference))


def answer_loss(verdict: AnswerVerdict, examples: AnswerExamples) -> Tensor:
    """Summed over the answers. Where it is known which tokens are wrong, they show the head where to look."""
    present = examples.seen.present
    weights = present * examples.labelled[:, None] * _TOKEN_WEIGHT / present.sum(1, keepdim=True)
    loss = functional.binary_cross_entropy_with_logits
    tokens = loss(verdict.token_scores, examples.wrong_tokens, weights, reduction="sum")
    return loss(verdict.logit, examples.right, reduction="sum") + tokens


def fit_calibration(logits: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    """Platt scaling: the slope and offset of the likeliest log-odds. Soft targets suit few or one-sided verdicts."""
    from scipy.optimize import minimize

    rights, wrongs = right.sum(), (~right).sum()
    targets = np.where(right, (rights + 1) / (rights + 2), 1 / (wrongs + 2))

    def loss(line: np.ndarray) -> float:
        odds = line[0] * logits.astype(np.float64) + line[1]
        return float((np.logaddexp(0, odds) - targets * odds).sum())

    slope, offset = minimize(loss, [1.0, 0.0], bounds=[(_LEAST_SLOPE, None), (None, None)]).x
    return float(slope), float(offset)


def choose_accept_score(scores: np.ndarray, right: np.ndarray) -> float:
    """High enough to retry nearly all wrong answers, unless that would retry many right ones too."""
    catching = max(np.quantile(scores[~right], _CAUGHT_SHARE), _SURE_ENOUGH) if not right.all() else _SURE_ENOUGH
    return float(min(catching, np.quantile(scores[right], _DOUBTED_SHARE)) if right.any() else catching)
