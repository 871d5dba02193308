"""The engine against a naive sampler, and what must hold whatever the settings and the neighbours."""

import collections

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server.engine.stats_row import settings_row
from acdir_server.jobs import Delta, Result
from acdir_server.planner import Raw
from acdir_server.settings import STEPLESS_POLICIES
from tests.engine.naive import naive_canvas
from tests.engine.strategies import job_of, prompts, requests, schedules
from tests.padded import padded_forward
from tests.tiny import EOS, EOT, MASK


@settings(max_examples=25)
@given(st.lists(st.tuples(prompts, schedules, st.booleans()), min_size=1, max_size=4))
def test_a_batch_equals_the_naive_sampler(engine, batch):
    jobs = []
    for prompt, schedule, infill in batch:
        suffix = "the end" if infill and schedule["llada_fast_mode"] != "truncate_future" else None
        jobs.append(job_of(engine, prompt, schedule | {"ignore_eos": True}, suffix))
    for result in engine.run(jobs):
        prompt = result.job.prompt
        assert result.canvas_ids == naive_canvas(
            engine.models.actor, prompt.ids, result.job.settings, prompt.suffix_ids
        )


@settings(max_examples=25)
@given(st.lists(requests, min_size=2, max_size=5))
def test_any_mix_of_requests_keeps_every_promise(engine, batch):
    jobs = [job_of(engine, prompt, request | {"top_logprobs": 1}) for prompt, request in batch]
    events = list(engine.events(jobs))
    for result in (event for event in events if isinstance(event, Result)):
        job, row = result.job, result.stats
        deltas = [event for event in events if isinstance(event, Delta) and event.job is job]
        assert "".join(delta.text for delta in deltas) == result.text
        assert [each for delta in deltas for each in delta.logprobs] == result.logprobs
        assert [each.token_id for each in result.logprobs] == result.token_ids
        assert result.token_ids == result.canvas_ids[: row["completion_tokens"]]
        assert not {MASK, EOS, EOT} & set(result.token_ids)
        assert not any(stop in result.text for stop in job.settings.stop)
        assert row["completion_tokens"] <= (job.settings.max_tokens or row["gen_length"])

        blocks = -(-row["gen_length"] // row["block_length"])
        steps = row["gen_length"] if row["unmask_policy"] in STEPLESS_POLICIES else row["steps"]
        assert row["forward_passes"] <= steps + (row["policy_decisions"] > 0) * blocks + 2 * row["remask_count"]
        assert row["remask_count"] <= min(row["max_total_remask_per_sample"] or 999, 2 * row["unique_remask_count"])
        assert row["policy_decisions"] == row["count0_decisions"] + row["count1_decisions"] + row["count2_decisions"]
        beyond_two = row["remask_count"] - row["count1_decisions"] - 2 * row["count2_decisions"]
        assert 0 <= beyond_two <= row["count2_decisions"] * (row["max_remasks_per_step"] - 2)
        assert (
            row["remask_count"]
            == row["same_step_refill_count" if row["reforward_after_remask"] else "deferred_refill_count"]
        )
        assert row["remask_count"] == row["same_token_refill_count"] + row["effective_change_count"]

        # Sent again alone, from the settings in its row.
        again = engine.generate(Raw(job.prompt.ids), **{name: row[name] for name in settings_row(job.settings)})
        assert (again.canvas_ids, again.stats["forward_passes"]) == (result.canvas_ids, row["forward_passes"])


def test_no_block_after_the_end_is_decoded(engine, mode):
    request = {"gen_length": 64, "block_length": 8, "steps": 32, "llada_fast_mode": mode, "logit_bias": {EOT: 100}}
    result = engine.generate("hi", **request)
    assert (result.text, result.finish_reason, result.stats["completion_tokens"]) == ("", "stop", 0)
    assert result.stats["forward_passes"] <= 4
    assert engine.generate("hi", ignore_eos=True, **request).stats["forward_passes"] == 32


def test_the_mask_is_never_chosen(engine, mode):
    result = engine.generate(Raw([MASK, 5, MASK]), gen_length=9, steps=1, logit_bias={MASK: 100}, llada_fast_mode=mode)
    assert len(result.canvas_ids) == 9
    assert MASK not in result.canvas_ids


@pytest.mark.parametrize("request_fields", [{"temperature": 1.0}, {"unmask_policy": "random"}])
def test_a_seed_repeats_and_choice_i_uses_seed_plus_i(engine, request_fields):
    def canvases(**more):
        results = engine.generate_many(["hi"], gen_length=16, ignore_eos=True, **request_fields, **more)
        return [tuple(result.canvas_ids) for result in results]

    three = canvases(seed=7, n=3)
    assert len(set(three)) == 3
    assert canvases(seed=9) == three[2:]
    assert canvases() != canvases()


@pytest.mark.parametrize("limit", [{}, {"top_k": 3}, {"top_p": 0.5}])
def test_sampling_follows_the_softmax(engine, limit):
    model, draws = engine.models.actor, 800
    logits = model.head(padded_forward(model, torch.tensor([[5, 6, MASK]])).features)[0, -1]
    logits[MASK] = -torch.inf
    chances, order = (logits / 2).softmax(-1).sort(descending=True)
    kept = limit.get("top_k") or int((chances.cumsum(0) < limit.get("top_p", 2)).sum()) + 1
    expected = dict(zip(order[:kept].tolist(), (chances[:kept] / chances[:kept].sum()).tolist(), strict=True))
    results = engine.generate_many([Raw([5, 6])], gen_length=1, temperature=2, n=draws, seed=0, **limit)
    counts = collections.Counter(result.canvas_ids[0] for result in results)
    assert set(counts) <= set(expected)
    for token, chance in expected.items():
        assert abs(counts[token] - draws * chance) <= 4 * (draws * chance) ** 0.5 + 2


def test_logits_exist_for_few_rows_at_a_time_without_changing_anything(engine, monkeypatch):
    request = {"gen_length": 40, "block_length": 40, "steps": 3, "temperature": 1, "top_k": 5, "seed": 1, "n": 2}
    request |= {"logit_bias": {70: 6}, "top_logprobs": 2, "ignore_eos": True}
    whole = [result.canvas_ids for result in engine.generate_many(["hi"], **request)]
    actor, sizes = engine.models.actor, []
    monkeypatch.setattr(engine.models.kernels, "logits_at_once", 1)
    monkeypatch.setattr(actor, "compute_logits", lambda features: sizes.append(len(features)) or actor.head(features))
    assert [result.canvas_ids for result in engine.generate_many(["hi"], **request)] == whole
    assert max(sizes) == 16
