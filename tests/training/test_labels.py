"""Which labels the data chooses, what reference labels mark, and how examples are reused."""

import dataclasses
from collections import Counter

import pytest
import torch
from acdir_server.metrics.datafile import Item, ask
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server.training.batch_cycle import BatchCycle
from acdir_server.training.probe import Probe
from acdir_server.training.recipes import CriticData, CriticRecipe
from acdir_server.training.references import ReferenceMistakes, choose_labels
from acdir_server.training.trajectories import Trajectories

QUESTION = "Tom has 12 apples. He buys 7 more. How many apples does he have now?"


@pytest.fixture(scope="module")
def result(demo):
    return demo.generate(QUESTION, remask_method="actor_only", unmask_policy="threshold", trace=True)


def problem(solution):
    return Item("0", ask(QUESTION), ["19"], solution)


@pytest.mark.parametrize(("right", "wrong", "labels"), [(0, 3, "reference"), (1, 19, "reference"), (2, 8, "rejection")])
def test_labels_follow_the_verdicts_on_answers_that_depart_from_the_reference(demo, result, right, wrong, labels):
    same, other = problem(result.text), problem("Twelve and seven are 19.")
    rollouts = [(same, result, True)] * 30 + [(other, result, True)] * right + [(other, result, False)] * wrong
    assert choose_labels(Trajectories.of(rollouts, demo.config, 0), demo.config.special.ends) == labels


def test_without_a_solution_the_reference_is_the_bare_answer(demo, result):
    bare = dataclasses.replace(result, text="something else")
    course = Trajectories.of([(problem(None), bare, True)], demo.config, 0)
    assert demo.config.tokenizer.decode(course.reference[0].tolist()) == "19"


def test_reference_labels_mark_only_the_tokens_that_differ(demo, result):
    item = problem(result.text.replace("19", "18"))
    rollouts = Trajectories.of([(item, result, False)], demo.config, 0)
    differing = rollouts.scored().differs(demo.config.special.ends)[0] & rollouts.in_reply(demo.config.special.ends)[0]
    assert [demo.config.tokenizer.decode([token]) for token in rollouts.tokens[0, differing].tolist()] == ["9", "9"]

    torch.manual_seed(0)
    seen, labels = ReferenceMistakes(Probe(demo), demo, 0).examples(rollouts, [item] * 16, 1)
    own, planted = labels[:12], labels[12:]
    assert 0 < own.sum(1).max() <= 2 and not labels[~seen.present].any()
    assert not planted[seen.age[12:] > 1].any()  # The reference's own tokens.


@settings(derandomize=True, max_examples=40, deadline=None)
@given(steps=st.integers(1, 60), reuse=st.integers(1, 5), room=st.integers(1, 20), resumed_at=st.integers(0, 59))
def test_a_batch_is_made_once_and_a_resumed_run_gets_the_same(steps, reuse, room, resumed_at):
    def run(first):
        cycle, made = BatchCycle(steps, reuse, room), []
        return [cycle.batch(step, lambda number: made.append(number) or number) for step in range(first, steps)], made

    taken, made = run(0)
    assert len(set(made)) == len(made) < steps / reuse + room + 1
    assert max(Counter(taken).values()) <= reuse
    assert run(resumed_at)[0] == taken[resumed_at:]


def test_scale_changes_only_the_sizes_that_were_not_given():
    usual, scaled = CriticRecipe(), CriticRecipe(scale=0.25, rollouts=100).scaled()
    assert (scaled.rollouts, scaled.supervised_steps) == (100, usual.supervised_steps // 4)
    assert (scaled.answer_rollouts, scaled.answer_steps) == (100, usual.answer_steps // 4)
    assert [CriticRecipe(supervised_steps=steps).scaled().answer_steps for steps in (0, 9)] == [usual.answer_steps, 9]
    assert scaled.supervised_batch == usual.supervised_batch
    assert [CriticData().scaled(scale).validation_size for scale in (0.01, 0.25, 4)] == [50, 250, 1000]
    assert CriticData(validation_size=400).scaled(0.25).validation_size == 400
