"""What the judge and the gate learn from."""

import dataclasses

import numpy as np
import pytest
import torch
from acdir_server.metrics.datafile import Item, ask
from acdir_server.networks.critic.judge import Judge
from acdir_server.networks.critic.store import load_critic

from acdir_server.training.answers import AnswerExamples, answer_examples, answer_loss, fit_calibration
from acdir_server.training.candidates import candidate_examples, moments_on_course
from acdir_server.training.optimizer import Optimizer
from acdir_server.training.planted_mistakes import MistakePlanter
from acdir_server.training.probe import Probe
from acdir_server.training.trajectories import Trajectories
from acdir_server.training.tries import label_tries, split_tries
from tests.training.test_critic import visible_set

QUESTION = "Tom has 12 apples. He buys 7 more. How many apples does he have now?"
GATED = {"remask_method": "actor_only", "unmask_policy": "critic", "confidence_threshold": 0.9, "trace": True}


def labelled(engine, results):
    rollouts = [(Item("0", ask(QUESTION), ["19"]), each, True) for each in results]
    return label_tries(Trajectories.of(rollouts, engine.config), False, engine.config.special.ends)


def test_training_shows_the_judge_each_try_as_serving_does(demo, monkeypatch):
    rule = demo.models.rules["count_set"]
    monkeypatch.setattr(rule, "accept_score", 2)
    result = demo.generate(QUESTION, **GATED, gen_length=32, max_tries=5, retry="backtrack")
    results, served, passes = zip(*split_tries(result, demo.config), strict=True)
    assert len({each.text for each in results}) > 1 and results[result.stats["kept_try"]].text == result.text
    assert passes[-1] == result.stats["forward_passes"]
    scores = rule.critic.judge(answer_examples(Probe(demo), labelled(demo, results)).seen).logit
    # Training keeps states in bfloat16.
    torch.testing.assert_close(scores.double(), torch.tensor(served, dtype=torch.float64).logit(), atol=0.05, rtol=0)


def test_training_shows_the_gate_each_block_as_serving_does(demo):
    result = demo.generate(QUESTION, **GATED, gen_length=48, block_length=8)
    answer = labelled(demo, [result])
    rows, at = moments_on_course(answer, demo.config.special.ends).T
    examples = candidate_examples(Probe(demo), answer[rows], at)
    scores = demo.models.rules["count_set"].critic.gate(examples.block).sigmoid()
    assert len(at) == len(result.trace) and result.trace[-1]["block"] > 0
    for record, own, right in zip(result.trace, scores, examples.right, strict=True):
        columns = [commit["position"] % 8 for commit in record["commits"]]
        assert own[columns].tolist() == pytest.approx([commit["score"] for commit in record["commits"]], abs=0.01)
        assert right[columns].all()


def tries(*rows, reference="abc$"):
    """Each row is a text, the pass of each of its characters, and whether it is right."""

    def ids(texts):
        return torch.tensor([list(text.encode()) for text in texts], dtype=torch.int32)

    tokens, passes = ids(row[0] for row in rows), ids(row[1] for row in rows) - ord("0")
    verdict = torch.tensor([row[2] for row in rows], dtype=torch.int8)
    return Trajectories(
        tokens[:, :1], tokens, passes, tokens.float(), tokens < 0, verdict, ids([reference] * len(rows))
    )


def blamed(found):
    return [
        own.nonzero()[:, 0].tolist() if known else None
        for own, known in zip(found.blame, found.has_target, strict=True)
    ]


def test_the_first_commit_that_the_reference_lacks_is_blamed_unless_a_ban_was_the_mistake():
    found = tries(("xyc$", "2103", 0), ("xyz$", "2103", 0), ("xbc$", "2103", 0), ("abc$", "2103", 1))
    assert blamed(label_tries(found, True, [ord("$")])) == [[1], [], [0], []]


def test_where_many_answers_are_right_the_closest_right_try_is_the_target():
    found = tries(("pqr$", "0123", 0), ("stu$", "0123", 1), ("pqv$", "0123", 1))
    assert blamed(label_tries(found, False, [ord("$")]))[0] == [2]
    assert blamed(label_tries(found[torch.tensor([0])], False, [ord("$")])) == [None]


def test_a_planted_mistake_is_one_that_the_scorer_minds():
    answers = [[1, 2, 3, 7], [1, 2, 3, 8], [1, 4, 3, 9]]
    planted = [MistakePlanter(answers, seed).plant(answers[0], lambda ids: ids[-1] == 7) for seed in range(20)]
    assert {tuple(each) for each in planted} == {(1, 2, 3, 8), (1, 2, 3, 9)}
    assert MistakePlanter(answers, 0).plant(answers[0], lambda ids: True) is None


def test_the_judge_learns_that_one_flaw_spoils_an_answer_and_which_commit_to_blame(actor):
    config = dataclasses.replace(load_critic(actor / "critic").config, width=16, judge_layers=1)
    seen = visible_set(128, 6)
    flawed = seen.probability < 0.1
    seen = dataclasses.replace(
        seen, hidden=0 * seen.hidden, embedding=0 * seen.hidden[:, :, 0], gate_score=0 * seen.age
    )
    right, unknown = ~flawed.any(1), torch.zeros(128, dtype=torch.bool)
    judge, examples = Judge(config).eval(), AnswerExamples(seen, right.float(), flawed.float(), unknown, flawed, ~right)
    optimizer = Optimizer(judge)
    for _ in range(80):
        answer_loss(judge(seen), examples).backward()
        optimizer.step(0.02)
    logit, _, blame = judge(seen)
    assert ((logit > 0) == right).float().mean() > 0.95
    assert flawed.gather(1, blame.argmax(1, keepdim=True))[~right].float().mean() > 0.95


def test_calibration_recovers_the_true_odds():
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 4, 20000)
    right = generator.random(20000) < 1 / (1 + np.exp(-(0.5 * logits + 1)))
    assert fit_calibration(logits, right) == pytest.approx((0.5, 1), abs=0.05)


@pytest.mark.parametrize("right", [True, False])
def test_one_sided_verdicts_give_a_finite_score_and_keep_the_order(right):
    slope, offset = fit_calibration(np.linspace(-3, 3, 98), np.full(98, right))
    assert slope > 0 and 1 / (1 + np.exp(-offset)) == pytest.approx(0.99 if right else 0.01, abs=0.002)
