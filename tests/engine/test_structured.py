"""A reply that ends with `stop` has the form that was asked for, even from random weights."""

import gc
import json
import pickle
import re
import weakref

import jsonschema
import pytest
from acdir_server.metrics.demo_task import problems
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from acdir_server import Engine
from acdir_server.errors import RequestError
from acdir_server.jobs import Delta, pick_best
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.api.harness import QUESTION
from tests.engine.naive import canvases
from tests.engine.strategies import job_of, policies, prompts, remasking, schedules
from tests.engine.test_tries import Judge
from tests.tiny import EOS, EOT, MASK

leaves = st.sampled_from(
    [
        {"type": "boolean"},
        {"type": "integer", "minimum": -20, "maximum": 300},
        {"enum": ["rød", 'a"b', None, 1.5]},
        {"type": "string", "pattern": "^[a-c]{1,3}$"},
    ]
)
records = st.dictionaries(st.sampled_from(["a", "é"]), leaves, min_size=1).map(
    lambda own: {"type": "object", "properties": own, "required": list(own), "additionalProperties": False}
)
bounded = leaves | records | leaves.map(lambda own: {"type": "array", "items": own, "minItems": 1, "maxItems": 2})
FITS = {"gen_length": 32, "max_tokens": None, "stop": [], "logits_eos_inf": False, "trace": True, "top_logprobs": 1}


@pytest.mark.parametrize("family", ["llada", "dream", "sdar", "llada2"])
@settings(max_examples=10)
@given(bounded, prompts, schedules, remasking, policies)
def test_a_bounded_schema_always_finishes_valid(family_engine, family, schema, prompt, schedule, remasks, policy):
    engine, request = family_engine(family), schedule | remasks | policy | FITS | {"guided_json": schema}
    request |= {"block_steps": schedule["block_steps"] + 1, "max_total_remask_per_sample": 6}
    request |= {"sdar": {}, "llada2": {"edit_threshold": 0.3}}.get(family, {})
    if engine.config.card.block_causal:
        del request["llada_fast_mode"]
    *events, result = engine.events([job_of(engine, prompt, request)])
    assert result.finish_reason == "stop"
    jsonschema.validate(json.loads(result.text), schema)
    assert "".join(event.text for event in events if isinstance(event, Delta)) == result.text
    result.trace.append({"commits": [], "remasks": []})
    assert list(canvases(result))[-1][1] == result.canvas_ids


@pytest.mark.parametrize("seed", range(3))
def test_regexes_choices_and_any_object(engine, seed):
    request = {"temperature": 1, "seed": seed, "gen_length": 24, "block_length": 8}
    pattern, choices = r"[A-Z]{2}-\d{3}(é|日本)", ["yes", "no|maybe", "😀 \\"]
    assert re.fullmatch(pattern, engine.generate("a", **request, guided_regex=pattern).text)
    assert engine.generate("a", **request, structured_outputs={"choice": choices}).text in choices
    result = engine.generate("a", **request, response_format={"type": "json_object"}, logit_bias={92: 30})
    assert (result.finish_reason, json.loads(result.text)) == ("stop", {})


def test_forced_tokens_take_no_pass_and_a_whole_reply_needs_no_room_for_its_end(engine):
    result = engine.generate("a", guided_choice=["exactly this"], gen_length=12, block_length=4)
    assert (result.text, result.finish_reason, result.stats["forward_passes"]) == ("exactly this", "stop", 1)


def test_a_reply_that_is_cut_short_never_says_stop(engine):
    result = engine.generate("a", guided_regex="日本", max_tokens=4, gen_length=8)
    assert result.finish_reason == "length"


@pytest.fixture(scope="module")
def demo():
    with Engine(device="cpu", fast_mode="dual_cache") as engine:
        yield engine


def test_a_grammar_that_the_actor_follows_anyway_costs_nothing_and_keeps_its_score(demo):
    free = demo.generate(question := problems(1)[0].question)
    held = demo.generate(question, guided_regex=r"[^\n]* The answer is \d+\.")
    assert held.text == free.text and held.stats["forward_passes"] <= free.stats["forward_passes"] + 1
    assert held.stats["answer_score"] == pytest.approx(free.stats["answer_score"], abs=0.01)


@pytest.mark.parametrize(
    "form",
    [{"choice": ["12 + 30 = 97"]}, {"choice": ["97", "98"]}, {"regex": r"[^=]*= 9[78][^\n]*"}, {"regex": ".{9}"}],
)
@pytest.mark.slow
def test_text_that_a_grammar_dictated_has_no_score(demo, form):
    result = demo.generate(QUESTION, structured_outputs=form, max_tokens=32, max_tries=2, trace_scores=True)
    judged = [step["answer_score"] for step in result.trace if "answer_score" in step]
    assert result.stats["answer_score"] is None and judged == [None] * result.stats["tries"]


@pytest.mark.parametrize("family", ["dream", "sdar", "llada2"])
def test_judging_under_a_grammar_changes_no_token(family_engine, family, monkeypatch):
    engine, judge = family_engine(family), Judge()
    judge.begin()
    monkeypatch.setitem(engine.models.rules, "scripted", judge)
    request = {"guided_regex": "[a-f]{9}", "gen_length": 12, "block_length": 4, "temperature": 1, "seed": 1}
    request |= {"edit_threshold": 0.01} if family == "llada2" else {}
    judged, plain = (engine.generate("a", **request, remask_method=each) for each in ("scripted", "actor_only"))
    assert judged.text == plain.text and judge.answers and judged.stats["answer_score"] is None


def test_best_of_puts_scored_candidates_first_and_still_orders_the_others(demo):
    request = RequestSettings(guided_choice=["97", "98", "42"], best_of=4, max_tokens=8, temperature=5, seed=0)
    results = demo.run(demo.planner.jobs([QUESTION], request))
    scores = [each.rank_score for each in results]
    assert len(set(scores)) > 1 and pick_best(results)[0].rank_score == max(scores)
    results[scores.index(min(scores))].stats["answer_score"] = min(scores)
    assert pick_best(results)[0].rank_score == min(scores)


def test_a_job_travels_without_its_compiled_grammar(engine):
    job = pickle.loads(
        pickle.dumps(job_of(engine, [1], {"guided_regex": "a+b", "gen_length": 4, "logit_bias": {65: 50}}))
    )
    engine.config.grammars.compile(job.grammar)
    assert engine.run([job])[0].text == "ab"


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        ({"guided_regex": "(a"}, "cannot be held to this form.*unclosed group"),
        ({"guided_regex": r"(a)\1"}, "cannot be held"),
        ({"guided_json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"guided_json": {"$ref": "#/$defs/absent"}}, "cannot be held"),
        ({"guided_json": '{"items":' * 300 + "{}" + "}" * 300}, "deeper than 124 levels"),
        ({"guided_json": "{"}, "give a JSON schema"),
        ({"guided_regex": "a" * 40000}, "at most 32768"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "two forms"),
        ({"structured_outputs": {}}, "exactly one"),
        ({"response_format": {"type": "json_schema"}}, "give both"),
        ({"guided_regex": "a", "stop": "x"}, "stop could break"),
        ({"min_tokens": 9, "max_tokens": 8}, "at most 8 tokens"),
        ({"stop_token_ids": [264]}, "a token id that the model lacks"),
    ],
)
def test_what_cannot_be_kept_is_refused(engine, request_, reason):
    with pytest.raises((RequestError, ValidationError), match=reason):
        engine.generate("a", **request_)


def test_min_tokens_holds_off_end_tokens_stop_ids_and_stop_strings(engine, mode):
    request = {"gen_length": 12, "block_length": 4, "fast_mode": mode, "min_tokens": 6}
    ended = engine.generate("a", **request, stop_token_ids=[7], logit_bias={EOS: 90, EOT: 100, 7: 80})
    assert len(ended.token_ids) == 6 and not {EOS, EOT, MASK, 7} & set(ended.token_ids)
    assert engine.generate("a", **request, stop="a", logit_bias={64: 100}).text == "a" * 6


def test_a_stop_id_or_a_special_token_ends_the_reply_also_under_ignore_eos(engine):
    for stop, token in (({"stop_token_ids": [64]}, 64), ({"stop": "<|eot_id|>"}, EOT)):
        result = engine.generate("a", gen_length=4, ignore_eos=True, logit_bias={token: 100}, **stop)
        assert (result.token_ids, result.finish_reason) == ([], "stop")


def test_min_p_keeps_the_tokens_near_the_likeliest_at_the_temperature(engine):
    request = {"gen_length": 1, "temperature": 8, "ignore_eos": True, "n": 200, "seed": 0, "top_logprobs": 20}
    results = engine.generate_many([Raw([1])], **request, min_p=0.6, logit_bias={MASK: 100})
    (_, peak), *_ = top = results[0].logprobs[0].top
    near = {token for token, logprob in top if (logprob - peak) / 8 >= -0.5108}
    assert 1 < len(near) < 20 and {result.token_ids[0] for result in results} == near


@pytest.mark.parametrize("extra", [{}, {"max_tries": 2, "retry": "backtrack"}, {"remask_method": "actor_only"}])
def test_a_finished_reply_frees_its_grammars_process_without_a_garbage_collection(critic_engine, extra):
    engine, asked = critic_engine("llada"), {"max_tokens": 4, "remask_method": "count_set"} | extra
    neighbour = {"gen_length": 8, "llada_fast_mode": "dual_cache", "speculate": 2, "remask_method": "actor_only"}
    jobs = engine.planner.jobs(["hi"], RequestSettings(**asked, guided_regex="[a-z]+3"))
    compiled = weakref.ref(jobs[0].grammar.bind(engine.config.grammars))
    gc.disable()
    try:
        engine.run(jobs + engine.planner.jobs(["hi"], RequestSettings(**neighbour)))
        engine.generate("hi", gen_length=2)  # The engine's thread has then left the earlier requests.
        assert compiled() is None
    finally:
        gc.enable()
