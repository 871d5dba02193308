from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server.text.detokenizer import Detokenizer
from tests.tiny import EOS

letters = st.sampled_from("ab é€😀")


@settings(max_examples=300)
@given(
    data=st.data(),
    text=st.text(letters, max_size=12),
    stops=st.lists(st.text(letters, min_size=1, max_size=3), max_size=3),
)
def test_remasks_leave_no_trace_and_safe_text_starts_the_reply(engine, data, text, stops):
    tokenizer = engine.config.tokenizer
    tokens, limit = [*tokenizer.encode(text), EOS], data.draw(st.integers(1, 30))
    straight, winding = (Detokenizer(tokenizer, [EOS], stops, limit) for _ in range(2))
    straight.extend(tokens)
    whole = tokenizer.decode(tokens[: min(limit, len(tokens) - 1)])
    reply = straight.reply()
    assert whole.startswith(reply)
    assert not any(stop in reply for stop in stops)
    assert reply == whole or any(whole.startswith(stop, len(reply)) for stop in stops)

    for final in range(len(tokens)):
        if winding.end:
            break
        winding.extend(data.draw(st.lists(st.sampled_from(tokens), max_size=4)))
        assert reply.startswith(winding.safe_prefix(final)[0]) or winding.end
        winding.take_back(final)
        winding.extend(tokens[final : final + 1])
        assert reply.startswith(winding.safe_prefix(final + 1)[0])
    assert (winding.end, winding.reply()) == (straight.end, reply)


@given(st.lists(st.sampled_from([b"a", b"\x80", b"\xe2", b"\x82", b"\xac"]), min_size=8, max_size=8), st.integers(1, 8))
def test_no_stop_cuts_a_reply_shorter_than_min_tokens(engine, pieces, min_tokens):
    tokenizer = engine.config.tokenizer
    ids = {tokenizer.token_bytes(token): token for token in range(256)}
    tokens = [ids[piece] for piece in pieces]
    detokenizer = Detokenizer(tokenizer, [EOS], ["\ufffd", "€"], 8, min_tokens=min_tokens)
    detokenizer.extend(tokens)
    assert detokenizer.end.tokens >= min_tokens
    assert len(detokenizer.reply()) >= len(tokenizer.decode(tokens[:min_tokens]))
