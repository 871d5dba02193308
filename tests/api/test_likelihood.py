"""`/v1/loglikelihood`."""

import json

import pytest

from acdir_server.config.engine_config import EngineConfig
from acdir_server.options import EngineOptions
from tests.api.harness import LOGLIKELIHOOD, Server, error_of, wait_for

ITEM = {"context": "12 + 30 =", "continuation": " 42"}


@pytest.mark.slow
def test_the_golden_values_come_over_http(shared, tiny_llada, tmp_path):
    cases = json.loads((shared / "likelihood" / "golden-llada.json").read_text())["cases"]
    with Server(tmp_path, "--ckpt_path", tiny_llada) as server:
        for scale in {case["cfg_scale"] for case in cases}:
            group = [case for case in cases if case["cfg_scale"] == scale]
            texts = [{key: case[key] for key in ITEM} for case in group]
            ids = [{key: case[f"{key}_ids"] for key in ITEM} for case in group]
            data = server.ask(LOGLIKELIHOOD, {"items": texts + ids, "mc_num": 255, "cfg": scale, "is_greedy": True})[
                "data"
            ]
            assert [entry["index"] for entry in data] == list(range(2 * len(group)))
            for entry, case in zip(data, group * 2, strict=True):
                assert entry["loglikelihood"] == pytest.approx(case["bound"], abs=2e-3)
                assert (entry["std_error"], entry["tokens"]) == (0, len(case["continuation_ids"]))
                assert entry["is_greedy"] == case["is_greedy"]


def test_four_options_of_one_token_share_a_pass_a_row_and_their_context(server):
    items = [{"id": token, "context": [5, 6, 7], "continuation": [token]} for token in (20, 21, 22, 23)]
    response = server.post(LOGLIKELIHOOD, {"items": items, "model": "any", "seed": None})
    reply = response.json()
    [row] = server.rows(request_id=response.headers["x-request-id"])
    assert [entry["acdir"] for entry in reply["data"]] == [row] * 4
    assert (row["work"], row["status"], row["forward_passes"], row["scored_items"]) == ("loglikelihood", "ok", 1, 4)
    assert reply["usage"] == {"prompt_tokens": 7, "completion_tokens": 0, "total_tokens": 7}
    assert len({entry["loglikelihood"] for entry in reply["data"]}) == 4 and reply["data"][0]["is_greedy"] is None


def test_a_seed_repeats_an_estimate(tiny_server):
    def entry(seed):
        body = {
            "items": [{"context": "", "continuation": "Tom has 12 apples and 30 pens."}],
            "samples": 8,
            "seed": seed,
        }
        [found] = tiny_server.ask(LOGLIKELIHOOD, body)["data"]
        return found["loglikelihood"], found["std_error"]

    assert entry(1) == entry(1) != entry(2) and entry(1)[1] > 0


def test_a_hang_up_cancels(server):
    items = [{"context": f"{number}" * 500, "continuation": "a b " * 50} for number in range(3)]
    with server.pending({"items": items, "samples": 4096, "seed": 4242}, LOGLIKELIHOOD):
        wait_for(lambda: server.health()["running"])
    server.wait_idle()
    wait_for(lambda: len(server.rows(seed=4242, status="cancelled")) == 3)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"items": []}, "items"),
        ({"items": [ITEM] * 1025}, "--max_items"),
        ({"items": [{"context": "a"}]}, "items.0.continuation"),
        ({"items": [ITEM, ITEM | {"continuation": ""}]}, "Item 1 has an empty continuation"),
        ({"items": [ITEM | {"continuation": [True]}]}, "a list of token ids"),
        ({"items": [ITEM | {"context": [10**30]}]}, "token ids from 0"),
        ({"items": [ITEM | {"context": "a " * 10**6}]}, "maximum context length"),
        ({"items": [ITEM | {"context": [5] * EngineConfig(EngineOptions()).context}]}, "item 0 takes"),
        ({"items": [ITEM | {"mask": [[0]]}]}, "Write masks"),
        ({"items": [ITEM | {"model": "tuned"}]}, "beside items"),
        ({"masks": [[0]]}, "in an item"),
        ({"samples": 0}, "samples"),
        ({"sample": 8}, "Did you mean 'samples'?"),
        ({"temperature": 1}, "does not apply to scoring"),
        ({"adapter_path": "other"}, "--adapter_path"),
    ],
)
def test_bad_requests_are_refused_before_any_work(server, fields, said):
    passes = server.health()["passes"]
    assert said in error_of(server.post(LOGLIKELIHOOD, {"items": [ITEM], **fields}))["message"]
    assert server.health()["passes"] == passes
