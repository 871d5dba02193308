"""A server on real pretrained weights. .ci/checks/pretrained.sh runs this."""

import os

import pytest

from tests.api.harness import CHAT, COMPLETIONS, Server, chat_body, error_of, joined

pytestmark = pytest.mark.skipif(not os.environ.get("ACDIR_TEST_HUB"), reason="downloads 600 MB: set ACDIR_TEST_HUB=1")
LIBERTY = {"prompt": "The Statue of Liberty stands in", "suffix": " Harbor.", "max_tokens": 2, "steps": 2}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), "--ckpt_path", "answerdotai/ModernBERT-base") as server:
        yield server


def test_it_fills_the_gap(server):
    (choice,) = server.ask(COMPLETIONS, LIBERTY)["choices"]
    assert choice["text"] == " New York"
    assert choice["acdir"]["forward_passes"] == 2
    assert joined(server.stream(COMPLETIONS, {name: LIBERTY[name] for name in ("prompt", "suffix")})) == " New York"


def test_prompts_of_different_lengths_share_a_pass(server):
    prompts = [f"The capital of {country} is" for country in ("France", "the United Kingdom", "Japan")]
    choices = server.complete(prompts, suffix=".", max_tokens=1)["choices"]
    assert [choice["text"] for choice in choices] == [" Paris", " London", " Tokyo"]


def test_what_it_cannot_do_gets_a_clear_answer(server):
    assert "no chat template" in error_of(server.post(CHAT, chat_body()))["message"]
    assert server.choice(use_chat_template=False, gen_length=2)["acdir"]["status"] == "ok"
    cached = server.post(COMPLETIONS, LIBERTY | {"llada_fast_mode": "dual_cache"})
    assert "Use full_window" in error_of(cached)["message"]
