"""How validation chooses the settings that a critic stores."""

import json
from types import SimpleNamespace

import pytest

from acdir_server.metrics import demo_task
from acdir_server.training import selection
from acdir_server.training.recipes import CriticRecipe
from acdir_server.training.report import record, report
from acdir_server.training.run import at_threshold
from acdir_server.training.selection import choose, default_budget
from acdir_server.training.tries import split_tries
from acdir_server.training.validation import ACTOR_ALONE, Outcome, Point, Search


def point(right, passes, threshold, policy="threshold"):
    return Point(
        at_threshold(threshold, policy) | ACTOR_ALONE, [True] * right + [False] * (100 - right), [passes] * 100
    )


ACTOR = [point(50, 4, 0.5), point(79, 10, 0.9), point(80, 40, 0.999)]


@pytest.fixture
def chosen(monkeypatch):
    """Chooses with a perfect judge, whose retries cost 5 passes each and rescue `rescued` answers at the second."""

    def run(budget, rescued=0, gated=(), has_references=True):
        def search(run, stage, settings, accept_score):
            def tries(own, row):
                first = next(each for each in (*ACTOR, *gated) if each.settings.items() <= own.items())
                wins_at = 0 if first.right[row] else 2 if row >= 100 - rescued and own["retry"] == "backtrack" else 99
                count = min(wins_at + 1, own["max_tries"])
                return [Outcome(float(n == wins_at), n == wins_at, first.passes[row] + 1 + 5 * n) for n in range(count)]

            return [Search(own, [tries(own, row) for row in range(100)]) for own in settings]

        monkeypatch.setattr(selection, "search", search)
        monkeypatch.setattr(selection, "measure", lambda run, stage, settings: [])
        critic = SimpleNamespace(config=SimpleNamespace(judges_answers=True))
        sets = SimpleNamespace(has_references=has_references)
        return choose(
            SimpleNamespace(critic=critic, recipe=CriticRecipe(), sets=sets), ACTOR, list(gated), budget, remasks=False
        )

    return run


def test_the_default_budget_is_twice_the_passes_within_a_point_of_the_best():
    assert default_budget(ACTOR) == 20


def test_the_fewest_tries_that_give_the_most_right_answers_are_chosen(chosen):
    choice = chosen(20, rescued=10)
    assert choice.chosen.settings == at_threshold(0.9) | ACTOR_ALONE | {"retry": "backtrack", "max_tries": 3}
    assert "rescued 10 and broke 0" in report(choice, True) and json.dumps(record(choice))


@pytest.mark.parametrize(("budget", "rescued"), [(12, 10), (20, 1)], ids=["too dear", "within the noise"])
def test_where_nothing_beats_the_actor_its_best_setting_is_chosen(chosen, budget, rescued):
    choice = chosen(budget, rescued)
    assert choice.chosen is ACTOR[1] and "nothing clearly beats the actor" in report(choice, True)


def test_a_gate_that_is_as_accurate_in_clearly_fewer_passes_is_chosen(chosen):
    gate = point(79, 6, 0.9, "critic")
    assert chosen(20, gated=[gate]).chosen is gate


@pytest.mark.parametrize(
    ("agreeing", "has_references", "wins"), [(78, False, True), (70, False, False), (78, True, False)]
)
def test_without_references_a_gate_need_only_agree_about_as_often_as_the_actor(chosen, agreeing, has_references, wins):
    gate = point(agreeing, 9, 0.9, "critic")
    gate = gate._replace(right=gate.right[-6:] + gate.right[:-6])
    choice = chosen(10, gated=[gate], has_references=has_references)
    assert choice.chosen is (gate if wins else ACTOR[1])


def test_a_budget_that_nothing_fits_is_reported(chosen):
    choice = chosen(2)
    assert choice.chosen is ACTOR[0] and "No setting fits the budget" in report(choice, True)


def test_the_actor_is_also_measured_at_a_threshold_that_spends_the_budget(monkeypatch):
    monkeypatch.setattr(selection, "measure", lambda run, stage, settings: settings)
    [added] = selection._with_budget_spent(None, ACTOR, 25 / 0.93)[3:]
    assert added == at_threshold(0.99) | ACTOR_ALONE


def test_one_long_search_predicts_each_shorter_one(demo, monkeypatch):
    question, rule = demo_task.problems(1, 5, "validation")[0].question, demo.models.rules["count_set"]

    def run(max_tries, accept_score):
        monkeypatch.setattr(rule, "accept_score", accept_score)
        hasty = (
            at_threshold(0.3)
            | ACTOR_ALONE
            | {"max_tries": max_tries, "retry": "backtrack", "trace": True, "gen_length": 64}
        )
        return demo.generate(question, **hasty)

    tries = list(split_tries(run(4, 2), demo.config))
    found = Search({}, [[Outcome(score, own.text, passes) for own, score, passes in tries]])
    for stop in [(3, 2), (4, max(each.score for each in tries))]:
        result, predicted = run(*stop), found.point(*stop)
        assert (predicted.right, predicted.passes) == ([result.text], [result.stats["forward_passes"]])
