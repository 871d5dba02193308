"""Holes of unknown length and given canvases, on tiny random models with a random critic."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from acdir_server import Engine
from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.length_search import LengthSearch
from acdir_server.engine.loading.methods import build_algorithm
from acdir_server.errors import RequestError
from acdir_server.jobs import Delta
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner, Raw
from acdir_server.settings import RequestSettings
from acdir_server.text.cursor_context import fit_context
from tests.engine.full_critic import UNSHRUNK, fitted, mixed_settings
from tests.engine.naive import uncached_logits
from tests.tiny import EOS, EOT, MASK, write_family

BIDIRECTIONAL = ["llada", *(pytest.param(name, marks=pytest.mark.slow) for name in ("dream", "bert"))]
SIZES = ("gen_length", "block_length", "block_steps")
tries = st.sampled_from([{}, {"max_tries": 3, "retry": "restart"}, {"max_tries": 3, "retry": "backtrack"}])
ids = st.lists(st.integers(5, 20), min_size=1, max_size=6)
holes = st.integers(1, 5).map(lambda count: {"masks": count})


def usable(engine, request, *left_out):
    request = {name: value for name, value in fitted(engine, request).items() if name not in left_out}
    if request.get("llada_fast_mode") == "truncate_future":
        del request["llada_fast_mode"]
    biases = {token: bias for token, bias in request["logit_bias"].items() if token < engine.config.card.vocab_size}
    return request | {"logit_bias": biases}


def length_scores(result):
    return {each["length"]: each["score"] for each in result.trace[0]["canvas"]["lengths"]}


def replayed(result, mask):
    """Return the canvas that the trace ends with, by the rules in the manual."""
    canvas, tried = [mask] * result.trace[0]["canvas"]["length"], []
    for record in result.trace:
        for position in record.get("rejected", ()):
            canvas[position] = mask
        for commit in record["commits"]:
            canvas[commit["position"]] = commit["token_id"]
        for remask in record["remasks"]:
            canvas[remask["position"]] = mask
        if "answer_score" in record:
            tried.append(list(canvas))
        for position in record.get("reopened", ()):
            canvas[position] = mask
    return tried[result.trace[-1]["kept_try"]] if "kept_try" in result.trace[-1] else canvas


@pytest.mark.parametrize("family", BIDIRECTIONAL)
@settings(max_examples=10, phases=UNSHRUNK)
@given(prompt=ids, request=mixed_settings, retries=tries, ceiling=st.integers(3, 12))
def test_a_found_length_decodes_as_if_it_were_given(critic_engine, family, prompt, request, retries, ceiling):
    engine, raw = critic_engine(family), Raw(prompt, " the cat")
    request = usable(engine, request, "gen_length") | retries | {"max_tokens": ceiling}
    *events, found = engine.stream(raw, **request)
    stats = found.stats
    assert "".join(event.text for event in events if isinstance(event, Delta)) == found.text
    assert request["min_tokens"] <= stats["hole_length"] == len(found.canvas_ids) <= ceiling
    assert 1 <= stats["prefill_passes"] <= stats["search_segments"] <= 7
    if stats["hole_length"]:
        fixed = engine.generate(raw, **request | {name: stats[name] for name in SIZES})
        assert found.trace[0]["canvas"].pop("lengths")
        assert (found.text, found.canvas_ids, found.trace) == (fixed.text, fixed.canvas_ids, fixed.trace)


@pytest.mark.parametrize("family", BIDIRECTIONAL[:2])
def test_the_search_ignores_its_batch_and_the_sampling_settings(critic_engine, family):
    engine, prompts = critic_engine(family), [Raw(list(range(5, 5 + size)), "end.") for size in (1, 9, 60)]
    shaped = {"temperature": 2.0, "top_k": 2, "logit_bias": {70: 50}, "cfg_scale": 1.0}

    request = {"max_tokens": 1, "min_tokens": 1, "trace": True}
    alone = [length_scores(engine.generate(prompt, **request)) for prompt in prompts]
    assert max(map(len, alone)) > 1
    for together, own in zip(engine.generate_many(prompts, **request, **shaped), alone, strict=True):
        assert length_scores(together) == pytest.approx(own, abs=1e-3)


@pytest.mark.parametrize("family", BIDIRECTIONAL[:2])
def test_a_survey_reads_the_suffixs_probability_after_each_length(family_engine, family, monkeypatch):
    searches, run = [], LengthSearch.run
    monkeypatch.setattr(LengthSearch, "run", lambda search: searches.append(search) or run(search))
    engine, prompt = family_engine(family), [5, 6, 7]
    suffix = engine.generate(Raw(prompt, "ab"), max_tokens=1).job.prompt.suffix_ids
    logprobs = uncached_logits(engine, [*prompt, *[MASK] * 26, *suffix], 0)[3:].log_softmax(-1).clamp(min=-30)
    expected = (logprobs[:25, suffix[0]] + logprobs[1:26, suffix[1]]) / 2
    assert searches[0].fits == pytest.approx(dict(enumerate(expected.tolist())), abs=1e-3)


def test_a_surveys_logit_rows_count_against_the_batchs_tokens(engine):
    (job,) = engine.planner.jobs([Raw([5], "abcd")], RequestSettings(min_tokens=25))
    algorithm = build_algorithm(engine.config, engine.models.rules, job, 128, 0)
    assert algorithm.cost == len(algorithm.logits_request().asked) > 2 * algorithm.segments[0].stop


@pytest.mark.gpu
def test_a_gpu_finds_the_cpus_lengths_and_compiles_nothing():
    """The first hole takes one survey, from a graph. The last takes a second, too large for one, and a comparison."""
    import triton

    tuning = {"actor_forward_dtype": "float32", "kernels": "triton", "max_batch_tokens": 512, "max_batch_size": 8}
    compiled = []
    with Engine(device="cpu") as plain, Engine(**tuning) as tuned, pytest.MonkeyPatch.context() as patch:
        question = "Tom has 12 apples. He buys 30 more. How many apples does Tom have now?"
        chat = plain.planner.jobs([question], RequestSettings())[0].prompt.ids
        raws = [Raw("So 12 + 30 =", " in all."), Raw("So 12 + 30 = 42", " in all."), Raw(chat, " The answer is 42.")]
        request = {"max_tokens": 128, "remask_method": "actor_only", "trace": True}
        expected = plain.generate_many(raws, **request)
        patch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
        patch.setattr(torch.cuda, "CUDAGraph", None)
        alone, together = [tuned.generate(raw, **request) for raw in raws], tuned.generate_many(raws, **request)
        cached = tuned.generate(raws[0], max_tokens=8, fast_mode="dual_cache", cfg_scale=1.0)
    for results in (alone, together):
        assert [each.text for each in results] == [each.text for each in expected]
        assert length_scores(results[2]) == pytest.approx(length_scores(expected[2]), abs=0.02)
    assert cached.text == " 42" and expected[2].stats["search_segments"] > 3 and not compiled


@pytest.mark.parametrize("room", [1, 3, 26])
def test_a_hole_at_the_end_of_the_context(engine, room):
    raw = Raw([7] * (engine.config.context - room - 5), "12345")
    job = engine.planner.jobs([raw], RequestSettings(max_tokens=4096, steps=1))[0]
    (result,) = engine.run([pickle.loads(pickle.dumps(job))])
    assert job.settings.gen_length == room >= result.stats["hole_length"]
    assert result.stats["forward_passes"] == bool(result.stats["hole_length"])


@pytest.mark.parametrize("family", BIDIRECTIONAL)
@settings(max_examples=10, phases=UNSHRUNK)
@given(
    parts=st.lists(ids | holes, max_size=4), last=holes, tail=st.just([]) | ids, request=mixed_settings, retries=tries
)
def test_given_tokens_survive_checks_and_tries(critic_engine, family, parts, last, tail, request, retries):
    engine, parts = critic_engine(family), [*parts, last, tail]
    request = usable(engine, request, "gen_length", "max_tokens", "min_tokens", "stop") | retries
    *events, result = engine.stream(Raw([5, 6], canvas=parts), **request)
    mask, tokenizer, start, fills = engine.config.special.mask, engine.config.tokenizer, 0, []
    for part in parts:
        size = part["masks"] if isinstance(part, dict) else len(part)
        written, start = result.token_ids[start : start + size], start + size
        if isinstance(part, dict):
            assert mask not in written and (len(written) == size or (part is last and not tail))
            fills.append(tokenizer.decode(written))
        else:
            assert written == part
    if family != "bert":  # Its decoder puts a space between tokens.
        assert [fill.strip("\ufffd") for fill in result.fills] == [fill.strip("\ufffd") for fill in fills]
    assert "".join(event.text for event in events if isinstance(event, Delta)) == result.text
    assert replayed(result, mask) == result.canvas_ids
    assert result.stats["answer_score"] is None or not any(isinstance(part, list) and part for part in parts)


def test_only_a_hole_that_ends_the_canvas_may_end_the_reply(engine):
    eager = {"logit_bias": {EOS: 100}}
    result = engine.generate(Raw("a", canvas=[{"masks": 2}, "b", {"masks": 2}]), **eager)
    assert (len(result.token_ids), result.fills[1], result.finish_reason) == (3, "", "stop")
    past_an_end = engine.generate(Raw("a", canvas=[[EOT], {"masks": 1}]), ignore_eos=True, **eager)
    assert past_an_end.token_ids == [EOT, EOS]


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_steps_count_over_a_canvass_masks(engine, steps):
    raw = Raw("a", canvas=[{"masks": 2}, "b" * 20, {"masks": 2}, "c"])
    result = engine.generate(raw, steps=steps)
    again = engine.generate(raw, **{name: result.stats[name] for name in (*SIZES, "steps")})
    assert result.stats["forward_passes"] == again.stats["forward_passes"] == steps


def test_no_banned_word_spans_a_holes_edge(engine):
    (a,), request = engine.config.tokenizer.encode("a"), {"bad_words": ["xa", "ay"]}
    canvas = ["x", {"masks": 1}, "-", {"masks": 1}, "y xa", {"masks": 1}]
    result = engine.generate(Raw([5], canvas=canvas), logit_bias={a: 50}, **request)
    assert [fill == "a" for fill in result.fills] == [False, False, True] and "y xa" in result.text


def test_backtracking_leaves_a_hole_a_token_that_does_not_end_the_canvas(critic_engine):
    request = {"max_tries": 3, "retry": "backtrack", "allowed_token_ids": [64, EOS]}
    assert critic_engine("llada").generate(Raw("a", canvas=[{"masks": 2}, "b"]), **request).text == "aab"


def test_dream_keeps_the_cached_key_of_a_one_token_prompt_while_preempted(family_engine, monkeypatch):
    """A pass with a check spans the whole sequence, but reads the first key from the cache."""
    engine = family_engine("dream")
    raws, scheduler = (
        [Raw([token], canvas=[{"masks": 5}, "b"]) for token in (7, 90)],
        engine.engine_thread.core.scheduler,
    )

    def logprobs():
        results = engine.generate_many(raws, fast_mode="dual_cache", remask_method="count_set", top_logprobs=0)
        return [each.logprob for result in results for each in result.logprobs]

    expected = logprobs()
    monkeypatch.setattr("acdir_server.engine.scheduler.TURN_PASSES", 1)
    monkeypatch.setattr(scheduler, "max_batch_size", 1)
    assert logprobs() == pytest.approx(expected, abs=1e-4)


def test_a_hole_is_not_judged(critic_engine):
    with pytest.raises(RequestError, match="FIM markers"):
        critic_engine("llada").judge(Raw("<fim_prefix>a<fim_suffix>b<fim_middle>"), ["c"])


@pytest.mark.parametrize(
    ("family", "raw", "request_", "message"),
    [
        ("sdar", Raw("a", canvas=[{"masks": 1}]), {}, "cannot see"),
        ("sdar", Raw("<fim_prefix>a<fim_suffix>b<fim_middle>"), {}, "no FIM tokens"),
        ("llada", Raw("a", canvas="text"), {}, "no list"),
        ("llada", Raw("a", canvas=[[MASK], {"masks": 1}]), {}, "mask token"),
        ("llada", Raw("a", canvas=[[EOT], {"masks": 1}]), {}, "ignore_eos"),
        ("llada", Raw("a", "b", [{"masks": 1}]), {}, "canvas or a suffix"),
        ("llada", Raw("a", canvas=[{"masks": 2}]), {"max_tokens": 1}, "never cut"),
        ("llada", Raw("a", canvas=[{"masks": 2}]), {"gen_length": 3}, "gen_length out"),
        ("llada", Raw("a", canvas=[{"masks": 2}]), {"stop": "a"}, "stop could"),
        ("llada", Raw("a", canvas=[{"masks": 2}]), {"guided_regex": "a"}, "structured_outputs could"),
        ("llada", Raw("a", canvas=[{"masks": 2}]), {"fast_mode": "truncate_future"}, "would hide"),
        ("llada", Raw("a", canvas=[{"masks": 2}, "b"]), {"allowed_token_ids": [EOS]}, "without any token"),
        ("llada", Raw("a", "b"), {"fast_mode": "truncate_future"}, "would hide"),
        ("llada", Raw("a", "b"), {"min_tokens": 129}, "give gen_length"),
        ("llada", Raw("a" * 511, "b"), {}, "no room"),
    ],
)
def test_what_cannot_work_is_refused(family_engine, family, raw, request_, message):
    with pytest.raises(RequestError, match=message):
        family_engine(family).generate(raw, **request_)


def with_fim_tokens(folder, family):
    """Like Qwen's, these markers are tokens but not special ones."""
    write_family(folder, family)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_a_left_to_right_model_reads_a_suffix_through_its_own_fim_tokens(tmp_path):
    with Engine(with_fim_tokens(tmp_path, "sdar"), device="cpu") as engine:
        native = "<|fim_prefix|>ab<|fim_suffix|>cd<|fim_middle|>"
        spellings = [Raw(native), Raw("ab", "cd"), Raw("<fim_prefix>ab<fim_suffix>cd<fim_middle>")]
        results = engine.generate_many(spellings, max_tokens=4)
        assert {result.job.prompt.ids for result in results} == {tuple(engine.config.tokenizer.encode(native))}
        assert len({result.text for result in results}) == 1
        assert engine.generate(Raw("ab", "cd"), max_tokens=4, logit_bias={259: 100}).text == ""
        document = engine.generate(Raw("<|fim_middle|><|im_end|>", "<|fim_suffix|>", is_document=True), max_tokens=1)
        assert [token for token in document.job.prompt.ids if token >= EOS] == [259, 260, 261]


def test_a_bidirectional_model_gets_a_hole_even_if_it_has_fim_tokens(tmp_path):
    planner = Planner(EngineConfig(EngineOptions(ckpt_path=with_fim_tokens(tmp_path, "dream"), device="cpu")))
    marked = "<|repo_name|>r<|file_sep|>f\n<|fim_prefix|>ab<|fim_suffix|>cd<|fim_middle|>"
    split, plain = planner.jobs([Raw(marked), Raw("\nr\nf\nab", "cd")], RequestSettings())
    assert split.hole and (split.prompt, split.hole) == (plain.prompt, plain.hole)


texts = st.text("ab é\n", max_size=30)


@settings(max_examples=60)
@given(extra=st.lists(texts, max_size=3), prefix=texts, suffix=texts, budget=st.integers(1, 70))
def test_a_cursors_context_keeps_the_nearest_text_that_fits(engine, extra, prefix, suffix, budget):
    kept = fit_context(engine.config.tokenizer, extra, prefix, suffix, budget)
    size = len((kept.prefix + kept.suffix).encode())  # A token is a byte.
    assert size <= budget and suffix.startswith(kept.suffix)
    if len((prefix + suffix).encode()) > budget:
        assert kept.is_cut and prefix.endswith(kept.prefix) and size >= budget - 2
    else:
        assert kept.prefix.endswith(prefix) and kept.suffix == suffix
        assert kept.is_cut or all(text in kept.prefix for text in extra)
