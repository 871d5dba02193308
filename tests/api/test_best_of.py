"""`best_of` and `max_tries` over HTTP, with a random critic that judges answers; and `cached_tokens`."""

import pytest

from tests.api.harness import CHAT, COMPLETIONS, Server, chat_body, error_of, joined, text_of, tiny_flags

SAMPLED = {"gen_length": 6, "temperature": 1, "seed": 7}


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    with Server(folder, *tiny_flags(folder, answer_layers=1)) as running:
        yield running


def test_each_prompts_best_candidates_are_returned_and_all_are_counted(judged):
    prompts = ["Tom has", "Ann buys 3"]
    reply = judged.complete(prompts, **SAMPLED, n=2, best_of=5, echo=True)
    rows = sorted(judged.rows(request_id=reply["id"].rpartition("-")[2]), key=lambda row: row["item_index"])
    assert len(rows) == 10 and len({row["answer_score"] for row in rows}) == 10
    best = [row for own in (rows[:5], rows[5:]) for row in sorted(own, key=lambda row: -row["answer_score"])[:2]]
    assert [(choice["index"], choice["acdir"]) for choice in reply["choices"]] == list(enumerate(best))
    assert all(choice["text"].startswith(prompts[choice["index"] // 2]) for choice in reply["choices"])
    assert reply["usage"]["prompt_tokens"] == rows[0]["prompt_tokens"] + rows[5]["prompt_tokens"]
    assert reply["usage"]["completion_tokens"] == sum(row["completion_tokens"] for row in rows)


def test_a_stream_with_tries_sends_only_the_answer_that_is_kept(judged):
    whole = judged.choice(**SAMPLED, max_tries=3)
    assert whole["acdir"]["tries"] == 3
    assert joined(judged.stream(CHAT, chat_body(**SAMPLED, max_tries=3))) == text_of(whole)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"best_of": 3, "stream": True}, "Leave out stream"),
        ({"best_of": 129}, "--max_n"),
        ({"best_of": 2, "n": 3}, "below n"),
    ],
)
def test_what_best_of_cannot_do_is_refused(judged, fields, said):
    error = error_of(judged.post(COMPLETIONS, {"prompt": "a", **fields}))
    assert error["param"] == "best_of" and said in error["message"]


def test_best_of_needs_a_judge(tiny_server):
    assert "judges whole answers" in error_of(tiny_server.post(CHAT, chat_body(best_of=2)))["message"]


@pytest.mark.slow
def test_usage_reports_the_cached_tokens_of_a_shared_prefix(family_checkpoint, tmp_path):
    with Server(tmp_path, "--ckpt_path", family_checkpoint("sdar")) as server:
        first, second = (server.complete("An example. " * 25 + end, gen_length=4, n=2) for end in ("One", "Two"))
    assert first["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert 0 < cached == min(choice["acdir"]["cached_tokens"] for choice in second["choices"]) <= 300
