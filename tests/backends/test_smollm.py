"""An autoregressive model on real pretrained weights. .ci/checks/pretrained.sh runs this."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from acdir_server.commands import main
from tests.api.harness import CHAT, LOGLIKELIHOOD, Server, chat_body, joined

pytestmark = pytest.mark.skipif(not os.environ.get("ACDIR_TEST_HUB"), reason="downloads 270 MB: set ACDIR_TEST_HUB=1")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Write a haiku about rain.", "Name three fruits.", "Say hello."]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), "--ckpt_path", MODEL, "--max_batch_size", 4) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def test_greedy_tokens_are_transformers_alone_and_in_a_batch(server, reference):
    tokenizer, model = reference

    def theirs(question):
        chat = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        return model.generate(**ids, max_new_tokens=24, do_sample=False)[0, ids["input_ids"].shape[1] :].tolist()

    def ours(question):
        trace = server.choice(question, max_tokens=24, trace=True)["acdir"]["trace"]
        return [commit["token_id"] for step in trace for commit in step["commits"]]

    with ThreadPoolExecutor(len(QUESTIONS)) as threads:
        together = list(threads.map(ours, QUESTIONS))
    assert together == list(map(ours, QUESTIONS)) == list(map(theirs, QUESTIONS))


def test_a_stream_a_stop_and_a_schema(server):
    text = joined(server.stream(CHAT, chat_body(QUESTIONS[0], stop=".")))
    assert text == "The capital of France is Paris"
    schema = {"type": "object", "properties": {"city": {"enum": ["Rome", "Paris"]}}, "required": ["city"]}
    choice = server.choice(QUESTIONS[0], guided_json=schema | {"additionalProperties": False}, max_tokens=40)
    assert json.loads(choice["message"]["content"]) == {"city": "Paris"}
    assert server.http.get("/tokenizer_info").json()["mask_token"] is None


def test_a_likelihood_is_transformers(server, reference):
    tokenizer, model = reference
    context, continuation = "The capital of France is", " the city of Paris."
    ids, start = tokenizer.encode(context + continuation), len(tokenizer.encode(context))
    logprobs = model(torch.tensor([ids])).logits[0, start - 1 : -1].log_softmax(-1)
    [found] = server.ask(LOGLIKELIHOOD, {"items": [{"context": context, "continuation": continuation}]})["data"]
    assert found["loglikelihood"] == pytest.approx(logprobs[range(len(logprobs)), ids[start:]].sum().item(), abs=1e-3)


@pytest.mark.parametrize(
    "flags", [["--scorer", "contains", "--max_tokens", "16"], ["--scorer", "likelihood", "--likelihood_of", "text"]]
)
def test_acdir_eval_scores_it(tmp_path, flags):
    rows = [
        {"question": f"What is the capital of {country}?", "answer": city}
        | ({"choices": ["Oslo", city], "answer": "B"} if "likelihood" in flags else {})
        for country, city in (("France", "Paris"), ("Italy", "Rome"))
    ]
    (tmp_path / "capitals.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = ["eval", "--ckpt_path", MODEL, "--device", "cpu", "--data", str(tmp_path / "capitals.jsonl"), *flags]
    assert main([*command, "--output", str(tmp_path / "run")]) == 0
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["accuracy"] == 1
