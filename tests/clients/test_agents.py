"""Agent frameworks complete a loop of call, result and answer: plain and streamed, with text and with typed output."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.api.harness import CHAT, RESPONSES
from tests.api.scripted_actor import scripted_server
from tests.clients.conftest import KEY

ROUTES = {
    **dict.fromkeys(("openai_chat", "langchain"), CHAT),
    **dict.fromkeys(("openai_responses", "agents_sdk", "pydantic_ai"), RESPONSES),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("server"), "--api_key", KEY, key=KEY) as running:
        yield running
        assert "Traceback" not in running.log() and "Ignoring the unknown" not in running.log()


def posts(server):
    counted = {name[1:]: count for name, count in server.metrics().items() if name[0] == "acdir_http_responses_total"}
    return Counter({key: count for key, count in counted.items() if key[0] != "/metrics"})


@pytest.mark.parametrize("client", ROUTES)
def test_a_loop_of_call_result_and_answer(server, run_client, client):
    before = posts(server)
    output = run_client("agents/bin/python", Path(__file__).with_name("agent_loops.py"), client, f"{server.url}/v1")
    assert [json.loads(line) for line in output.splitlines() if line.startswith("{")] == [
        {"streamed": is_streamed, "typed": is_typed, "calls": [[1200, 34]], "answer": answer}
        for is_streamed in (False, True)
        for is_typed, answer in ((False, "'It is 1234.'"), (True, "Answer(total=1234)"))
    ]
    assert posts(server) - before == {(ROUTES[client], "200"): 8}  # Two requests a loop, and no retry.
