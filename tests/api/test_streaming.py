"""A stream, joined, is the plain reply."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.api.harness import CHAT, chat_body, joined, text_of

MODES = ["full_window", "block_cache", "dual_cache", "truncate_future"]


def check_stream(server, body):
    """The plain reply and the chunks, once it is sure that they agree."""
    plain = server.ask(CHAT, body)
    *chunks, last = server.stream(CHAT, {**body, "stream_options": {"include_usage": True}})
    assert (last["choices"], last["usage"]) == ([], plain["usage"])
    assert {(chunk["id"], chunk["object"], chunk["usage"]) for chunk in chunks} == {
        (last["id"], "chat.completion.chunk", None)
    }
    for choice in plain["choices"]:
        own = [each for chunk in chunks for each in chunk["choices"] if each["index"] == choice["index"]]
        assert joined(chunks, choice["index"]) == text_of(choice)
        assert own[0]["delta"]["role"] == "assistant"
        assert [each["finish_reason"] for each in own] == [None] * (len(own) - 1) + [choice["finish_reason"]]
        assert own[-1]["acdir"]["output_sha256"] == choice["acdir"]["output_sha256"]
        if choice["logprobs"]:
            streamed = [token["bytes"] for each in own if each["logprobs"] for token in each["logprobs"]["content"]]
            assert streamed == [token["bytes"] for token in choice["logprobs"]["content"]]
    return plain, chunks


@pytest.mark.slow
@settings(max_examples=18)
@given(
    st.fixed_dictionaries(
        {
            "max_tokens": st.integers(1, 28),
            "block_length": st.integers(2, 9),
            "seed": st.integers(0, 999),
            "temperature": st.sampled_from([0, 1, 3]),
            "llada_fast_mode": st.sampled_from(MODES),
            "force_remask_window": st.integers(0, 3),
            "count_logit_bias": st.sampled_from(["", "0,6,6", "0,50,50"]),
            "reforward_after_remask": st.booleans(),
        },
        optional={
            "stop": st.lists(st.sampled_from(["=", " + ", "es.", "0 ", "\n", "apples and pears"]), max_size=3),
            "n": st.just(2),
            "logprobs": st.just(True),
            "ignore_eos": st.just(True),
            "unmask_policy": st.sampled_from(["threshold", "random"]),
            "summary_truncate_repetition": st.just(True),
        },
    )
)
def test_under_any_settings(server, fields):
    check_stream(server, chat_body("Tom has 12 apples and buys 30. How many?", **fields))


def test_text_arrives_in_pieces_and_usage_only_if_asked_for(server):
    chunks = server.stream(CHAT, chat_body(block_length=4))
    assert sum(bool(text_of(chunk["choices"][0])) for chunk in chunks) > 2
    assert not any("usage" in chunk for chunk in chunks)


@pytest.mark.parametrize("stop", [None, "\x85\x85"])
def test_characters_split_over_tokens(tiny_server, stop):
    # U+0085 is two byte tokens, and some clients would take it for the end of a line.
    halves = tiny_server.ask("/tokenize", {"prompt": "\x85"})["tokens"]
    assert len(halves) == 2
    fields = {"temperature": 20, "top_k": 2, "logit_bias": dict.fromkeys(halves, 100), "seed": 0, "n": 4}
    plain, _ = check_stream(tiny_server, chat_body(**fields, max_tokens=24, block_length=3, stop=stop))
    assert any("\x85" in text_of(choice) for choice in plain["choices"])


def test_with_truncation_on_the_text_is_one_last_chunk(server):
    (word,) = server.ask("/tokenize", {"prompt": " has"})["tokens"]
    fields = {"logit_bias": {word: 100}, "max_tokens": 12, "block_length": 4, "summary_truncate_repetition": True}
    plain, chunks = check_stream(server, chat_body(**fields))
    assert [text for chunk in chunks if (text := text_of(chunk["choices"][0]))] == ["has"]
    row = plain["choices"][0]["acdir"]
    assert (row["raw_output_chars"], row["output_chars"], row["postprocess_removed_chars"]) == (48, 3, 45)


def test_a_trace_streams_live_in_chunks_with_an_empty_delta(tiny_server):
    plain, chunks = check_stream(tiny_server, chat_body(trace=True, max_tokens=16, count_logit_bias="0,50,0"))
    *during, last = [chunk["choices"][0] for chunk in chunks if "acdir" in chunk["choices"][0]]
    assert [choice["delta"] for choice in during] == [{"role": "assistant", "content": ""}] + [{}] * (len(during) - 1)
    assert any(each["acdir"]["step"]["remasks"] for each in during)
    assert [each["acdir"]["step"] for each in during] == last["acdir"]["trace"] == plain["choices"][0]["acdir"]["trace"]
