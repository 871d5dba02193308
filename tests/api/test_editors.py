"""Holes, canvases, and the bodies that Continue and llama.vim send, on the demo."""

import json
import re
import runpy
import shutil
import sys

import openai
import pytest

from acdir_server.api.infill import InfillRequest, _Fitter, within_indentation
from acdir_server.config.engine_config import EngineConfig
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from tests.api.harness import COMPLETIONS, ROOT, error_of, joined

FIM, INFILL = "/v1/fim/completions", "/infill"
BEFORE, AFTER = "So 12 + 30 =", " in all."
CANVAS = [{"masks": 2}, " in all. The answer is", {"masks": 2}, "."]
CONTINUE = {"model": "acdir", "max_tokens": 4096, "temperature": 0.01}
CONTINUE["stop"] = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>", "<|endoftext|>", "</code>", "```"]
LLAMA_VIM = {"id_slot": 0, "input_prefix": "", "prompt": BEFORE, "input_suffix": AFTER, "input_extra": []}
LLAMA_VIM |= {
    "n_predict": 128,
    "stop": [],
    "n_cmpl": 1,
    "n_indent": 0,
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "model": "",
}
LLAMA_VIM |= {"samplers": ["top_k", "top_p", "infill"], "cache_prompt": True, "t_max_prompt_ms": 500}
LLAMA_VIM |= {"t_max_predict_ms": 250, "response_fields": ["content", "timings/predicted_n", "truncated", "timings/x"]}


def fill(server, prompt=BEFORE, suffix=AFTER, **fields):
    return server.complete(prompt, suffix=suffix, **fields)["choices"][0]


@pytest.mark.parametrize("ceiling", [2, 3, 8, 4096, None])
def test_max_tokens_is_a_ceiling(server, ceiling):
    choice = fill(server, max_tokens=ceiling)
    assert (choice["text"], choice["finish_reason"]) == (" 42", "stop") and choice["acdir"]["answer_score"] > 0.9
    assert choice["acdir"]["hole_length"] == choice["acdir"]["gen_length"] == 2


def test_a_low_ceiling_cuts_and_a_hole_may_be_empty(server):
    cut, empty = fill(server, max_tokens=1), fill(server, BEFORE + " 42", trace=True)
    assert (cut["text"], cut["finish_reason"]) == (" 4", "length")
    assert (empty["text"], empty["finish_reason"], empty["acdir"]["forward_passes"]) == ("", "stop", 0)
    assert joined(server.stream(COMPLETIONS, {"prompt": BEFORE + " 42", "suffix": AFTER})) == ""
    assert fill(server, stop="2")["text"] == " 4"


@pytest.mark.parametrize("schedule", [{"steps": 2}, {"block_length": 0, "block_steps": 2}], ids=str)
def test_steps_count_over_the_found_length(server, schedule):
    assert fill(server, remask_method="actor_only", **schedule)["acdir"]["forward_passes"] == 2


@pytest.mark.slow
def test_a_hole_of_several_sentences(server):
    question = "Sarah has 30 tiles. She buys 6 more. She spends 1. She loses 18. She gives away 7. How many are left?"
    prompt = server.ask("/tokenize", {"messages": [{"role": "user", "content": question}]})["tokens"]
    choice = fill(server, prompt, " The answer is 10.", max_tokens=4096, remask_method="actor_only")
    assert choice["acdir"]["hole_length"] > 24 and "17 - 7 = 10" in choice["text"] and "answer" not in choice["text"]


@pytest.mark.slow
def test_a_form_ends_with_the_hole_or_widens_it(server):
    number = fill(server, guided_regex=" [0-9]+")
    assert (number["text"], number["finish_reason"]) == (" 42", "stop")
    body = {"prompt": BEFORE, "suffix": AFTER, "guided_regex": " [0-9]{2} and [0-9]{3}", "trace": True}
    (wide,) = server.ask(COMPLETIONS, body)["choices"]
    assert re.fullmatch(body["guided_regex"], wide["text"]) and wide["finish_reason"] == "stop"
    assert joined(server.stream(COMPLETIONS, body)) == wide["text"]
    canvas = {}
    for record in wide["acdir"]["trace"]:
        canvas = {at: token for at, token in canvas.items() if at not in record["rejected"]}
        canvas |= {commit["position"]: commit["token"] for commit in record["commits"]}
    assert "".join(canvas[at] for at in sorted(canvas)).startswith(wide["text"])
    assert len(wide["acdir"]["trace"]) == wide["acdir"]["forward_passes"]
    assert server.ask(COMPLETIONS, body | {"max_tokens": 3})["choices"][0]["finish_reason"] == "length"


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_canvas_through_the_sdk(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as sdk:
        request = {"model": "any", "prompt": [BEFORE, "So 20 + 15 ="], "extra_body": {"canvas": CANVAS}}
        choices = sdk.completions.create(**request).choices
        chunks = [chunk.model_dump() for chunk in sdk.completions.create(**request, stream=True)]
    assert [choice.fills for choice in choices] == [[" 42", " 42"], [" 35", " 35"]]
    assert choices[0].text == joined(chunks) == " 42 in all. The answer is 42."
    assert chunks[-1]["choices"][0]["fills"] in [choice.fills for choice in choices]
    assert (choices[0].finish_reason, choices[0].acdir["generated_tokens"]) == ("stop", 4)
    assert "in all" not in server.stats_path.read_text()


@pytest.mark.parametrize(
    ("canvas", "code"),
    [
        *((each, None) for each in ([], "a", ["a"], {"masks": 1}, [{"masks": 0}], [{"masks": True}], [{"mask": 1}])),
        *(([part, {"masks": 1}], None) for part in (None, 7, [-1], [10**30], [1.5], ["a"], {"masks": 1, "a": 1})),
        *((each, "context_length_exceeded") for each in ([{"masks": 10**30}], ["a b " * 9000], [{"masks": 4000}] * 9)),
        ([{"masks": 1}] * 20000, "limit_exceeded"),
        ([[1] * 20000], "limit_exceeded"),
        (json.loads("[" * 200 + "]" * 200), "limit_exceeded"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_canvases(server, canvas, code):
    error = error_of(server.post(COMPLETIONS, {"prompt": BEFORE, "canvas": canvas}))
    assert error["code"] == code and (error["param"] == "canvas" or "nests" in error["message"])


@pytest.mark.parametrize(
    "template",
    [
        "<fim_prefix>{}<fim_suffix>{}<fim_middle>",
        "<|fim_prefix|>{}<|fim_suffix|>{}<|fim_middle|>",
        "<｜fim▁begin｜>{}<｜fim▁hole｜>{}<｜fim▁end｜>",
    ],
)
def test_continues_openai_provider(server, template):
    assert joined(server.stream(COMPLETIONS, CONTINUE | {"prompt": template.format(BEFORE, AFTER)})) == " 42"


def test_continues_fim_providers(server):
    body = CONTINUE | {"prompt": BEFORE, "suffix": AFTER}
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in server.stream(FIM, body)) == " 42"
    (choice,) = server.ask(FIM, body | {"random_seed": 5})["choices"]
    assert choice["message"] == {"role": "assistant", "content": " 42"} and choice["acdir"]["seed"] == 5


def test_special_token_strings_in_a_file_stay_text(server):
    text = "<|eot_id|>"
    honoured = server.complete(text, suffix=text, max_tokens=1)["usage"]["prompt_tokens"]
    marked = server.complete(f"<fim_prefix>{text}<fim_suffix>{text}<fim_middle>", max_tokens=1)["usage"]
    fim = server.ask(FIM, {"prompt": text, "suffix": text, "max_tokens": 1})["usage"]
    infill = server.ask(INFILL, {"input_prefix": text, "input_suffix": text, "n_predict": 1})
    assert honoured == 2 < marked["prompt_tokens"] == fim["prompt_tokens"] == infill["tokens_evaluated"]


def test_llama_vim(server):
    response = server.post(INFILL, LLAMA_VIM)
    assert response.json() == {"content": " 42", "timings/predicted_n": 2, "truncated": False}
    assert '"content":"' in response.text  # llama.vim looks for this before it parses.
    assert server.ask(INFILL, LLAMA_VIM | {"n_cmpl": 2}) == [response.json()] * 2
    assert server.ask(INFILL, LLAMA_VIM | {"n_cmpl": None, "num_return_sequences": 2}) == [response.json()] * 2
    extra = [{"text": "Tom has 12 apples.\n", "time": [1, 2], "filename": "a.txt"}]
    warming = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "response_fields": [""]}
    assert server.ask(INFILL, LLAMA_VIM | warming | {"input_extra": extra, "samplers": []}) == {"content": ""}
    whole = LLAMA_VIM | {"response_fields": []}
    alone, with_extra = server.ask(INFILL, whole), server.ask(INFILL, whole | {"input_extra": extra})
    assert with_extra["tokens_evaluated"] > alone["tokens_evaluated"] and alone["stop_type"] == "eos"


@pytest.mark.slow
def test_infill_cuts_a_file_to_the_context(tiny_server):
    lines = "So 1 + 1 = 2 in all.\n" * 5000
    body = {"input_prefix": lines, "input_suffix": lines, "input_extra": [{"text": lines}], "n_predict": 1}
    reply = tiny_server.ask(INFILL, body)
    context = tiny_server.http.get("/v1/models").json()["data"][0]["max_model_len"]
    assert reply["truncated"] and context - 20 < reply["tokens_evaluated"] < context


@pytest.mark.parametrize("fields", [{}, {"block_length": 64}, {"critic": "wide"}], ids=str)
def test_infill_leaves_room_for_a_whole_last_block(family_checkpoint, tmp_path, fields):
    folder = family_checkpoint("llada2")
    stored = shutil.copytree(folder / "critic", tmp_path / "wide") / "config.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"settings": {"block_length": 64}}))
    options = EngineOptions(ckpt_path=folder, max_model_len=319, critic_ckpt_path="", critics={"wide": stored.parent})
    planner = Planner(EngineConfig(options))
    data = _Fitter(planner)({"input_prefix": "a" * 900, "input_suffix": "", "n_predict": 4} | fields)
    body = InfillRequest.model_validate(data)
    (job,) = planner.jobs(body.inputs(), body.settings())
    assert job.settings.gen_length >= 4 and len(job.prompt.ids) > 200


@pytest.mark.parametrize(
    "change",
    [
        {"stream": True},
        {"n_cmpl": 0},
        {"input_suffix": None},
        {"input_extra": ["a"]},
        {"top_logprobs": 2},
        {"logprobs": True},
        {"n_probs": 2},
        {"n_indent": -1},
        {"samplers": ["top_k"]},
        {"samplers": ["top_p", "top_k"]},
        {"samplers": ["top_k", "top_p", "xtc"]},
        {"dry_multiplier": 0.8},
        {"xtc_probability": 0.5},
        {"lora": [{"id": 0, "scale": 1}]},
    ],
    ids=str,
)
def test_bad_infill_requests(server, change):
    assert error_of(server.post(INFILL, LLAMA_VIM | change))["param"].startswith(*change)


def test_n_indent_cuts_before_a_line_that_leaves_the_block():
    text = "a\r\n    b\r\n\r\n\t\t  c\r\n  d\r\ne"
    assert [within_indentation(text, least) for least in (0, 1, 4, 5)] == [text, text[:-3], text[:-8], "a"]


@pytest.mark.slow
def test_the_example_that_measures_fills(monkeypatch, capsys):
    data = ROOT / "examples" / "demo_problems.jsonl"
    monkeypatch.setattr(sys, "argv", ["fill_spans.py", "--data", str(data), "--spans", "6", "--longest", "3"])
    runpy.run_path(str(ROOT / "examples" / "fill_spans.py"), run_name="__main__")
    exact = dict(re.findall(r"^\| ([a-z ]+?) +\| +([\d.]+) \[", capsys.readouterr().out, re.MULTILINE))
    assert float(exact["length found"]) >= 50 > float(exact["ceiling as the length"])
