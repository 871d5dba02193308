"""What the page is served, and that its examples do what they say."""

import re

import httpx
import pytest

from acdir_server.api.playground import EXAMPLES, FILES, offered_examples
from acdir_server.config.engine_config import DEMO_ACTOR, EngineConfig
from acdir_server.options import EngineOptions


def test_the_page_needs_no_key_and_tells_nothing_without_one(server):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for path, (content, kind) in FILES.items():
            response = stranger.get(path)
            assert response.content == content and response.headers["content-type"].startswith(kind)
            assert response.headers["content-security-policy"].startswith("default-src 'self'")
        assert stranger.get("/playground/about").status_code == 401
    assert server.http.get("/playground/examples.json").status_code == 404
    assert server.http.get("/playground/about").json()["examples"] == EXAMPLES["demo"]


@pytest.mark.parametrize("example", EXAMPLES["demo"], ids=lambda example: example["name"])
@pytest.mark.slow
def test_an_example_comes_out_as_it_says(server, example):
    def is_right(method):
        text = server.choice(example["prompt"], remask_method=method)["message"]["content"]
        return re.findall(r"\d+", text)[-1] == example["answer"]

    outcome = {(True, True): None, (False, True): "rescued", (False, False): "missed", (True, False): "broken"}
    assert outcome[is_right("actor_only"), is_right("count_set")] == example.get("outcome")


def test_a_rescue_is_offered_but_only_with_the_bundled_critic():
    def outcomes(**options):
        return {example.get("outcome") for example in offered_examples(EngineConfig(EngineOptions(**options)))}

    assert "rescued" in outcomes()
    assert outcomes(critic_ckpt_path="") == outcomes(ckpt_path=DEMO_ACTOR) == outcomes(preset="fast") == {None}


@pytest.mark.parametrize("reforward", [True, False])
def test_a_trace_replays_to_the_answer_and_agrees_with_the_stats(server, reforward):
    choice = server.choice(
        trace=True, remask_method="random", remask_rate=0.6, reforward_after_remask=reforward, seed=3
    )
    row, shape = choice["acdir"], choice["acdir"]["trace"][0]["canvas"]
    assert (shape["length"], shape["block_length"]) == (row["gen_length"], row["block_length"])
    canvas, taken = {}, {}
    for step in row["trace"]:
        for commit in step["commits"]:
            assert commit["position"] not in canvas and 0 <= commit["confidence"] <= 1
            assert commit.get("previous_token") == taken.pop(commit["position"], None)
            canvas[commit["position"]] = commit
        for remask in step["remasks"]:
            taken[remask["position"]] = remask["token"]
            assert canvas.pop(remask["position"])["token_id"] == remask["token_id"]
    length = row["completion_tokens"]
    assert "".join(canvas[position]["token"] for position in range(length)) == choice["message"]["content"]
    assert canvas[length]["token_id"] in shape["end_token_ids"]
    assert sum(len(step["remasks"]) for step in row["trace"]) == row["remask_count"] > 0
    assert len(row["trace"]) == row["forward_passes"]
