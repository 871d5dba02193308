"""`unmask_policy: critic`: the gate's scores decide the commits."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server import Engine
from acdir_server.errors import GenerationError, RequestError, UsageError
from acdir_server.planner import Raw
from tests.engine.full_critic import FAMILIES, MOSTLY_QUICK, UNSHRUNK, fitted, mixed_settings, write_full_critic
from tests.engine.naive import canvases, uncached_logits
from tests.engine.strategies import job_of, prompts
from tests.tiny import EOS, EOT, MASK

PROMPT = [10, 20, 30, 40, 50]
GATED = {"unmask_policy": "critic", "confidence_threshold": 0.5, "trace": True}
PLAIN = GATED | {"gen_length": 11, "block_length": 4, "block_steps": 4, "ignore_eos": True, "temperature": 0}


def decisions(result):
    return [[(each["position"], each["token_id"]) for each in record["commits"]] for record in result.trace]


@pytest.mark.parametrize("family", MOSTLY_QUICK)
def test_a_step_commits_the_best_score_and_all_that_reach_the_threshold(critic_engine, family):
    for mode in critic_engine(family).config.card.fast_modes:
        engine = critic_engine(family)
        result = engine.generate(Raw(PROMPT), **fitted(engine, PLAIN | {"llada_fast_mode": mode}))
        lead, gated = result.trace[0]["canvas"].get("block_offset", 0), engine.models.rules["count_set"].gated
        for (record, canvas), (block, scores) in zip(canvases(result), gated, strict=True):
            start = max(record["block"] * 4 - lead, 0)
            by_position = {start + at: scores[0, at].item() for at in block.is_open[0].nonzero()[:, 0].tolist()}
            expected = {at: own for at, own in by_position.items() if own >= 0.5 or own == max(by_position.values())}
            assert {each["position"]: each["score"] for each in record["commits"]} == expected
            if mode == "full_window":
                assert_shows_the_block(
                    engine, block, canvas, range(start, min(record["block"] * 4 - lead + 4, len(canvas)))
                )
        assert MASK not in result.canvas_ids


def assert_shows_the_block(engine, block, canvas, positions):
    own = uncached_logits(engine, PROMPT + canvas, 4)[len(PROMPT) :].softmax(-1)
    candidates, present = own.index_fill(1, torch.tensor([MASK]), 0).argmax(-1).tolist(), block.present[0]
    tokens = [candidates[at] if canvas[at] == MASK else canvas[at] for at in positions]
    assert block.is_open[0, present].tolist() == [canvas[at] == MASK for at in positions]
    assert torch.equal(block.embedding[0, present], engine.models.actor.embed(torch.tensor(tokens)))
    assert block.probability[0, present].tolist() == pytest.approx(own[positions, tokens].tolist(), abs=1e-3)


def assert_batch_and_drafts_change_nothing(engine, batch):
    requests = [(prompt, fitted(engine, own | GATED)) for prompt, own in batch]
    together = engine.run([job_of(engine, *each) for each in requests])
    alone = [engine.run([job_of(engine, prompt, own | {"speculate": 0})])[0] for prompt, own in requests]
    assert list(map(decisions, together)) == list(map(decisions, alone))


@settings(max_examples=4, phases=UNSHRUNK)
@given(st.lists(st.tuples(prompts, mixed_settings), min_size=2, max_size=3))
def test_the_batch_and_drafts_change_no_commit(critic_engine, batch):
    assert_batch_and_drafts_change_nothing(critic_engine("llada"), batch)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "bert"])
@settings(max_examples=5, phases=UNSHRUNK)
@given(st.lists(st.tuples(prompts, mixed_settings), min_size=2, max_size=3))
def test_the_same_in_every_family(critic_engine, family, batch):
    assert_batch_and_drafts_change_nothing(critic_engine(family), batch)


@pytest.mark.parametrize(("family", "mode"), [("llada", "dual_cache"), ("sdar", "full_window")])
def test_accepted_drafts_have_the_same_scores(critic_engine, family, mode):
    request = PLAIN | {"fast_mode": mode, "block_length": 8, "block_steps": 8, "confidence_threshold": 1}
    request |= {"logit_bias": {65: 14}, "max_tries": 2, "retry": "backtrack"}
    drafted, plain = (critic_engine(family).generate(Raw(PROMPT), **request, speculate=count) for count in (3, 0))
    assert decisions(drafted) == decisions(plain) and drafted.stats["accepted_length"] > 1
    got, expected = ([each["score"] for step in own.trace for each in step["commits"]] for own in (drafted, plain))
    assert got == pytest.approx(expected, abs=1e-4)


def test_end_tokens_come_last_under_confidence_eos_eot_inf(critic_engine):
    request = PLAIN | {"gen_length": 8, "block_length": 8, "logit_bias": {EOS: 4, EOT: 4}, "confidence_threshold": 0.01}

    def ends_of_first_step(**more):
        first = decisions(critic_engine("llada").generate(Raw(PROMPT), **request, **more))[0]
        return {token in (EOS, EOT) for _, token in first}

    assert (ends_of_first_step(), ends_of_first_step(confidence_eos_eot_inf=True)) == ({True, False}, {False})


def test_a_score_that_is_not_finite_fails_only_its_request(critic_engine, monkeypatch):
    engine = critic_engine("llada")
    rule = engine.models.rules["count_set"]
    monkeypatch.setattr(rule, "judge_candidates", lambda block: block.probability * math.nan)
    with pytest.raises(GenerationError, match="NaN") as failure:
        engine.run([job_of(engine, PROMPT, PLAIN | {"unmask_policy": name}) for name in ("critic", "threshold")])
    assert [result.status for result in failure.value.results] == ["failed", "ok"]


def test_without_a_gate_the_policy_is_refused(engine, checkpoint):
    with pytest.raises(RequestError, match="needs a critic with a gate") as refusal:
        engine.generate("hi", unmask_policy="critic")
    assert refusal.value.param == "unmask_policy"
    with pytest.raises(UsageError, match="needs a critic with a gate"):
        Engine(checkpoint, unmask_policy="critic", device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llada", "dream", "sdar"])
def test_graphs_commit_as_the_cpu_does_and_nothing_is_compiled_or_captured(family_checkpoint, family, tmp_path):
    import triton

    actor, compiled = family_checkpoint(family), []
    critic = {"critic_ckpt_path": write_full_critic(actor, tmp_path, accept_score=1.0), "remask_method": "actor_only"}
    tuning = {"actor_forward_dtype": "float32", "kernels": "triton", "max_batch_tokens": 512, "max_batch_size": 8}
    requests = [PLAIN | {"block_length": width, "gen_length": width + 8} for width in (4, 32, 40, 96, 100)]
    requests.append(PLAIN | {"remask_method": "count_set", "max_tries": 3, "retry": "backtrack"})
    with Engine(actor, **critic, device="cpu") as plain, Engine(actor, **critic, **tuning) as tuned:

        def run(engine, batch):
            return list(map(decisions, engine.run([job_of(engine, PROMPT, each) for each in batch])))

        expected = run(plain, requests)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
            patch.setattr(torch.cuda, "CUDAGraph", None)
            assert run(tuned, requests) == expected
            with pytest.MonkeyPatch.context() as without:
                without.setattr(tuned.engine_thread.core.runner.graphs, "_graphs", {})
                assert run(tuned, requests) == expected
            patch.setattr("acdir_server.engine.model_runner.runner.upload", None)  # Only work outside a graph calls it.
            assert run(tuned, requests[:3]) == expected[:3]
    assert not compiled


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["llada-8b", "sdar-8b"])
def test_gate_and_judge_are_batch_invariant_in_bfloat16_and_compile_nothing(tmp_path, shape):
    import triton

    from tests.engine.test_invariance import mixed_requests, random_engine

    def outcome(result):
        return [(record["commits"], record.get("answer_score"), record.get("banned")) for record in result.trace]

    retried, compiled = {"max_tries": 3, "retry": "backtrack", "confidence_threshold": 0.01}, []
    requests = [(prompt, own | GATED | retried) for prompt, own in mixed_requests(shape, 40)]
    critic = {"judge_layers": 1, "gate_layers": 1, "answer_layers": 0, "accept_score": 1.0}
    with random_engine(tmp_path, shape, 3, critic, max_memory_gib=9) as engine, pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
        alone = [engine.run([job_of(engine, *request)])[0] for request in requests]
        together = engine.run([job_of(engine, *request) for request in requests])
    assert list(map(outcome, together)) == list(map(outcome, alone))
    assert {result.stats["tries"] for result in alone} == {3} and not compiled
