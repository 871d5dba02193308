"""Nemotron against the official decoding code, token for token and pass for pass."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from acdir_server.networks.families import read_family_config
from acdir_server.networks.forward_batch import single_sequence
from acdir_server.networks.lora.drafter_files import Drafter, lora_names

from acdir_server import Engine
from tests.api.harness import CHAT, COMPLETIONS, Server, chat_body, joined, text_of
from tests.golden.checkpoints import read_cases
from tests.golden.nemotron import cases_for, check_cycles, check_together, fields_of, job_of

CASES = read_cases("nemotron")
DRAFTED = cases_for(CASES, has_drafter=True)


def test_every_case_matches_in_one_batch_of_all_three_algorithms(engine, nemotron):
    assert len(CASES) == 24
    check_together(engine, DRAFTED)
    with Engine(nemotron, device="cpu", drafter_path="none") as plain:
        check_together(plain, cases_for(CASES, has_drafter=False))


@pytest.mark.slow
@pytest.mark.parametrize("drafter", [None, "none"])
def test_every_case_matches_alone(nemotron, drafter):
    with Engine(nemotron, device="cpu", drafter_path=drafter) as engine:
        engine.engine_thread.core.runner.looks_ahead = drafter is None  # As on a GPU.
        for case in cases_for(CASES, has_drafter=drafter is None):
            check_together(engine, [case], cache_salt=case["name"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"max_batch_tokens": 40}, {"devices": "cpu,cpu,cpu"}, {"offload": "weights cache"}],
    ids=["in chunks", "in stages", "offloaded"],
)
def test_cases_match_however_the_pass_is_cut(nemotron, options, monkeypatch):
    monkeypatch.setattr("acdir_server.networks.models.pipeline_stage.PIECE_ROWS", 29)
    with Engine(nemotron, **options if "devices" in options else options | {"device": "cpu"}) as engine:
        check_together(engine, DRAFTED)


@pytest.mark.slow
def test_cases_match_when_requests_lose_their_cache(nemotron, monkeypatch):
    with Engine(nemotron, device="cpu") as engine:
        core = engine.engine_thread.core
        schedule = core.scheduler.schedule

        def forgetting():
            for request in list(core.scheduler.running)[core.passes % 3 :: 3]:
                core.cache.free(request)
                request.algorithm.reset_cache()
                core.cache.allocate(request)
            return schedule()

        monkeypatch.setattr(core.scheduler, "schedule", forgetting)
        check_together(engine, DRAFTED)


@pytest.mark.gpu
def test_every_case_matches_under_cuda_graphs(nemotron):
    with Engine(
        nemotron, device="cuda", actor_forward_dtype="float32", max_batch_size=32, max_batch_tokens=512
    ) as engine:
        check_together(engine, DRAFTED)
        check_together(engine, [case for case in DRAFTED if case["name"] == "spec-lora-long-block"])
        core = engine.engine_thread.core
        assert core.graph_passes == core.passes > 0


@pytest.mark.gpu
def test_the_drafter_runs_beside_fp8_weights(nemotron):
    """In float32 this case gains 18.5 tokens a cycle, and nonsense gains 1."""
    (case,) = (case for case in CASES if case["name"] == "spec-lora-long-block")
    with Engine(nemotron, device="cuda", quantization="fp8", max_batch_size=4, max_batch_tokens=128) as engine:
        (result,) = engine.run([job_of(engine, case)])
    assert result.status == "ok" and result.stats["tokens_per_cycle"] > 2


@pytest.mark.parametrize("quantization", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_the_drafter_stays_apart_from_quantised_weights(nemotron, quantization):
    (case,) = (case for case in CASES if case["name"] == "spec-lora-long-block")
    replies = {}
    for drafter in (None, "none"):
        with Engine(nemotron, device="cpu", quantization=quantization, drafter_path=drafter) as engine:
            jobs = [job_of(engine, case), job_of(engine, case, algorithm="autoregressive", block_length=1)]
            replies[drafter] = engine.run(jobs)
    assert len({tuple(result.token_ids) for results in replies.values() for result in results}) == 1
    assert replies[None][0].stats["tokens_per_cycle"] > replies["none"][0].stats["tokens_per_cycle"]


def test_logits_match(full_golden, engine):
    model = engine.models.actor
    for entry in full_golden["logits"]:
        ids, causal = torch.tensor(entry["input_ids"]), entry["causal_length"]
        batch = single_sequence(ids, block_length=1)
        batch.layout.key_limits[causal:] = len(ids)
        batch = replace(batch, modes=((batch.positions >= causal) & entry["lora"]).int())
        with torch.inference_mode():
            logits = model.compute_logits(model.finish(model.forward(batch), batch.layout, False).features)
        torch.testing.assert_close(logits[entry["positions"]], torch.tensor(entry["rows"]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", ["3b", "8b", "14b"])
def test_the_real_tensors_are_the_expected_ones(full_data, size, tmp_path):
    def listed(name):
        return {name: tuple(each) for name, each in json.loads((folder / name).read_text()).items()}

    folder = full_data / f"nemotron-labs-diffusion-{size}"
    config = read_family_config(folder)
    assert config.tensor_shapes() == listed("tensors.json")
    (tmp_path / "adapter_config.json").write_text('{"r": 128, "lora_alpha": 512, "target_modules": ["o_proj"]}')
    targets = Drafter.read(tmp_path, config, has_weights=False).targets
    assert {name for target in targets for name in lora_names(target)} == listed("lora_tensors.json").keys()


@pytest.mark.slow
@pytest.mark.parametrize("has_drafter", [True, False])
def test_every_case_matches_through_http(full_data, full_golden, tmp_path, has_drafter):
    def request_of(case):
        if case["messages"] is None:
            return COMPLETIONS, {"prompt": case["prompt_text"], **fields_of(case)}
        thinking = {"enable_thinking": case["settings"]["enable_thinking"]}
        return CHAT, chat_body(case["messages"], tools=case["tools"], chat_template_kwargs=thinking, **fields_of(case))

    cases, flags = cases_for(full_golden["cases"], has_drafter), [] if has_drafter else ["--drafter_path", "none"]
    with Server(tmp_path, "--ckpt_path", full_data / "tiny-nemotron", *flags) as server:
        with ThreadPoolExecutor(len(cases)) as pool:
            replies = list(pool.map(lambda case: server.ask(*request_of(case)), cases))
        for reply, case in zip(replies, cases, strict=True):
            (choice,) = reply["choices"]
            assert reply["usage"]["prompt_tokens"] == len(case["prompt_ids"]), case["name"]
            check_cycles(case, choice["acdir"]["trace"], choice["acdir"])
            if case["name"] == "spec-tool-call":
                (call,) = choice["message"]["tool_calls"]
                arguments = json.loads(call["function"]["arguments"])
                written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
                assert f"<function={call['function']['name']}>\n{written}</function>" in case["text"]
            else:
                assert (text_of(choice), choice["finish_reason"]) == (case["text"], case["finish_reason"]), case["name"]
        assert joined(server.stream(*request_of(cases[1]))) == cases[1]["text"]
        server.wait_idle()
