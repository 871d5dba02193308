"""The answer head's training, and the closing comparison."""

import dataclasses

import numpy as np
import pytest
import torch
from acdir_server.metrics.datafile import Item, ask
from acdir_server.networks.critic.config import CriticConfig
from acdir_server.networks.critic.network import AnswerHead
from acdir_server.networks.critic.store import load_critic, random_critic

from acdir_server import Engine
from acdir_server.config.engine_config import DEMO_CRITIC
from acdir_server.training.answer_run import AlwaysRetry
from acdir_server.training.answers import (
    AnswerExamples,
    answer_examples,
    answer_loss,
    choose_accept_score,
    fit_calibration,
)
from acdir_server.training.comparison import FINISHED, Point, comparison_report, rival
from acdir_server.training.optimizer import Optimizer
from acdir_server.training.probe import Probe
from acdir_server.training.rollouts import split_tries
from acdir_server.training.trajectories import Trajectories
from acdir_server.training.validation import Trial
from tests.training.test_critic import visible_set

QUESTION = "Tom has 12 apples. He buys 7 more. How many apples does he have now?"


def test_training_shows_the_head_each_try_as_serving_does():
    critic = random_critic(dataclasses.replace(CriticConfig.read(DEMO_CRITIC), answer_layers=1))
    with Engine(rules={"again": AlwaysRetry(critic)}, device="cpu", gen_length=32) as engine:
        result = engine.generate(QUESTION, remask_method="again", max_tries=3, trace=True, seed=1)
        tries = split_tries(result, engine.config)
        answers = Trajectories.of([(Item("0", ask(QUESTION), ["19"]), each, True) for each in tries], engine.config, 0)
        scores = critic.answer_head(answer_examples(Probe(engine), answers, False).seen).logit
    assert len({each.text for each in tries}) > 1 and tries[result.stats["kept_try"]].text == result.text
    served = torch.tensor([each.trace[-1]["answer_score"] for each in tries], dtype=torch.float64).logit()
    torch.testing.assert_close(scores.double(), served, atol=0.05, rtol=0)  # Training keeps states in bfloat16.


def test_verdicts_alone_teach_the_head_that_one_flaw_spoils_an_answer(actor):
    config = load_critic(actor / "critic").config
    seen = visible_set(128, 6)
    head = AnswerHead(CriticConfig(config.actor, width=16, heads=2, answer_layers=1))
    right = (seen.probability > 0.1).all(1)
    examples = AnswerExamples(seen, right.float(), torch.zeros(128, 6), torch.zeros(128, dtype=torch.bool))
    optimizer = Optimizer(head)
    for _ in range(60):
        answer_loss(head(seen), examples).backward()
        optimizer.step(0.02)
    assert ((head(seen).logit > 0) == right).float().mean() > 0.95


def test_calibration_recovers_the_true_odds():
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 4, 20000)
    right = generator.random(20000) < 1 / (1 + np.exp(-(0.5 * logits + 1)))
    assert fit_calibration(logits, right) == pytest.approx((0.5, 1), abs=0.05)


@pytest.mark.parametrize("right", [True, False])
def test_one_sided_verdicts_give_a_finite_score_and_keep_the_order(right):
    slope, offset = fit_calibration(np.linspace(-3, 3, 98), np.full(98, right))
    assert slope > 0 and 1 / (1 + np.exp(-offset)) == pytest.approx(0.99 if right else 0.01, abs=0.002)


@pytest.mark.parametrize(
    ("wrong", "right", "accept"),
    [((0, 0.2), (0.99, 1), 0.9), ((0, 0.95), (0.99, 1), 0.94), ((0.5, 0.7), (0.5, 0.7), 0.55)],
    ids=["sharp", "with subtle mistakes", "blind"],
)
def test_the_accept_score_catches_wrong_answers_without_retrying_everything(wrong, right, accept):
    scores = np.concatenate((np.linspace(*wrong, 101), np.linspace(*right, 101)))
    assert choose_accept_score(scores, np.arange(202) > 100) == pytest.approx(accept, abs=0.001)


def point(right, passes, method="actor_only", **settings):
    return Point({"remask_method": method, **settings}, Trial([True] * right + [False] * (100 - right), [passes] * 100))


ACTOR = [point(50, 4, confidence_threshold=0.5), point(80, 10, confidence_threshold=0.9), point(79, 40)]


@pytest.mark.parametrize(("passes", "index"), [(3, 0), (4, 0), (5, 1), (20, 1), (99, 1)])
def test_a_gap_in_the_sweep_favours_the_actor(passes, index):
    assert rival(point(70, passes, FINISHED), ACTOR) is ACTOR[index]


def test_a_gain_below_the_actors_curve_is_not_claimed():
    text = comparison_report([*ACTOR, point(75, 12, FINISHED, confidence_threshold=0.5)])
    assert "nowhere clearly above" in text and "with the critic" not in text


def test_the_best_points_come_with_their_flags():
    text = comparison_report([*ACTOR, point(95, 14, FINISHED, max_tries=6), point(80, 6, FINISHED)])
    assert "Most accurate: 95.0% right in 14.0 passes, with the critic\n    --max_tries 6\n" in text
    assert "best accuracy: 80.0% right in 6.0 passes, with the critic" in text
    assert "--remask_method actor_only --confidence_threshold 0.9" in text and "at 1 of 2 points" in text
