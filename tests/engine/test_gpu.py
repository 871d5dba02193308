"""The tuned path on a GPU against the plain path on the CPU."""

import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server import Engine
from acdir_server.bench.suite import with_default_model
from acdir_server.engine.loading.budget import GIB
from acdir_server.options import EngineOptions
from acdir_server.planner import Raw
from tests.engine.strategies import job_of, requests
from tests.engine.test_invariance import random_engine
from tests.engine.test_plugins import EXAMPLES

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def tuned(checkpoint):
    options = {"actor_forward_dtype": "float32", "kernels": "triton", "max_batch_tokens": 96, "max_batch_size": 8}
    options |= {"plugins": EXAMPLES}
    with Engine(checkpoint, critic_ckpt_path=checkpoint / "critic", **options) as engine:
        yield engine


@settings(max_examples=25)
@given(batch=st.lists(requests, min_size=1, max_size=6))
def test_answers_equal_the_cpus_and_nothing_is_compiled_or_captured(engine, tuned, batch):
    import triton

    compiled = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
        patch.setattr(torch.cuda, "CUDAGraph", None)
        got, expected = (each.run([job_of(each, *request) for request in batch]) for each in (tuned, engine))
    assert [result.canvas_ids for result in got] == [result.canvas_ids for result in expected]
    assert [result.stats["remask_count"] for result in got] == [result.stats["remask_count"] for result in expected]
    assert not compiled


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_launching_a_pass_never_waits_for_the_device(tuned, monkeypatch):
    runner = tuned.engine_thread.core.runner
    launch = runner.launch

    def strict_launch(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(runner, "launch", strict_launch)
    request = {"gen_length": 8, "temperature": 1, "top_p": 0.9, "top_k": 9, "top_logprobs": 2, "logit_bias": {3: 1}}
    request |= {"cfg_scale": 1, "logits_eos_inf": True, "unmask_policy": "random", "force_remask_window": 0}
    for method in ("count_set", "low_confidence", "random"):
        assert tuned.generate("hello", remask_method=method, ignore_eos=True, **request).stats["policy_decisions"]
        assert tuned.generate("hello", remask_method=method, ignore_eos=True, gen_length=8).stats["policy_decisions"]


@pytest.mark.parametrize("method", ["count_set", "low_confidence", "random"])
def test_usual_requests_run_wholly_from_graphs(engine, tuned, method, monkeypatch):
    request = {"gen_length": 80, "force_remask_window": 3, "remask_method": method, "ignore_eos": True}
    request |= {"llada_fast_mode": "dual_cache", "temperature": 0.8, "top_p": 0.9, "top_k": 30, "seed": 4}
    request |= {"count_logit_bias": "0,9,9", "max_total_remask_per_sample": 70}
    expected = engine.generate("hello", **request)
    monkeypatch.setattr("acdir_server.engine.model_runner.runner.upload", None)
    assert tuned.generate("hello", **request).canvas_ids == expected.canvas_ids
    assert expected.stats["remask_count"]


def test_every_policy_and_a_capturable_plug_in_run_wholly_from_graphs(checkpoint, tuned, monkeypatch):
    request = {"gen_length": 24, "remask_method": "second_thoughts", "max_total_remask_per_sample": 9, "seed": 1}
    requests = [request | {"unmask_policy": name, "entropy_bound": 4} for name in sorted(tuned.config.unmask_policies)]
    with Engine(checkpoint, plugins=EXAMPLES, device="cpu") as plain:
        expected = [plain.generate("hello", **each).canvas_ids for each in requests]
    monkeypatch.setattr("acdir_server.engine.model_runner.runner.upload", None)
    assert [tuned.generate("hello", **each).canvas_ids for each in requests] == expected


@pytest.mark.parametrize("family", ["dream", "sdar", "llada2"])
def test_each_family_checks_samples_shares_prefixes_and_scores_as_on_the_cpu(family_engine, family_checkpoint, family):
    folder, prompt = family_checkpoint(family), list(range(10, 90))
    request = {"gen_length": 14, "block_length": 4, "block_steps": 2, "force_remask_window": 3, "ignore_eos": True}
    request |= {"remask_method": "count_set", "count_logit_bias": "0,4,4", "max_total_remask_per_sample": 6, "n": 3}
    request |= {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "seed": 2}
    request |= {"dream": {"fast_mode": "dual_cache"}, "llada2": {"edit_threshold": 0.5}}.get(family, {})
    options = {"actor_forward_dtype": "float32", "kernels": "triton", "max_batch_tokens": 96, "max_batch_size": 8}
    with Engine(folder, critic_ckpt_path=folder / "critic", **options) as tuned:
        engines = (tuned, family_engine(family))
        got, expected = ([each.canvas_ids for each in one.generate_many([Raw(prompt)], **request)] for one in engines)
        assert got == expected
        items = [(prompt, [1, 2, 3, 4, 5]), (prompt, [7])]
        got, expected = ([each.loglikelihood for each in one.loglikelihood(items, cfg_scale=0.5)] for one in engines)
        assert got == pytest.approx(expected, abs=1e-2)


def test_drafts_run_in_graphs_and_change_nothing(engine, tuned):
    request = {"gen_length": 16, "block_length": 8, "block_steps": 8, "fast_mode": "dual_cache", "ignore_eos": True}
    request |= {"remask_method": "count_set", "unmask_policy": "sequential", "logit_bias": {65: 14}}
    request |= {"cache_refresh_blocks": 0, "max_total_remask_per_sample": 3}
    guessed = tuned.generate("hello", **request, speculate=3)
    assert guessed.canvas_ids == engine.generate("hello", **request).canvas_ids
    assert guessed.stats["accepted_length"] > 1


def test_running_out_of_memory_shrinks_the_batch(tuned, monkeypatch):
    actor = tuned.models.actor
    request = {"gen_length": 8, "remask_method": "actor_only", "logits_eos_inf": True}  # No graph holds its logits.
    expected = tuned.generate("hello", **request).text

    def greedy_for_memory(features):
        if len(features) > 8:
            torch.empty(2**44, device=features.device)
        return actor.head(features)

    monkeypatch.setattr(actor, "compute_logits", greedy_for_memory)
    results = tuned.generate_many(["hello"] * 6, **request)
    assert [result.text for result in results] == [expected] * 6


@pytest.mark.parametrize(("quantization", "gib"), [("int4", 8), ("int8", 12)])
def test_the_8b_shape_loads_and_runs_its_longest_pass_within_the_limit(quantization, gib):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    held, options = torch.cuda.memory_reserved(), EngineOptions(quantization=quantization)
    options = with_default_model(options, torch.device("cuda")).named() | {"max_memory_gib": gib + held / GIB}
    with Engine(**options) as engine:
        assert engine.engine_thread.core.capacity.cache_slots >= 1024
        engine.generate(Raw([65] * (4096 - 32)), gen_length=32, block_steps=2, cfg_scale=1)
    assert (torch.cuda.max_memory_reserved() - held) / GIB < gib - 0.8  # The CUDA context takes that.


def test_a_crowd_that_keeps_growing_stays_within_the_limit(tmp_path):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_reserved()
    with random_engine(tmp_path, "llada-8b", 3, max_memory_gib=9 + held / GIB) as engine:
        for crowd in range(9, 64, 2):
            engine.generate_many([Raw([65])] * crowd, gen_length=32, block_steps=2, ignore_eos=True)
    assert (torch.cuda.max_memory_reserved() - held) / GIB < 9 - 0.8
