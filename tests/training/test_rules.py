"""The rules that need no critic."""

import pytest

from acdir_server import Engine

CANVAS = {"gen_length": 24, "block_length": 8, "ignore_eos": True, "trace": True, "seed": 1}


@pytest.fixture(scope="module")
def engine(actor):
    with Engine(actor, device="cpu") as engine:
        yield engine


def remasks(result):
    return [each for step in result.trace for each in step["remasks"]]


def test_low_confidence_remasks_only_below_its_threshold(engine):
    def run(threshold):
        return engine.generate("Hi", **CANVAS, remask_method="low_confidence", remask_threshold=threshold)

    result = run(0.2)
    assert result.stats["remask_count"] == len(remasks(result)) > 0
    assert all(each["confidence"] < 0.2 for each in remasks(result))
    assert run(0).canvas_ids == engine.generate("Hi", **CANVAS).canvas_ids


def test_random_remasks_at_its_rate_and_repeats_with_a_seed(engine):
    settings = {**CANVAS, "remask_method": "random", "remask_rate": 0.25, "n": 16}
    results = engine.generate_many(["Hi"], **settings)
    checks, taken = (sum(each.stats[key] for each in results) for key in ("policy_decisions", "count1_decisions"))
    assert 0.17 < taken / checks < 0.33
    places = [[each["position"] for each in remasks(result)] for result in results]
    assert len(set(map(tuple, places))) > 8
    assert [each["position"] for each in remasks(engine.generate("Hi", **settings | {"n": 1}))] == places[0]


@pytest.mark.parametrize("method", ["low_confidence", "random"])
def test_both_keep_to_the_budget_and_the_window(engine, method):
    eager = {**CANVAS, "remask_method": method, "remask_threshold": 1, "remask_rate": 1}
    assert engine.generate("Hi", **eager, max_total_remask_per_sample=3).stats["remask_count"] == 3
    for step in engine.generate("Hi", **eager).trace:  # A closing check rides on the next block's first pass.
        assert all(step["block"] - each["position"] // CANVAS["block_length"] in (0, 1) for each in step["remasks"])
