"""Sampler plug-ins: the examples against plain loops, and what the canvas lets a sampler do."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server import Engine
from acdir_server.chat.canvas import Canvas as TerminalCanvas
from acdir_server.decoding.algorithms import plugin_sampler
from acdir_server.decoding.sampler import Predict, Shadow
from acdir_server.errors import GenerationError, RequestError, UsageError
from acdir_server.jobs import Delta
from acdir_server.planner import Raw
from tests.backends.named_adapters import write_lora
from tests.engine import plain_samplers
from tests.engine.naive import canvases, uncached_logits
from tests.engine.strategies import job_of
from tests.tiny import EOS, MASK

SAMPLERS = [Path(__file__).parents[2] / "examples" / "plugins" / f"{name}.py" for name in ("wino", "remdm", "prophet")]
PROMPT = [10, 20, 30]
LONG_PROMPT = list(range(5, 75))  # More than a page.
CANVAS = {"gen_length": 14, "block_length": 8, "ignore_eos": True, "trace": True, "seed": 3}
WINO = {"algorithm": "wino", "plugin_options": {"draft_threshold": 0.3, "verify_threshold": 0.2}}
REMDM = {"algorithm": "remdm", "block_steps": 24, "plugin_options": {"eta": 0.4}}
PROPHET = {"algorithm": "prophet", "plugin_options": {"gaps": [9, 9, 0.3], "answer_start": -5, "answer_length": 4}}


@pytest.fixture(scope="module")
def engines(family_checkpoint, tmp_path_factory):
    """LLaDA's has a critic and flags that samplers refuse. The sampler `own` runs the test's generator."""
    (own := tmp_path_factory.mktemp("samplers") / "own.py").write_text("def decode(canvas):\n    yield\n")
    options = {"plugins": [*SAMPLERS, own], "device": "cpu", "max_batch_tokens": 256, "max_gen_length": 40}
    llada = family_checkpoint("llada")
    with (
        Engine(llada, critic_ckpt_path=llada / "critic", llada_fast_mode="dual_cache", **options) as first,
        Engine(family_checkpoint("dream"), **options) as second,
    ):
        yield {"llada": first, "dream": second}


@pytest.fixture(scope="module")
def served(engines):
    return engines["llada"]


@pytest.fixture
def own(served, monkeypatch):
    """Return the fields of a request that the given generator decodes."""

    def fields(decode, engine=served, **more):
        monkeypatch.setattr(engine.config.sampler_plugins["own"].module, "decode", decode)
        return {"algorithm": "own", "gen_length": 6, "ignore_eos": True, "trace": True} | more

    return fields


def canvases_after(result):
    return [*(canvas for _, canvas in list(canvases(result))[1:]), result.canvas_ids]


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_the_examples_equal_plain_loops_after_every_pass_in_one_batch(engines, family):
    engine = engines[family]
    rescaled = REMDM | {"block_length": 0, "plugin_options": {"sigma": "rescale", "eta": 0.1}}
    never = PROPHET | {"plugin_options": PROPHET["plugin_options"] | {"gaps": [99, 99, 99]}}
    requests = [(PROMPT, WINO), (LONG_PROMPT, WINO | {"gen_length": 40, "block_length": 32}), (PROMPT, REMDM)]
    requests += [(PROMPT, rescaled), (PROMPT, PROPHET), (PROMPT, never), (PROMPT, {"remask_method": "actor_only"})]
    jobs = [job_of(engine, prompt, CANVAS | fields) for prompt, fields in requests]
    *results, usual = engine.run(jobs)
    for job, result in zip(jobs, results, strict=False):
        plain = getattr(plain_samplers, job.settings.algorithm)
        assert canvases_after(result) == plain(engine.models.actor, job.prompt.ids, job.settings)
        assert result.stats["remask_count"] == sum(len(record["remasks"]) for record in result.trace)
        assert result.stats["deferred_pending_count"] == 0
    assert usual.canvas_ids == engine.run(jobs[-1:])[0].canvas_ids
    _, wino, remdm, _, early, late = results
    assert wino.stats["effective_change_count"] > 0 and wino.stats["plugins"].keys() >= {"wino"}
    assert remdm.stats["remask_count"] > 2 * 14 and any(not record["commits"] for record in remdm.trace)
    assert early.stats["forward_passes"] < late.stats["forward_passes"]


@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize(("prompt", "block"), [(LONG_PROMPT, range(1, 5)), ([7], range(6)), (PROMPT, range(5, 6))])
def test_a_pass_answers_queries_of_every_kind(engines, own, family, prompt, block):
    engine, tokens, other, got = engines[family], [40, 41, MASK, 43, 44, 45], [9, MASK, 9, 9, 9, 9], []

    def decode(canvas):
        canvas.write([0, 1, 3, 4, 5], [40, 41, 43, 44, 45])
        queries = [Predict([1, 0], tokens=other), Shadow(block), Predict([5, 2, 2, 0], scored=[1, EOS, 3, 4])]
        got.extend((yield [*queries, Predict([])]))
        canvas.commit(got[2][1])

    assert engine.generate(Raw(prompt), **own(decode, engine)).canvas_ids[2] == got[2].token[1]
    ids, at = torch.tensor(prompt + tokens), len(prompt) + torch.tensor(block)
    expected = [
        (uncached_logits(engine, prompt + other, 0)[len(prompt) :][[1, 0]], [MASK, 9]),
        (plain_samplers.with_shadow(engine.models.actor, ids, at)[1], ids[at]),
        (uncached_logits(engine, prompt + tokens, 0)[len(prompt) :][[5, 2, 2, 0]], [1, EOS, 3, 4]),
    ]
    for predictions, (logits, scored) in zip(got, expected, strict=False):
        rows = logits.softmax(-1)
        top = rows.index_fill(1, torch.tensor([MASK]), 0).topk(2)
        assert [predictions.token.tolist(), predictions.runner_up.tolist()] == top.indices.T.tolist()
        np.testing.assert_allclose(predictions.scored_probability, rows[range(len(rows)), scored], rtol=2e-3)
        np.testing.assert_allclose(predictions.entropy, torch.special.entr(rows).sum(-1), atol=1e-3)
    assert len(got[3]) == 0


def test_a_snapshot_brings_back_tokens_length_and_state(served, own):
    def decode(canvas):
        canvas.state["tried"] = [1]
        canvas.commit((yield Predict([0, 1])))
        saved, tokens = canvas.snapshot(), canvas.tokens
        for _ in range(2):
            canvas.state["tried"].append(2)
            canvas.grow(3, at=1)
            assert canvas.tokens.tolist() == [tokens[0], *[MASK] * 3, *tokens[1:]]
            canvas.commit((yield Predict(canvas.masks())))
            canvas.restore(saved)
            assert (canvas.state, canvas.tokens.tolist()) == ({"tried": [1]}, tokens.tolist())
        canvas.write(canvas.masks(), 50 + canvas.step)

    result = served.generate(Raw(PROMPT), **own(decode))
    assert result.canvas_ids[2:] == [53] * 4 and result.stats["generated_tokens"] == 6


@pytest.mark.parametrize(("max_tokens", "length"), [(None, 40), (15, 15)])
def test_a_canvas_grows_up_to_the_servers_limit_and_the_reply_to_max_tokens(served, own, max_tokens, length):
    def decode(canvas):
        while len(canvas.masks()):
            canvas.commit((yield Predict(canvas.masks())))
            canvas.settle()
            canvas.grow(min(6, canvas.max_length - len(canvas)))

    result = served.generate(Raw(PROMPT), **own(decode, max_tokens=max_tokens, top_logprobs=1))
    assert (len(result.token_ids), len(result.logprobs), result.finish_reason) == (length, length, "length")
    assert result.trace[0]["length"] == 12
    drawn = TerminalCanvas()
    for record in result.trace:
        drawn.apply(record)
    assert drawn.passes == result.stats["forward_passes"] == -(-length // 6)


def test_a_settled_end_token_ends_the_reply_at_once(served, own):
    def decode(canvas):
        yield Predict([])
        canvas.write([0, 1], [40, EOS])
        canvas.settle()
        yield from endless(canvas)

    result = served.generate(Raw(PROMPT), **own(decode, ignore_eos=False))
    assert (result.token_ids, result.finish_reason, result.stats["forward_passes"]) == ([40], "stop", 1)


@settings(max_examples=15)
@given(seed=st.integers(0, 2**32), stop=st.sampled_from([[], ["IJ"]]))
def test_streamed_text_is_never_taken_back_whatever_a_sampler_tries(served, own, seed, stop):
    def decode(canvas):
        random, saved = canvas.random, canvas.snapshot()
        for _ in range(25):
            yield Predict([0])
            at, ids = int(random.integers(len(canvas))), random.integers(40, 43, 3)
            actions = [
                *[(canvas.write, canvas.masks()[:3], ids[0])] * 2,
                *[(canvas.write, at, ids[1]), (canvas.remask, at), (canvas.settle, at), (canvas.settle,)],
                *[(canvas.grow, 1, at), (canvas.restore, saved)],
            ]
            action, *arguments = actions[random.integers(len(actions))]
            saved = canvas.snapshot() if random.random() < 0.3 else saved
            try:
                action(*arguments)
            except ValueError as error:
                assert "settled" in str(error)
        canvas.write(canvas.masks(), 43)

    *events, result = served.stream(Raw(PROMPT), **own(decode, seed=seed, stop=stop, trace=False))
    whole = served.config.tokenizer.decode(result.canvas_ids)
    assert "".join(each.text for each in events if isinstance(each, Delta)) == result.text
    assert result.text == (whole.partition(stop[0])[0] if stop else whole)


def test_prophet_does_not_take_sure_padding_for_a_sure_answer():
    with Engine(plugins=SAMPLERS, device="cpu") as demo:
        result = demo.generate("Tom has 12 apples. He buys 30 more. How many does he have now?", algorithm="prophet")
    assert result.text.endswith("is 42.") and 1 < result.stats["forward_passes"] < 16


def test_wino_streams_block_by_block(served):
    events = served.stream(Raw(PROMPT), **CANVAS | WINO, allowed_token_ids=range(40, 60))
    assert [len(each.text) for each in events if isinstance(each, Delta)] == [8, 6]


def test_sampling_settings_reach_the_predictions(served):
    def tokens(**fields):
        return served.generate(Raw(PROMPT), **CANVAS | WINO | fields).token_ids

    assert tokens(temperature=2) == tokens(temperature=2) != tokens(temperature=2, seed=4)
    assert tokens(temperature=2, top_k=1) == tokens()
    assert len(tokens(logit_bias={EOS: 100}, ignore_eos=False, min_tokens=5)) == 5
    assert tokens(logit_bias={65: 100}) == [65] * 14 and tokens(repetition_penalty=5) != tokens()


def endless(canvas):
    while True:
        yield Predict([0])


def spinning(canvas):
    yield Predict([0])
    while True:
        try:  # noqa: SIM105
            canvas.masks()
        except Exception:
            pass


def after_a_pass(action):
    def decode(canvas):
        canvas.commit((yield Predict([0])))
        canvas.settle()
        if (query := action(canvas)) is not None:
            yield query

    return decode


@pytest.mark.parametrize(
    ("decode", "reason"),
    [
        (endless, "has not finished after 96 passes"),
        (spinning, "0.5 s without yielding"),
        (lambda canvas: (yield 1 / 0), "ZeroDivisionError"),
        (lambda canvas: (yield from ()), "returned before its first pass"),
        (after_a_pass(lambda canvas: sys.exit(3)), "SystemExit"),
        (after_a_pass(lambda canvas: None), "returned with a mask at position 1"),
        (after_a_pass(lambda canvas: canvas.remask([0])), "position 0 is settled"),
        (after_a_pass(lambda canvas: canvas.grow(35)), "max_length is 40"),
        (after_a_pass(lambda canvas: canvas.write(1, 264)), "tokens must be from 0 to 263"),
        (after_a_pass(lambda canvas: canvas.write(1, MASK)), "use remask"),
        (after_a_pass(lambda canvas: canvas.remask(canvas.tokens == 0)), "must be integers"),
        (after_a_pass(lambda canvas: 3), "must yield a Predict"),
        (after_a_pass(lambda canvas: Predict([-1])), "positions must be from 0 to 5"),
        (after_a_pass(lambda canvas: Predict([1], tokens=[1])), "the canvas has 6"),
        (after_a_pass(lambda canvas: Shadow(range(4, 7))), "within the canvas"),
        (after_a_pass(lambda canvas: [Shadow(range(2))] * 2), "only one Shadow"),
        (after_a_pass(lambda canvas: Predict([1] * 1025)), "room for 1025 tokens"),
    ],
)
def test_a_faulty_sampler_fails_alone_with_the_cause(served, own, decode, reason, monkeypatch):
    if decode is spinning:
        if sys.gettrace():
            pytest.skip("the time limit is off under a debugger or coverage")
        monkeypatch.setattr(plugin_sampler, "SECONDS_BETWEEN_PASSES", 0.5)
    jobs = [job_of(served, PROMPT, fields) for fields in (own(decode), CANVAS | WINO | {"gen_length": 4})]
    with pytest.raises(GenerationError, match=f"sampler own .*{reason}") as raised:
        served.run(jobs)
    assert [(each.status, each.too_large) for each in raised.value.results] == [("failed", False), ("ok", False)]


@pytest.mark.parametrize(
    ("prompt", "fields", "param"),
    [
        *(("hi", {name: value}, name) for name, value in (("max_tries", 2), ("best_of", 2), ("cfg_scale", 1))),
        *(("hi", {name: value}, name) for name, value in (("remask_method", "random"), ("unmask_policy", "margin"))),
        *(("hi", {name: value}, name) for name, value in (("llada_fast_mode", "dual_cache"), ("bad_words", ["a"]))),
        ("hi", {"guided_choice": ["a", "b"]}, "algorithm"),
        ("hi", {"plugin_options": {"eta": 0}}, "plugin_options"),
        (Raw("a", "b"), {"max_tokens": 8}, "suffix"),
        (Raw("a", canvas=["b", {"masks": 2}]), {}, "canvas"),
    ],
)
def test_what_cannot_work_with_a_sampler_is_refused(served, prompt, fields, param):
    with pytest.raises(RequestError) as raised:
        served.generate(prompt, algorithm="wino", **fields)
    assert raised.value.param == param


def test_a_sampler_can_be_the_default_beside_scoring_and_plain_diffusion(family_checkpoint):
    options = {"plugins": SAMPLERS, "algorithm": "wino", "device": "cpu"}
    with Engine(family_checkpoint("llada"), **options, plugin_options={"draft_threshold": 0}) as engine:
        drafted, usual = (
            engine.generate(Raw("a", "b"), gen_length=5, ignore_eos=True, **fields).stats
            for fields in ({}, {"algorithm": "diffusion"})
        )
        assert (drafted["algorithm"], drafted["forward_passes"], usual["forward_passes"]) == ("wino", 1, 5)
        assert engine.loglikelihood([("a", "b")])[0].loglikelihood < 0
    with pytest.raises(UsageError, match="does not take speculate"):
        Engine(family_checkpoint("llada"), **options, speculate=2)
    with pytest.raises(UsageError, match="needs a bidirectional model"):
        Engine(family_checkpoint("sdar"), **options)


def test_a_sampler_takes_a_named_adapter_and_no_named_critic(checkpoint, tmp_path):
    adapter, options = write_lora(checkpoint, tmp_path, seed=1), {"plugins": SAMPLERS, "device": "cpu"}
    with Engine(checkpoint, adapter_path=adapter, **options) as merged:
        expected = merged.generate(Raw(PROMPT), **CANVAS | WINO).canvas_ids
    with Engine(checkpoint, lora_modules={"mine": adapter}, critics={"a": checkpoint / "critic"}, **options) as engine:
        base, adapted = engine.run([job_of(engine, PROMPT, CANVAS | WINO | each) for each in ({}, {"model": "mine"})])
        assert adapted.canvas_ids == expected != base.canvas_ids
        with pytest.raises(RequestError, match="does not take critic"):
            engine.generate(Raw(PROMPT), **WINO, critic="a")


@pytest.mark.slow
def test_a_masked_lm_runs_samplers_without_a_shadow(tmp_path):
    from tests.backends.test_masked_lm import write_model

    write_model(tmp_path)
    with Engine(tmp_path, plugins=SAMPLERS, device="cpu", gen_length=6) as engine:
        usual, sampled = (
            engine.generate(Raw([5, 6]), ignore_eos=True, **fields).canvas_ids
            for fields in ({}, {"algorithm": "prophet", "plugin_options": {"gaps": [99] * 3}})
        )
        assert sampled == usual
        with pytest.raises(GenerationError, match="cannot compute a Shadow"):
            engine.generate(Raw([5, 6]), algorithm="wino")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize("batch_tokens", [96, 1024])  # The long prompt's passes get no graph from the first.
def test_a_gpu_gives_the_cpus_canvases_and_compiles_nothing(
    engines, family_checkpoint, family, batch_tokens, monkeypatch
):
    import triton

    options = {"actor_forward_dtype": "float32", "kernels": "triton", "max_batch_tokens": batch_tokens}
    requests = [(prompt, CANVAS | fields) for prompt in (PROMPT, LONG_PROMPT) for fields in (WINO, REMDM, PROPHET)]
    requests += [(LONG_PROMPT, CANVAS | WINO | {"gen_length": 40, "block_length": 32})]
    requests += [(PROMPT, CANVAS | {"remask_method": "actor_only", "llada_fast_mode": "full_window"})]
    with Engine(family_checkpoint(family), plugins=SAMPLERS, max_batch_size=8, **options) as tuned:
        compiled = []
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
        got, expected = (each.run([job_of(each, *one) for one in requests]) for each in (tuned, engines[family]))
    assert [each.canvas_ids for each in got] == [each.canvas_ids for each in expected] and not compiled
