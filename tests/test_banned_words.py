"""The tables of `bad_words` against a search of every token, on a vocabulary with many ways to spell a word."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models

from acdir_server.text.banned_words import BannedWords
from acdir_server.text.tokenizer import Tokenizer

PIECES = ["".join(each) for size in (1, 2, 3) for each in itertools.product("ab .", repeat=size)]
TEXTS = [*PIECES, "", ""]  # A special token, and an id that only the model has.
END = len(PIECES)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    backend = Backend(models.BPE({piece.replace(" ", "Ġ"): token for token, piece in enumerate(PIECES)}, []))
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<end>"])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({}))
    return Tokenizer(folder)


def completes(word, left, token, right):
    pieces = [TEXTS[each] for each in (*left, token, *right)]
    text, edges = "".join(pieces), [0, *itertools.accumulate(map(len, pieces))]
    boundaries = {*edges, *(at for at in range(1, len(text)) if not text[at - 1 : at + 1].isalnum())}
    start, stop = edges[len(left) : len(left) + 2]
    matches = (at for at in boundaries if text.startswith(word, at) and at + len(word) in boundaries)
    return any(at < stop and at + len(word) > start for at in matches)


neighbours = st.lists(st.integers(0, 19) | st.integers(0, END + 1) | st.just(END), max_size=3)


@settings(max_examples=150)
@given(
    words=st.lists(st.text("ab .", min_size=1, max_size=5), min_size=1, max_size=3), left=neighbours, right=neighbours
)
def test_a_token_is_banned_exactly_if_it_completes_a_word(tokenizer, words, left, right):
    tables = BannedWords(words, tokenizer, len(TEXTS))
    stripped = [word.lstrip() or word for word in words]
    expected = {token for token in range(len(TEXTS)) if any(completes(word, left, token, right) for word in stripped)}
    assert tables.always | tables.between(left[::-1], right, tokenizer) == expected
    assert expected <= tables.always | tables.at_risk(in_order=not right)


def test_a_special_tokens_name_bans_that_token(tokenizer):
    assert BannedWords(["<end>"], tokenizer, len(TEXTS)).always == {END}
