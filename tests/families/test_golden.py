"""The official samplers of Dream, SDAR and LLaDA2 on tiny checkpoints, token for token, on every device here."""

import json

import pytest
import torch
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.kernels.sampling import Draw
from safetensors.torch import load_file

from acdir_server import Engine
from acdir_server.decoding.schedule import dream_shares
from acdir_server.settings import RequestSettings
from tests.golden import checkpoints, extract
from tests.test_golden import FAST_MODES, PLACES, check_reply, prompt_of, settings_of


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
    given = settings_of(case) if family == "llada" else FAMILIES[family][0](case["settings"])
    settings = {name: value for name, value in given.items() if value is not None}
    request = RequestSettings(**settings | {"gen_length": case["settings"]["gen_length"]}, trace=True, **extra)
    return engine.planner.jobs([prompt_of(case)], request)[0]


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
@pytest.mark.parametrize("rounds", [[True], pytest.param([False, True], marks=pytest.mark.slow)], ids=["batch", "both"])
def test_every_case_matches_alone_and_all_at_once(tmp_path, family, place, rounds):
    cases = checkpoints.read_cases(family)
    assert len(cases) == FAMILIES[family][1]
    options = {"actor_forward_dtype": "float32", "max_batch_size": 64, "max_model_len": 512, "max_batch_tokens": 512}
    with Engine(checkpoints.write_checkpoint(tmp_path, family), **options, **place) as engine:
        for together in rounds:
            # Dream's sampler never stops early. The others' stop after the block that holds an end token.
            jobs = [job_of(engine, family, case) for case in cases]
            jobs += [job_of(engine, family, case, ignore_eos=True) for case in cases if family == "dream"]
            results = engine.run(jobs) if together else [engine.run([job])[0] for job in jobs]
            for case, cut, whole in zip(cases, results[: len(cases)], results[-len(cases) :], strict=True):
                check_reply(cut, family, case)
                check_canvas(whole, case)
                assert whole.stats["forward_passes"] == case["passes"], case["name"]
        load = engine.engine_thread.load()
        assert load.graph_passes == (load.passes if engine.models.kernels.name == "triton" else 0)


def test_the_stored_weights_and_cases_are_those_of_the_full_data(shared):
    for model in extract.MODELS:
        stored = load_file(checkpoints.FOLDER / f"{model}.safetensors")
        torch.testing.assert_close(stored, extract.read_weights(shared, model), atol=0, rtol=0)
    for stem, cases in extract.extract_cases(shared).items():
        assert checkpoints.read_cases(stem) == cases, stem


@pytest.mark.parametrize(
    ("family", "adapter"), [*((family, None) for family in checkpoints.FAMILIES), ("llada", checkpoints.ADAPTER)]
)
def test_the_full_checkpoints_give_the_official_prompts_and_texts(shared, family, adapter):
    """These have the official configs, shards, tokenizers and templates. One case that stops is decoded on each."""
    cases = [case for case in extract.full_sampler_cases(shared, family) if case.get("adapter") == adapter]
    options = {"adapter_path": adapter and shared / family / adapter, "max_model_len": 1024, "device": "cpu"}
    with Engine(shared / family / f"tiny-{family}", actor_forward_dtype="float32", **options) as engine:
        for case in cases:
            answer = case["output_ids"][: case["settings"]["gen_length"]][: case["stop_index"]]
            assert checkpoints.expected_reply(family, case) == (answer, case["finish_reason"]), case["name"]
            assert list(job_of(engine, family, case).prompt.ids) == case["prompt_ids"], case["name"]
            assert engine.config.tokenizer.decode(answer) == case["text"], case["name"]
        case = next(case for case in cases if case["finish_reason"] == "stop")
        (result,) = engine.run([job_of(engine, family, case)])
    assert (result.token_ids, result.finish_reason) == checkpoints.expected_reply(family, case)
    assert result.text == case["text"]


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
