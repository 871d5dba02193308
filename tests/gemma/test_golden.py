"""DiffusionGemma against transformers' sampler, token for token."""

import json
from concurrent.futures import ThreadPoolExecutor
from operator import eq

import pytest
import torch
from jsonschema import validate
from openai import OpenAI

from acdir_server import Engine
from tests.api.harness import CHAT, COMPLETIONS, JUDGE, Server, chat_body, error_of, joined, text_of
from tests.golden.checkpoints import read_cases
from tests.golden.gemma import check_result, job_of

CASES = read_cases("diffusion_gemma")


def check_together(engine, cases=CASES, **extra):
    results = engine.run([job_of(engine, case, **extra) for case in cases])
    for result, case in zip(results, cases, strict=True):
        check_result(result, case)
    return results


def test_every_case_matches_in_one_batch(engine):
    assert len(CASES) == 22
    check_together(engine, cache_salt="together")


@pytest.mark.slow
def test_every_case_matches_alone(engine):
    for case in CASES:
        check_together(engine, [case], cache_salt=case["name"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"max_batch_tokens": 40}, {"devices": "cpu,cpu,cpu"}, {"offload": "weights"}],
    ids=["in chunks", "in stages", "offloaded"],
)
def test_cases_match_however_the_pass_is_cut(gemma, options, monkeypatch):
    monkeypatch.setattr("acdir_server.networks.models.pipeline_stage.PIECE_ROWS", 29)
    monkeypatch.setattr("acdir_server.networks.kernels.sampling.PlainSampling.logits_at_once", 1)
    with Engine(gemma, **options if "devices" in options else options | {"device": "cpu"}) as engine:
        check_together(engine, [case for case in CASES if case["name"] in ("long-chat", "prompt-fills-window")])


@pytest.mark.slow
def test_the_published_fp8_layout_stays_in_fp8_and_matches(full_data):
    with Engine(full_data / "tiny-diffusion-gemma-fp8", device="cpu") as engine:
        block = engine.models.actor.blocks[0]
        assert {block.qkv.weight.dtype, block.experts.gate_up.dtype} == {torch.float8_e4m3fn}
        assert check_together(engine)[0].stats["quantization"] == "fp8"


@pytest.mark.gpu
def test_every_case_matches_on_a_gpu(gemma):
    with Engine(gemma, device="cuda", actor_forward_dtype="float32", max_batch_size=32) as engine:
        assert engine.models.uses_graphs
        check_together(engine)
        assert all(result.stats["cached_tokens"] for result in check_together(engine, CASES[:3]))
        for case in CASES:  # Alone, each step begins before the host has read the last.
            check_together(engine, [case], cache_salt=case["name"])


@pytest.mark.gpu
def test_the_published_fp8_layout_runs_in_fp8_kernels(full_data):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    (case,) = (case for case in CASES if case["name"] == "one-step")
    with Engine(full_data / "tiny-diffusion-gemma-fp8", device="cuda", max_batch_size=4) as engine:
        assert engine.models.kernels.name == "triton fp8"
        (result,) = engine.run([job_of(engine, case, ignore_eos=True)])
    assert sum(map(eq, result.canvas_ids[:16], case["output_ids"])) >= 8  # Chance would get one token in 640.


@pytest.mark.parametrize("quantization", ["none", "fp8", "int4"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_bfloat16_mostly_gives_the_first_steps_tokens(gemma, device, quantization):
    (case,) = (case for case in CASES if case["name"] == "one-step")
    options = {"actor_forward_dtype": "bfloat16", "quantization": quantization, "max_batch_size": 4}
    with Engine(gemma, device=device, **options) as engine:
        one_step, longer = engine.run([job_of(engine, each, ignore_eos=True) for each in (case, CASES[0])])
    # Chance would get one token in 640.
    same = sum(ours == golden for ours, golden in zip(one_step.canvas_ids[:16], case["output_ids"], strict=False))
    assert same >= {"none": 11, "fp8": 8, "int4": 4}[quantization], same
    assert len(longer.token_ids) == 16


@pytest.mark.slow
def test_every_case_matches_through_http(full_data, full_golden, gemma, tmp_path):
    def request_of(case):
        fields = case["overrides"] | {"seed": case["seed"], "max_tokens": case["settings"]["max_new_tokens"]}
        if case["messages"] is None:
            return COMPLETIONS, {"prompt": case["prompt_text"], **fields}
        variables = dict(case["template_kwargs"])
        fields |= {"tools": variables.pop("tools")} if "tools" in variables else {}
        return CHAT, chat_body(case["messages"], chat_template_kwargs=variables, **fields)

    cases, model = full_golden["cases"], full_data / "tiny-diffusion-gemma"
    with Server(tmp_path, "--ckpt_path", model, "--critic_ckpt_path", gemma / "critic") as server:
        with ThreadPoolExecutor(len(cases)) as pool:
            replies = list(pool.map(lambda case: server.ask(*request_of(case)), cases))
        for reply, case in zip(replies, cases, strict=True):
            (choice,) = reply["choices"]
            assert (text_of(choice), choice["finish_reason"]) == (case["text"], case["finish_reason"]), case["name"]
            assert reply["usage"]["prompt_tokens"] == len(case["prompt_ids"])
        chunks = server.stream(*request_of(cases[1]))
        assert joined(chunks) == cases[1]["text"]
        assert (
            sum(bool(text_of(choice)) for chunk in chunks for choice in chunk["choices"]) == 3
        )  # One for each canvas.

        traced = server.choice("Hi", trace=True, logit_bias={16: 100}, max_denoising_steps=200)["acdir"]
        assert traced["open_ended"] and traced["gen_length"] < 4000  # Shortened, so that its trace stays in bounds.

        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        assert "text only" in error_of(server.post(CHAT, chat_body([{"role": "user", "content": [image]}])))["message"]
        assert error_of(server.post(CHAT, chat_body(top_p=0.9)))["param"] == "top_p"
        nested = chat_body(sampler_config={"entropy_bound": 0.2})
        assert "Give entropy_bound at the top" in error_of(server.post(CHAT, nested))["message"]
        (judged,) = server.ask(JUDGE, chat_body(answers=["It is 42."]))["data"]
        assert "".join(each["token"] for each in judged["tokens"]) == "It is 42."
        assert server.http.get("/playground/about").json()["remask_methods"] == ["actor_only", "count_set"]
        check_calls_and_thoughts(server)
        server.wait_idle()


def check_calls_and_thoughts(server):
    """The SDK gets the same call whole, streamed and as a response. With thinking on, thoughts follow a result."""
    client = OpenAI(base_url=f"{server.url}/v1", api_key="none")
    city = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 9}}, "required": ["city"]}
    function, messages = {"name": "weather", "parameters": city}, [{"role": "user", "content": "Oslo?"}]
    quick = {"seed": 1, "max_denoising_steps": 2}
    asked = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": function}]}
    forced = asked | {"tool_choice": "required", "parallel_tool_calls": False, "extra_body": quick}
    (choice,) = client.chat.completions.create(**forced).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    validate(json.loads(call.function.arguments), city)
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**forced, stream=True)]
    assert [each.function.arguments for delta in deltas for each in delta.tool_calls or ()] == [call.function.arguments]
    assert not any(delta.content for delta in deltas)
    del forced["messages"]
    (item,) = client.responses.create(
        **forced | {"input": messages, "tools": [{"type": "function", **function}]}
    ).output
    assert (item.name, item.arguments) == ("weather", call.function.arguments)

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain."}]
    thinking = quick | {"chat_template_kwargs": {"enable_thinking": True}}
    message = client.chat.completions.create(**asked, max_tokens=8, extra_body=thinking).choices[0].message
    assert message.reasoning and not message.content
