"""`retry: backtrack`, checked against its own trace and against uncached passes."""

import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server.jobs import Delta, Result, pick_best
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.engine.full_critic import FAMILIES, MOSTLY_QUICK, UNSHRUNK, fitted, mixed_settings
from tests.engine.naive import canvases, uncached_logits
from tests.engine.strategies import job_of, prompts
from tests.tiny import EOS, EOT, MASK

PROMPT = [10, 20, 30, 40, 50]
BACKTRACK = {"retry": "backtrack", "max_tries": 4, "trace": True, "seed": 0}
PLAIN = BACKTRACK | {"gen_length": 7, "block_length": 4, "block_steps": 4, "unmask_policy": "threshold"}
IN_ORDER = PLAIN | {"unmask_policy": "sequential", "ignore_eos": True}
FORMS = [r"[a-f]{2,5}", r"(yes|no), [0-9]{1,3}", r"[^\n]{1,2}=(a|bc)", r"[ -~]{1,6}"]


def judged_tries(engine, result):
    """What the judge saw at the end of each try. A closing check that remasks discards its pass's judgement."""
    judged = engine.models.rules["count_set"].judged[result.job]
    return [each for each in judged if "answer_score" in result.trace[each.number]]


def replay(engine, result):
    """Replay the trace and check each try against the rules of backtracking. Returns the bans of each try."""
    judged, layout = judged_tries(engine, result), result.trace[0]["canvas"]
    is_constrained, ends = result.job.grammar is not None, set(layout["end_token_ids"])
    written, tries, bans, kept = {}, [], [{}], None  # `written` holds each position's token and pass.

    def block_of(position):
        return (position + layout.get("block_offset", 0)) // layout["block_length"]

    for record in result.trace:
        entries = record["commits"] + record.get("edits", [])
        restored = [each for each in entries if "restored_from_pass" in each]
        written |= {each["position"]: (each["token_id"], each["restored_from_pass"]) for each in restored}
        if kept is not None:
            assert written.items() <= kept.items() if is_constrained else written == kept
            kept = None
        for position in record.get("rejected", []):
            del written[position]
        for entry in entries:
            position, token = entry["position"], entry["token_id"]
            written[position] = token, entry.get("restored_from_pass", record["pass"])
            assert is_constrained or token not in bans[-1].get(position, ())
            assert position >= result.job.settings.min_tokens or token not in ends
        for entry in record["remasks"]:
            assert entry["position"] not in bans[-1]
            if entry["position"] not in record.get("rejected", []):  # One pass can do both to a token.
                assert written.pop(entry["position"])[0] == entry["token_id"]
        if "answer_score" not in record:
            continue
        reply = judged[len(tries)].tokens
        assert [written[position][0] for position in range(len(reply))] == reply
        tries.append((dict(written), len(reply)))
        if banned := record.get("banned"):
            (source, reach), position, token = tries[banned["try"]], banned["position"], banned["token_id"]
            assert source[position][0] == token
            kept = {
                at: own
                for at, own in source.items()
                if own[1] < source[position][1] and at < reach and block_of(at) <= block_of(position)
            }
            earlier, new = bans[banned["try"]], ends if token in ends else {token}
            bans.append(
                {at: earlier[at] for at in earlier.keys() & kept} | {position: earlier.get(position, set()) | new}
            )
            for at in record["reopened"]:
                del written[at]
    assert len(tries) == len(judged) == result.stats["tries"] <= result.job.settings.max_tries
    returned = tries[result.trace[-1]["kept_try"]][0]
    assert result.canvas_ids == [returned.get(at, (MASK,))[0] for at in range(layout["length"])]
    return bans


def streamed(engine, jobs):
    events = list(engine.events(jobs))
    results = {event.job: event for event in events if isinstance(event, Result)}
    for job, result in results.items():
        assert "".join(each.text for each in events if isinstance(each, Delta) and each.job is job) == result.text
    return [results[job] for job in jobs]


def assert_backtracks(engine, prompt, request):
    request = fitted(engine, request | BACKTRACK)
    (result,) = streamed(engine, [job_of(engine, prompt, request)])
    replay(engine, result)
    if result.stats["guesses"]:
        (plain,) = engine.run([job_of(engine, prompt, request | {"speculate": 0})])
        assert (result.canvas_ids, len(result.trace)) == (plain.canvas_ids, len(plain.trace))
    assert result.stats["tries"] > 1


def assert_fits_its_form(engine, prompt, request, form):
    request |= {"gen_length": 12, "max_tokens": None, "stop": [], "min_tokens": 0, "logits_eos_inf": False}
    (result,) = streamed(engine, [job_of(engine, prompt, fitted(engine, request | BACKTRACK | {"guided_regex": form}))])
    bans = replay(engine, result)
    assert result.finish_reason == "stop" and re.fullmatch(form, result.text)
    for own, judged in zip(bans, judged_tries(engine, result), strict=True):
        text = engine.config.tokenizer.decode(judged.tokens)
        assert re.fullmatch(form, text)
        if form == FORMS[0]:  # This form always has another letter, so no ban is ever lifted.
            assert not any(token in own.get(position, ()) for position, token in enumerate(judged.tokens))


@pytest.mark.parametrize("family", ["llada", "sdar"])
@settings(max_examples=4, phases=UNSHRUNK)
@given(prompts, mixed_settings)
def test_a_retry_keeps_the_earlier_commits_and_never_writes_a_banned_token(critic_engine, family, prompt, request_):
    assert_backtracks(critic_engine(family), prompt, request_)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "bert"])
@settings(max_examples=10, phases=UNSHRUNK)
@given(prompts, mixed_settings)
def test_the_same_under_many_more_settings(critic_engine, family, prompt, request_):
    assert_backtracks(critic_engine(family), prompt, request_)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "bert"])
@settings(max_examples=7, phases=UNSHRUNK)
@given(prompts, mixed_settings, st.sampled_from([FORMS[0], *FORMS]))
def test_every_try_under_a_grammar_fits_its_form(critic_engine, family, prompt, request_, form):
    assert_fits_its_form(critic_engine(family), prompt, request_, form)


@pytest.mark.parametrize("family", MOSTLY_QUICK)
@pytest.mark.parametrize("bias", [{}, {EOS: 7, EOT: 7}])
def test_every_pass_equals_an_uncached_one_and_reports_the_actors_own_probability(critic_engine, family, bias):
    engine = critic_engine(family)
    request = PLAIN | {"confidence_threshold": 0.6, "temperature": 0, "logit_bias": bias, "max_tries": 6}
    result = engine.generate(Raw(PROMPT), **request)
    bans, lead = replay(engine, result), result.trace[0]["canvas"].get("block_offset", 0)
    for record, canvas in canvases(result):
        logits = uncached_logits(engine, PROMPT + canvas, 4)[len(PROMPT) :].clone()
        logits[:, list(bias)] += torch.tensor(list(bias.values()))
        own, allowed = logits.softmax(-1), logits.index_fill(1, torch.tensor([MASK]), -math.inf)
        masks = [at for at, token in enumerate(canvas) if token == MASK and (at + lead) // 4 == record["block"]]
        if replaced := [at for at in masks if at in bans[record["try"]]]:
            masks = replaced
            allowed[replaced[0], list(bans[record["try"]][replaced[0]])] = -math.inf
        tokens = allowed.argmax(-1).tolist()
        best = max(masks, key=lambda at: own[at, tokens[at]], default=None)
        expected = [at for at in masks if at == best or own[at, tokens[at]] >= 0.6]
        commits = [each for each in record["commits"] if "restored_from_pass" not in each]
        if commits or "answer_score" not in record:
            assert [(each["position"], each["token_id"]) for each in commits] == [(at, tokens[at]) for at in expected]
            probabilities = [own[at, tokens[at]].item() for at in expected]
            assert [each["confidence"] for each in commits] == pytest.approx(probabilities, rel=2e-3)


@pytest.mark.parametrize("bias", [{EOS: 30, EOT: 30}, {65: 40}])
def test_a_replacement_of_a_certain_token_has_its_own_tiny_probability(critic_engine, bias):
    engine = critic_engine("llada")
    result = engine.generate(Raw(PROMPT), **PLAIN | {"gen_length": 1, "max_tries": 2, "logit_bias": bias})
    logits = uncached_logits(engine, [*PROMPT, MASK], 4)[-1].clone()
    _, second = judged_tries(engine, result)
    _, replacement = (each for record in result.trace for each in record["commits"])
    assert second.tokens[0] not in bias
    assert second.commit_probability[0] == pytest.approx(logits.softmax(-1)[second.tokens[0]].item(), rel=1e-3)
    logits[list(bias)] += torch.tensor(list(bias.values()))  # Unlike the judge, the trace sees the bias.
    assert math.log(replacement["confidence"]) == pytest.approx(
        logits.log_softmax(-1)[second.tokens[0]].item(), abs=1e-3
    )


def test_a_try_goes_back_to_an_earlier_try_and_bans_add_up(critic_engine, mode):
    engine = critic_engine("llada")
    engine.models.rules["count_set"].begin({1: -0.1, 5: -5.0}, {}, {5: 0.0}, {})
    result = engine.generate(Raw(PROMPT), **IN_ORDER, fast_mode=mode)
    bans, (first, _, third, fourth) = replay(engine, result), judged_tries(engine, result)
    steps = [(each["banned"]["try"], each["banned"]["position"]) for each in result.trace if "banned" in each]
    assert steps == [(0, 1), (0, 5), (2, 5)]
    assert bans[2:] == [{5: {first.tokens[5]}}, {5: {first.tokens[5], third.tokens[5]}}]
    assert first.tokens[:5] == third.tokens[:5] == fourth.tokens[:5]
    restored = [each for record in result.trace for each in record["commits"] if "restored_from_pass" in each]
    assert [(each["position"], each["restored_from_pass"]) for each in restored] == [(at, at) for at in range(1, 5)]


def test_no_edit_undoes_a_ban_or_ends_the_reply_before_min_tokens(critic_engine):
    engine = critic_engine("llada2")
    for request in ({"logit_bias": {65: 50}}, {"logit_bias": {EOS: 50}, "min_tokens": 6}):
        engine.models.rules["count_set"].begin({5: 0.0}, {6: 0.0})
        result = engine.generate(Raw(PROMPT), **IN_ORDER | request | {"ignore_eos": False, "edit_threshold": 0.9})
        assert len(replay(engine, result)) == 4


def test_best_of_and_a_prefill_backtrack_in_every_candidate(critic_engine):
    engine = critic_engine("llada")
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "So"}]
    results = engine.run(engine.planner.jobs([messages], RequestSettings(**PLAIN, best_of=3)))
    assert [len(replay(engine, result)) for result in results] == [4] * 3
    assert pick_best(results)[0].rank_score == max(result.rank_score for result in results)
    assert [result.stats["answer_score"] for result in results] == [None] * 3


@pytest.mark.parametrize(("family", "mode"), [("llada", "dual_cache"), ("sdar", "full_window")])
def test_preemption_changes_no_try(critic_engine, family, mode, monkeypatch):
    engine = critic_engine(family)
    scheduler, request = engine.engine_thread.core.scheduler, IN_ORDER | {"fast_mode": mode, "temperature": 1}
    preempted, preempt = [], scheduler._preempt

    def lose_cache(victim):
        preempted.append(victim)
        preempt(victim)
        if victim.algorithm.cache.exact:  # As when an older request needs the pages.
            scheduler.cache.free(victim)
            victim.algorithm.reset_cache()

    def tries():
        results = engine.run([job_of(engine, PROMPT, request | {"seed": seed}) for seed in range(2)])
        return [[each.tokens for each in judged_tries(engine, own)] for own in results]

    expected = tries()
    monkeypatch.setattr("acdir_server.engine.scheduler.TURN_PASSES", 1)
    monkeypatch.setattr(scheduler, "max_batch_size", 1)
    monkeypatch.setattr(scheduler, "_preempt", lose_cache)
    assert tries() == expected and len(preempted) > 8


def test_a_commit_without_an_alternative_under_the_grammar_is_never_banned(critic_engine):
    engine = critic_engine("llada")
    result = engine.generate(Raw(PROMPT), **PLAIN | {"max_tries": 9}, guided_regex="x[abc]y")
    replay(engine, result)
    texts = [engine.config.tokenizer.decode(each.tokens) for each in judged_tries(engine, result)]
    assert sorted(texts) == ["xay", "xby", "xcy"]


@pytest.mark.parametrize("temperature", [0, 2])
def test_the_judge_gets_the_probability_from_before_the_grammar(critic_engine, temperature):
    engine = critic_engine("llada")
    request = PLAIN | {"guided_regex": "[a-f]{4}", "unmask_policy": "critic", "temperature": temperature}
    result = engine.generate(Raw(PROMPT), **request)
    judged, own = iter(judged_tries(engine, result)), {}
    for record, canvas in canvases(result):
        logprobs = uncached_logits(engine, PROMPT + canvas, 4)[len(PROMPT) :].log_softmax(-1)
        for each in record["commits"]:
            if "restored_from_pass" not in each:
                own[each["position"], record["pass"]] = logprobs[each["position"], each["token_id"]].item()
            own[each["position"]] = own[each["position"], each.get("restored_from_pass", record["pass"])]
        if "answer_score" in record:
            seen = next(judged)
            assert list(map(math.log, seen.commit_probability[:4])) == pytest.approx(
                [own[at] for at in range(4)], abs=1e-2
            )
            assert record["answer_score"] is None and not any(seen.gate_score)
    assert result.stats["tries"] == 4
