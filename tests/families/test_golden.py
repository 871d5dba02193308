"""The official samplers of Dream, SDAR and LLaDA2 on tiny checkpoints, token for token, on every device here."""

import json

import pytest
import torch
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.kernels.sampling import Draw

from acdir_server import Engine
from acdir_server.decoding.schedule import dream_shares
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.test_golden import FAST_MODES, PLACES

# docs/families.md names these as not implemented.
LEFT_OUT = {"origin-one-step", "origin-replay", "threshold", "threshold-quota", "2.0-steps-cut-to-gen-length"}


def dream_settings(given):
    policies = {"maskgit_plus": "confidence", "topk_margin": "margin", "confidence_threshold": "threshold"}
    return {
        **{name: given[name] for name in ("steps", "block_length", "top_p", "top_k")},
        "unmask_policy": policies.get(given["alg"], given["alg"]),
        "confidence_threshold": given["threshold"],
        "llada_fast_mode": FAST_MODES[given["cache"]],
    }


def sdar_settings(given):
    policies = {"low_confidence_static": "confidence", "low_confidence_dynamic": "threshold"}
    return {
        "block_length": given["block_length"],
        "block_steps": given["denoising_steps"],
        "unmask_policy": policies.get(given["strategy"], given["strategy"]),
        "confidence_threshold": given["confidence_threshold"],
        "entropy_bound": given["eb_threshold"],
    }


def llada2_settings(given):
    return {
        "block_length": given["block_length"],
        "block_steps": given.get("steps") or given["block_length"] // given["num_to_transfer"],
        "confidence_threshold": given["threshold"],
        "edit_threshold": given.get("editing_threshold"),
        "max_edit_passes": given.get("max_post_steps"),
    }


FAMILIES = {"dream": (dream_settings, 19), "sdar": (sdar_settings, 16), "llada2": (llada2_settings, 15)}


def read_golden(shared, family):
    return json.loads((shared / family / "golden.json").read_text())


def job_of(engine, family, case, **extra):
    settings = {name: value for name, value in FAMILIES[family][0](case["settings"]).items() if value is not None}
    request = RequestSettings(**settings, gen_length=case["settings"]["gen_length"], trace=True, **extra)
    return engine.planner.jobs([case["messages"] or Raw(case["prompt_text"])], request)[0]


def check_canvas(result, case):
    steps = {commit["position"]: step["pass"] for step in result.trace for commit in step["commits"]}
    edits = [
        [step["pass"], edit["position"], edit["previous_token_id"], edit["token_id"]]
        for step in result.trace
        for edit in step.get("edits", ())
    ]
    assert result.canvas_ids[: len(case["output_ids"])] == case["output_ids"], case["name"]
    assert [steps[position] for position in range(len(case["output_ids"]))] == case["commit_step"], case["name"]
    assert edits == case.get("edits", []), case["name"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_case_matches_alone_and_all_at_once(shared, family, place):
    cases = [case for case in read_golden(shared, family)["cases"] if case["name"] not in LEFT_OUT]
    assert len(cases) == FAMILIES[family][1]
    options = {"actor_forward_dtype": "float32", "max_batch_size": 64, "max_model_len": 512, "max_batch_tokens": 512}
    with Engine(shared / family / f"tiny-{family}", **options, **place) as engine:
        for together in (False, True):
            # Dream's sampler never stops early. The others' stop after the block that holds an end token.
            jobs = [job_of(engine, family, case) for case in cases]
            jobs += [job_of(engine, family, case, ignore_eos=True) for case in cases if family == "dream"]
            results = engine.run(jobs) if together else [engine.run([job])[0] for job in jobs]
            for case, cut, whole in zip(cases, results[: len(cases)], results[-len(cases) :], strict=True):
                answer = case["output_ids"][: case["settings"]["gen_length"]][: case["stop_index"]]
                assert list(cut.job.prompt.ids) == case["prompt_ids"], case["name"]
                assert (cut.token_ids, cut.text) == (answer, case["text"]), case["name"]
                assert cut.finish_reason == case["finish_reason"], case["name"]
                check_canvas(whole, case)
                steps = case["reference_forwards" if family == "llada2" else "effective_steps"]
                assert whole.stats["forward_passes"] == steps, case["name"]
        load = engine.worker.load()
        assert load.graph_passes == (load.passes if engine.models.kernels.name == "triton" else 0)


def test_dreams_shares(shared):
    for entry in read_golden(shared, "dream")["schedules"]:
        assert list(dream_shares(entry["gen_length"], entry["steps"])) == list(filter(None, entry["commits"]))


def test_dreams_confidences_after_temperature_and_filters(shared):
    golden, kernels = read_golden(shared, "dream"), PlainKernels()
    logits, mask = (
        torch.tensor([row for entry in golden["logits"] for row in entry["logits"]]),
        golden["special_ids"]["mask"],
    )
    zeros = torch.zeros(len(logits), dtype=torch.int32)
    for entry in golden["filters"]:
        temperature, top_k, top_p = zeros + float(entry["temperature"] or 1), entry["top_k"] or 0, entry["top_p"] or 1.0
        by_count = kernels.sampling_floor(logits, temperature, zeros + top_k, zeros + 1.0, mask)
        floor = by_count.maximum(kernels.sampling_floor(logits, temperature, zeros, zeros + top_p, mask))
        draw = Draw(temperature, zeros, floor, zeros, zeros, mask, (), sampled=False)
        _, entropy, top, _, second, _ = kernels.distribution(logits, draw, zeros).unbind(1)
        for name, got in {"top_probability": top, "topk_margin": top - second, "entropy": -entropy}.items():
            torch.testing.assert_close(got, torch.tensor(entry[name]), atol=1e-4, rtol=0)
