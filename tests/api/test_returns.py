"""Token ids, processed log-probabilities and given masks over HTTP."""

import math
import re
import runpy
import sys

import pytest
from openai import OpenAI
from safetensors.torch import load_file

from tests.api.harness import (
    CHAT,
    COMPLETIONS,
    JUDGE,
    LOGLIKELIHOOD,
    RESPONSES,
    ROOT,
    Server,
    chat_body,
    data_of,
    error_of,
)
from tests.token_ids import replay

QUICK = {"gen_length": 32, "block_steps": 4, "seed": 1, "temperature": 0.5}
IDS = QUICK | {"return_token_ids": True}


def test_a_chat_has_its_prompt_its_end_token_and_the_steps_of_its_trace(server):
    body = chat_body(**IDS, logprobs=True, top_logprobs=2, return_tokens_as_token_ids=True, trace=True)
    reply = server.http.post(CHAT, json=body | {"gen_length": 64}).json()
    (choice,) = reply["choices"]
    ids, prompt = choice["token_ids"], server.http.post("/tokenize", json=chat_body()).json()["tokens"]
    assert choice["prompt_token_ids"] == reply["prompt_token_ids"] == prompt
    assert ids[-1] in choice["acdir"]["trace"][0]["canvas"]["end_token_ids"]
    assert server.http.post("/detokenize", json={"tokens": ids[:-1]}).json()["prompt"] == choice["message"]["content"]
    written = replay(choice["acdir"]["trace"])
    assert list(zip(ids, choice["commit_steps"], strict=True)) == [written[at] for at in range(len(ids))]
    entries = choice["logprobs"]["content"]
    assert [each["token"] for each in entries] == [f"token_id:{token}" for token in ids]
    assert all(other["token"].startswith("token_id:") for each in entries for other in each["top_logprobs"])


@pytest.mark.parametrize(
    ("route", "body"),
    [(CHAT, chat_body(n=2, trace=True)), (COMPLETIONS, {"prompt": ["So 12 +", "Tom has"], "echo": True, "stop": "."})],
)
def test_a_stream_joins_to_the_plain_reply(tiny_server, route, body):
    body = body | IDS | {"gen_length": 12, "block_length": 4, "block_steps": 2}
    whole = tiny_server.http.post(route, json=body).json()
    *chunks, _ = data_of(tiny_server.http.post(route, json=body | {"stream": True}).text)
    assert chunks[0].get("prompt_token_ids") == whole.get("prompt_token_ids")
    for choice in whole["choices"]:
        first, *later = own = [
            each for chunk in chunks for each in chunk["choices"] if each["index"] == choice["index"]
        ]
        assert first["prompt_token_ids"] == choice["prompt_token_ids"]
        assert not any("prompt_token_ids" in each for each in later)
        for name in ("token_ids", "commit_steps"):
            assert [value for each in own for value in each[name]] == choice[name] != []


def test_a_trainer_sends_ids_and_scores_its_own_sample(tiny_server):
    client, prompt = OpenAI(base_url=f"{tiny_server.url}/v1", api_key="none"), [50, 51, 52]
    fields = IDS | {
        "gen_length": 4,
        "block_length": 4,
        "ignore_eos": True,
        "remask_method": "actor_only",
        "llada_fast_mode": "full_window",
    }

    def sample(**more):
        return client.completions.create(model="any", prompt=prompt, logprobs=3, extra_body=fields | more).choices[0]

    raw = sample(top_k=3, return_tokens_as_token_ids=True)
    assert raw.prompt_token_ids == prompt and raw.logprobs.tokens == [f"token_id:{each}" for each in raw.token_ids]
    processed = sample(top_k=3, return_tokens_as_token_ids=True, logprobs_mode="processed_logprobs")
    for before, after in zip(raw.logprobs.top_logprobs, processed.logprobs.top_logprobs, strict=True):
        total = math.log(sum(math.exp(value / 0.5) for value in before.values()))
        assert after == pytest.approx({token: value / 0.5 - total for token, value in before.items()}, abs=1e-4)

    masks = [[at for at, step in enumerate(raw.commit_steps) if step >= own] for own in raw.commit_steps]
    items = [{"context": prompt, "continuation": raw.token_ids, "masks": masks}, {"context": "a", "continuation": "b"}]
    masked, plain = tiny_server.http.post(LOGLIKELIHOOD, json={"items": items}).json()["data"]
    replayed = [masked["token_logprobs"][at][mask.index(at)] for at, mask in enumerate(masks)]
    assert replayed == pytest.approx(raw.logprobs.token_logprobs, abs=1e-4)
    assert "token_logprobs" not in plain
    items[0]["masks"] = [[4]]
    assert "from 0 to 3" in error_of(tiny_server.http.post(LOGLIKELIHOOD, json={"items": items}))["message"]


def test_plain_replies_have_no_ids(tiny_server):
    reply = tiny_server.http.post(CHAT, json=chat_body(**QUICK)).json()
    assert not {"prompt_token_ids", "token_ids", "commit_steps"} & {*reply, *reply["choices"][0]}


@pytest.mark.parametrize("field", ["return_token_ids", "return_tokens_as_token_ids"])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        (RESPONSES, {"input": "Hi"}),
        ("/v1/fim/completions", {"prompt": "a"}),
        ("/infill", {"input_prefix": "a", "input_suffix": "b"}),
        (JUDGE, {"prompt": "a", "answers": ["b"]}),
        (LOGLIKELIHOOD, {"items": [{"context": "a", "continuation": "b"}]}),
    ],
)
def test_routes_without_a_place_for_ids_refuse(server, route, body, field):
    assert error_of(server.http.post(route, json=body | {field: True}))["param"] == field


@pytest.mark.slow
def test_the_rl_example_samples_from_the_adapter_that_it_trains(tmp_path, monkeypatch, capsys):
    adapter = tmp_path / "adapter"
    with Server(tmp_path, "--enable_admin", "--enable_lora") as server:
        flags = ["--url", server.url, "--output", str(adapter), "--rounds", "3", "--held_out", "4"]
        monkeypatch.setattr(sys, "argv", ["rl_loop.py", *flags])
        runpy.run_path(str(ROOT / "examples" / "rl_loop.py"), run_name="__main__")
    printed = capsys.readouterr().out
    gaps = [float(gap) for gap in re.findall(r"gap (\S+)", printed)]
    assert len(gaps) == 3 and 0 < max(gaps[1:]) < 1e-2 and "of 4 right before" in printed
    assert all(tensor.any() for tensor in load_file(adapter / "adapter_model.safetensors").values())
