"""The official samplers' outputs on a tiny LLaDA, token for token, on every device that is here."""

from contextlib import contextmanager

import pytest
import torch

from acdir_server import Engine
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.golden.checkpoints import (
    ADAPTER,
    expected_reply,
    plain_tokenizer,
    read_cases,
    write_adapter,
    write_checkpoint,
)
from tests.padded import padded_forward

FAST_MODES = {"none": "full_window", "prefix": "block_cache", "dual": "dual_cache"}
PLACES = [
    pytest.param({"device": "cpu"}, id="cpu"),
    pytest.param({"device": "cuda", "kernels": "triton"}, id="triton", marks=pytest.mark.gpu),
    pytest.param({"device": "cuda", "kernels": "torch"}, id="cuda-plain", marks=pytest.mark.gpu),
]


@contextmanager
def golden_engines(tmp_path_factory, **options):
    """Yield an engine without the adapter and one with it, by the name of the adapter."""
    options |= {"actor_forward_dtype": "float32", "max_batch_size": 64}
    base = write_checkpoint(tmp_path_factory.mktemp("llada"), "llada")
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"))
    with Engine(base, **options) as plain, Engine(base, adapter_path=adapter, **options) as adapted:
        yield {None: plain, ADAPTER: adapted}


@pytest.fixture(scope="module", params=PLACES)
def engines(request, tmp_path_factory):
    with golden_engines(tmp_path_factory, **request.param) as loaded:
        yield loaded


def settings_of(case):
    given = case["settings"]
    names = ("steps", "gen_length", "block_length", "cfg_scale", "logits_eos_inf", "confidence_eos_eot_inf")
    settings = {name: given[name] for name in names} | {"llada_fast_mode": FAST_MODES[given["cache"]]}
    if given["threshold"] is not None:
        settings |= {"unmask_policy": "threshold", "confidence_threshold": given["threshold"]}
    return settings


def prompt_of(case):
    """Return the chat or text of a case from the full data, or the ids of a case from tests/golden."""
    return case.get("messages") or Raw(case.get("prompt_text", case["prompt_ids"]))


def job_of(engine, case, **extra):
    return engine.planner.jobs([prompt_of(case)], RequestSettings(**settings_of(case), **extra))[0]


def check_reply(result, family, case):
    ids, finish_reason = expected_reply(family, case)
    assert list(result.job.prompt.ids) == case["prompt_ids"], case["name"]
    assert (result.token_ids, result.finish_reason) == (ids, finish_reason), case["name"]
    assert result.text == plain_tokenizer(family).decode(ids), case["name"]


@pytest.mark.parametrize("together", [pytest.param(False, marks=pytest.mark.slow), True], ids=["alone", "all-at-once"])
def test_every_case_matches(engines, together):
    every_case = read_cases("llada")
    assert len(every_case) == 32 and {case["adapter"] for case in every_case} == engines.keys()
    for adapter, engine in engines.items():
        cases = [case for case in every_case if case["adapter"] == adapter]
        jobs = [job_of(engine, case, ignore_eos=whole, trace=True) for case in cases for whole in (False, True)]
        if together:
            results = engine.run(jobs)
        else:
            results = []
            for cut_job, whole_job in zip(jobs[::2], jobs[1::2], strict=True):
                (cut,) = engine.run([cut_job])
                # A reply without an end token has filled the whole canvas, so one run serves for both.
                results += [cut, cut if cut.finish_reason == "length" else engine.run([whole_job])[0]]
        for case, cut, whole in zip(cases, results[::2], results[1::2], strict=True):
            steps = {commit["position"]: step["pass"] for step in whole.trace for commit in step["commits"]}
            assert list(whole.job.prompt.ids) == case["prompt_ids"], case["name"]
            assert whole.canvas_ids == case["output_ids"], case["name"]
            assert [steps[position] for position in range(len(steps))] == case["commit_step"], case["name"]
            assert whole.stats["forward_passes"] == case["passes"], case["name"]
            check_reply(cut, "llada", case)
        load = engine.engine_thread.load()
        assert load.graph_passes == (load.passes if engine.models.kernels.name == "triton" else 0)


def test_reference_logits(engines, golden):
    for entry in golden["logits"]:
        models = engines[entry["adapter"]].models
        model, ids = models.actor, torch.tensor([entry["input_ids"]], device=models.device)
        logits = model.head(padded_forward(model, ids).features)[0, entry["positions"]]
        torch.testing.assert_close(logits.cpu(), torch.tensor(entry["logits"]), atol=2e-3, rtol=0)
