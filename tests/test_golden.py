"""The official samplers' outputs on a tiny checkpoint, token for token, on every device that is here."""

import pytest
import torch
from acdir_server.networks.padded import padded_forward

from acdir_server import Engine
from acdir_server.settings import RequestSettings

FAST_MODES = {"none": "full_window", "prefix": "block_cache", "dual": "dual_cache"}
PLACES = [
    pytest.param({"device": "cpu"}, id="cpu"),
    pytest.param({"device": "cuda", "kernels": "triton"}, id="triton", marks=pytest.mark.gpu),
    pytest.param({"device": "cuda", "kernels": "torch"}, id="cuda-plain", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", params=PLACES)
def engines(request, shared, tiny_llada):
    """By the name of the adapter."""
    options = {"actor_forward_dtype": "float32", "max_batch_size": 64, **request.param}
    adapter = shared / "llada" / "tiny-llada-lora"
    with Engine(tiny_llada, **options) as plain, Engine(tiny_llada, adapter_path=adapter, **options) as adapted:
        yield {None: plain, adapter.name: adapted}


def settings_of(case):
    given = case["settings"]
    names = ("steps", "gen_length", "block_length", "cfg_scale", "logits_eos_inf", "confidence_eos_eot_inf")
    settings = {name: given[name] for name in names} | {"llada_fast_mode": FAST_MODES[given["cache"]]}
    if given["threshold"] is not None:
        settings |= {"unmask_policy": "threshold", "confidence_threshold": given["threshold"]}
    return settings


def job_of(engine, case, **extra):
    return engine.planner.jobs([case["messages"]], RequestSettings(**settings_of(case), **extra))[0]


@pytest.mark.parametrize("together", [False, True], ids=["alone", "all-at-once"])
def test_every_case_matches(engines, golden, together):
    assert len(golden["cases"]) == 32
    for adapter, engine in engines.items():
        cases = [case for case in golden["cases"] if case["adapter"] == adapter]
        jobs = [job_of(engine, case, ignore_eos=whole, trace=True) for case in cases for whole in (True, False)]
        results = engine.run(jobs) if together else [engine.run([job])[0] for job in jobs]
        for case, whole, cut in zip(cases, results[::2], results[1::2], strict=True):
            steps = {commit["position"]: step["pass"] for step in whole.trace for commit in step["commits"]}
            assert list(whole.job.prompt.ids) == case["prompt_ids"], case["name"]
            assert whole.canvas_ids == case["output_ids"], case["name"]
            assert [steps[position] for position in range(len(steps))] == case["commit_step"], case["name"]
            assert whole.stats["forward_passes"] == case["effective_steps"], case["name"]
            assert cut.text == case["text"], case["name"]
            assert cut.finish_reason == case["finish_reason"], case["name"]
            assert cut.token_ids == case["output_ids"][: case["stop_index"]], case["name"]
        load = engine.worker.load()
        assert load.graph_passes == (load.passes if engine.models.kernels.name == "triton" else 0)


def test_reference_logits(engines, golden):
    for entry in golden["logits"]:
        models = engines[entry["adapter"]].models
        model, ids = models.actor.model, torch.tensor([entry["input_ids"]], device=models.device)
        logits = model.head(padded_forward(model, ids).features)[0, entry["positions"]]
        torch.testing.assert_close(logits.cpu(), torch.tensor(entry["logits"]), atol=2e-3, rtol=0)
