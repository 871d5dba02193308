"""Each rule of the remask step, shown with scripted critics in every fast mode."""

import math
import queue

import pytest

from acdir_server.errors import RequestError
from acdir_server.jobs import Delta, Step
from acdir_server.planner import Raw
from tests.engine.scripted import KEEP, ONE, TWO, Say, remask
from tests.engine.strategies import job_of
from tests.tiny import EOT, MASK

PROMPT = Raw([10, 20, 30, 40, 50])
# Four blocks of six tokens, in three steps each: passes 0 to 11, and a closing check.
CANVAS = {"gen_length": 24, "block_length": 6, "block_steps": 3, "ignore_eos": True, "trace": True}


@pytest.fixture
def critic(engine):
    return engine.models.rules["scripted"]


@pytest.fixture
def run(engine, critic, mode):
    def run(script=lambda seen: None, **settings):
        critic.play(script)
        return engine.generate(PROMPT, **CANVAS | {"llada_fast_mode": mode, "remask_method": "scripted"} | settings)

    return run


def at(number, say):
    return lambda seen: say(seen) if seen.number == number else None


def positions(result, number, kind):
    return [entry["position"] for entry in result.trace[number][kind]]


def remasked(result):
    return [entry["position"] for step in result.trace for entry in step["remasks"]]


def test_a_critic_that_never_remasks_gives_the_actors_text_for_one_closing_pass(run):
    checked, plain = run(), run(remask_method="actor_only")
    assert checked.canvas_ids == plain.canvas_ids
    assert (checked.stats["forward_passes"], plain.stats["forward_passes"]) == (13, 12)
    assert checked.stats["policy_decisions"] == checked.stats["count0_decisions"] == 12
    assert checked.stats["candidate_count_mean"] == 4
    assert plain.stats["policy_decisions"] == plain.stats["candidate_count_mean"] == plain.stats["remask_ratio"] == 0


@pytest.mark.parametrize(("forced", "blocks"), [(1, 1), (2, 2), (3, 3), (0, 3), (-1, 3)])
def test_the_critic_sees_the_committed_tokens_of_its_window(run, critic, forced, blocks):
    result = run(force_remask_window=forced)
    committed = {entry["position"]: step["pass"] for step in result.trace for entry in step["commits"]}
    assert [seen.number for seen in critic.seen] == list(range(1, 13))
    for seen in critic.seen:
        block = (seen.number - 1) // 3
        window = range(max(block + 1 - blocks, 0) * 6, (block + 1) * 6)
        assert seen.positions == [position for position in window if committed[position] < seen.number]
        assert seen.tokens == [result.canvas_ids[position] for position in seen.positions]
        assert seen.age == [seen.number - committed[position] for position in seen.positions]
        assert seen.time == pytest.approx(1 - seen.number / 12, abs=1e-6)


@pytest.mark.parametrize(("window", "expected"), [(1, 13), (2, 7), (3, 1)])
def test_the_window_head_bounds_the_candidates_unless_a_window_is_forced(run, window, expected):
    say = Say(ONE, {1: 30, 7: 20, 13: 10}, tuple(9.0 * (index == window) for index in (1, 2, 3)))
    assert remasked(run(at(9, lambda seen: say), force_remask_window=0)) == [expected]
    assert remasked(run(at(9, lambda seen: say), force_remask_window=2)) == [7]


def test_reforward_takes_refills_and_share_from_an_extra_pass(run, critic):
    result = run(at(1, lambda seen: remask(*seen.positions)))
    first = positions(result, 0, "commits")
    assert (positions(result, 1, "remasks"), positions(result, 1, "commits")) == (first, [])
    assert set(first) < set(positions(result, 2, "commits"))
    assert len(positions(result, 2, "commits")) == 4
    assert 2 not in [seen.number for seen in critic.seen]
    # The canvas was all masks again, so the same tokens came back.
    expected = {"forward_passes": 14, "count2_decisions": 1, "same_step_refill_count": 2, "deferred_refill_count": 0}
    expected |= {"same_token_refill_rate": 1, "remask_ratio": 2 / 24, "selected_score_mean": 11.5}
    assert {key: result.stats[key] for key in expected} == expected


def test_a_deferred_refill_comes_with_the_next_share(run):
    result = run(at(1, lambda seen: remask(seen.positions[0])), reforward_after_remask=False)
    [position] = remasked(result)
    assert [len(positions(result, number, "commits")) for number in range(4)] == [2, 2, 3, 2]
    [refill] = [entry for entry in result.trace[2]["commits"] if entry["position"] == position]
    assert refill["previous_token_id"] == result.trace[1]["remasks"][0]["token_id"]
    assert result.stats["effective_change_count"] == (refill["token_id"] != refill["previous_token_id"])
    assert (result.stats["forward_passes"], result.stats["deferred_refill_count"]) == (13, 1)


@pytest.mark.parametrize("reforward", [True, False])
@pytest.mark.parametrize(("number", "position"), [(3, 5), (12, 23)], ids=["riding", "last"])
def test_a_closing_check_can_remask_and_is_then_repeated(run, critic, reforward, number, position):
    result = run(at(number, lambda seen: remask(position)), reforward_after_remask=reforward)
    assert position in positions(result, number + 1, "commits")
    assert any(seen.number == number + 2 and position in seen.positions for seen in critic.seen)
    assert MASK not in result.canvas_ids
    assert result.stats["deferred_pending_count"] == 0


def test_the_last_check_is_skipped_where_the_last_commits_were_safe(run, critic, monkeypatch):
    lowest = min(entry["confidence"] for entry in run().trace[11]["commits"])
    for safe, passes in ((lowest * 0.99, 12), (lowest * 1.01, 13)):
        monkeypatch.setattr(critic, "safe_confidence", safe)
        assert run().stats["forward_passes"] == passes


@pytest.mark.parametrize("reforward", [True, False])
@pytest.mark.parametrize("window", [1, 3])
def test_a_critic_that_always_remasks_ends_after_twice_a_position(run, reforward, window):
    result = run(lambda seen: Say(TWO), reforward_after_remask=reforward, force_remask_window=window)
    assert sorted(remasked(result)) == sorted(2 * list(range(24)))
    assert result.stats["forward_passes"] <= 12 + 4 + 4 * 24
    assert (result.stats["unique_remask_count"], result.stats["remask_ratio"]) == (24, 1)
    assert MASK not in result.canvas_ids


@pytest.mark.parametrize("most", [1, 5])
def test_the_remasks_of_a_position_can_be_capped_otherwise(run, most):
    result = run(lambda seen: Say(TWO), max_remasks_per_position=most, gen_length=6)
    assert sorted(remasked(result)) == sorted(most * list(range(6)))


def test_a_rule_can_check_more_blocks_than_a_critic_reads(engine, run):
    result = run(at(12, lambda seen: remask(0)), force_remask_window=99)
    assert remasked(result) == [0] and positions(result, 13, "commits") == [0] and MASK not in result.canvas_ids
    with pytest.raises(RequestError, match="at most 3 blocks"):
        run(remask_method="count_set", force_remask_window=4)


def test_the_budget_rules_out_counts_and_then_ends_the_checks(run):
    stats = run(lambda seen: Say(TWO), max_total_remask_per_sample=3).stats
    assert [stats[f"count{count}_decisions"] for count in range(3)] == [0, 1, 1]
    assert stats["forward_passes"] == 14


def test_a_count_above_the_candidates_is_ruled_out(run):
    result = run(at(1, lambda seen: Say(TWO)), block_steps=6)
    assert remasked(result) == positions(result, 0, "commits")


def test_the_bias_is_added_to_the_count_logits(run):
    script = at(2, lambda seen: Say((1.0, 0.5, 0.0), remask(*seen.positions[:2]).scores))
    counts = [len(remasked(run(script, count_logit_bias=bias))) for bias in ("", "0,0.4,0.9", [0, 1, 0], "0,0,1.2")]
    assert counts == [0, 0, 1, 2]


def test_the_joint_argmax_weighs_the_set_and_the_sequential_one_does_not(run):
    """One remask is the likeliest count, but no single one of four equal tokens is as likely as none."""
    script = at(2, lambda seen: Say((math.log(0.3), math.log(0.6), math.log(0.1))))
    joint, sequential = run(script), run(script, deterministic_joint_argmax=False)
    assert (len(remasked(joint)), len(remasked(sequential))) == (0, 1)
    for result, chance in ((joint, 0.3), (sequential, 0.6 / 4)):
        assert result.stats["action_score_mean"] * result.stats["policy_decisions"] == pytest.approx(math.log(chance))


def test_a_pairs_probability_covers_both_orders(run):
    scores = [math.log(chance) for chance in (0.5, 0.3, 0.1, 0.1)]
    stats = run(at(2, lambda seen: Say(TWO, dict(zip(seen.positions, scores, strict=True))))).stats
    expected = 0.5 * 0.3 / 0.5 + 0.3 * 0.5 / 0.7
    assert stats["action_score_mean"] * stats["policy_decisions"] == pytest.approx(math.log(expected), abs=1e-5)


@pytest.mark.slow
def test_count_and_tokens_are_sampled_only_without_the_joint_argmax(engine, critic, mode):
    critic.play(at(1, lambda seen: Say((0.0, 1.0, -40.0), {seen.positions[0]: math.log(3)})))
    request = {**CANVAS, "gen_length": 6, "temperature": 0.5, "n": 200, "seed": 0, "remask_method": "scripted"}
    sampled = engine.generate_many([PROMPT], llada_fast_mode=mode, deterministic_joint_argmax=False, **request)
    ranks = [positions(each, 0, "commits").index(position) for each in sampled for position in remasked(each)]
    assert len(ranks) / 200 == pytest.approx(math.e / (1 + math.e), abs=0.1)
    assert ranks.count(0) / len(ranks) == pytest.approx(0.75, abs=0.11)
    for each in engine.generate_many([PROMPT], llada_fast_mode=mode, **request | {"n": 20}):
        assert remasked(each) == positions(each, 0, "commits")[:1]


@pytest.mark.parametrize(("disagree_only", "below"), [(False, 0), (True, 0), (False, 0.01), (True, 0.01), (True, 0.9)])
def test_the_gates_narrow_the_candidates_and_either_suffices(run, critic, disagree_only, below):
    gates = {"remask_candidate_disagree_only": disagree_only, "remask_candidate_max_confidence": below}
    result = run(at(6, lambda seen: Say(ONE)), logit_bias={77: 7}, **gates)
    for seen in critic.seen:
        admitted = [
            (disagree_only and not agrees) or now < below
            for agrees, now in zip(seen.agrees, seen.probability, strict=True)
        ]
        assert seen.allowed == (admitted if disagree_only or below else [True] * len(admitted))
        if seen.number == 6:
            candidates = [position for position, allowed in zip(seen.positions, seen.allowed, strict=True) if allowed]
            assert remasked(result) == candidates[:1]
    assert {True, False} == {agrees for seen in critic.seen for agrees in seen.agrees}


def test_an_end_token_ends_decoding_only_once_a_check_keeps_it(run, critic):
    ending = {"ignore_eos": False, "logit_bias": {EOT: 100}}
    kept, doubted = run(**ending), run(at(1, lambda seen: remask(0)), **ending)
    assert (kept.stats["forward_passes"], doubted.stats["forward_passes"]) == (2, 4)
    assert critic.seen[0].allowed == [True, False]  # Position 1 lies behind the end.
    assert (doubted.text, doubted.finish_reason) == ("", "stop")


@pytest.mark.parametrize("window", [1, 2])
def test_text_streams_as_soon_as_no_check_can_reach_it(engine, critic, mode, window):
    critic.play(lambda seen: Say(KEEP))
    request = {"remask_method": "scripted", "force_remask_window": window, "logit_bias": {64: 100}, **CANVAS}
    passes, sent = 0, []
    for event in engine.stream(PROMPT, llada_fast_mode=mode, **request):
        passes += isinstance(event, Step)
        sent += [(passes, len(event.text))] if isinstance(event, Delta) else []
    assert sent == {1: [(4, 6), (7, 6), (10, 6), (13, 6)], 2: [(7, 6), (10, 6), (13, 12)]}[window]


def test_a_cancelled_answer_counts_its_pending_refills(engine, critic, mode):
    request = {**CANVAS, "remask_method": "scripted", "reforward_after_remask": False, "llada_fast_mode": mode}
    job = job_of(engine, PROMPT.prompt, request)
    critic.play(at(1, lambda seen: engine.engine_thread.cancel(job.request_id) or remask(seen.positions[0])))
    events = queue.SimpleQueue()
    engine.engine_thread.submit([job], events.put)
    stats = next(event for event in iter(events.get, None) if hasattr(event, "stats")).stats
    assert (stats["status"], stats["forward_passes"]) == ("cancelled", 2)
    assert (stats["remask_count"], stats["deferred_pending_count"], stats["deferred_refill_count"]) == (1, 1, 0)
