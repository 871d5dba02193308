"""A Hugging Face tokenizer folder, read without torch or transformers."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from acdir_server.errors import CheckpointError
from acdir_server.networks.loader.checkpoint import read_json
from acdir_server.text.template import ChatTemplate

_REMEDY = "Point --tokenizer_path at a folder with the model's tokenizer.json and tokenizer_config.json."
_SURROGATE = re.compile("[\ud800-\udfff]")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LONG_TEXT = 2048  # Characters.


def well_formed(text: str) -> str:
    """Return `text` with U+FFFD for each lone surrogate, which JSON can carry and UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


class Tokenizer:
    """Encodes and decodes text. It is immutable once built, so any thread may use it."""

    def __init__(
        self,
        folder: Path,
        wrap_ids: bool = False,
        bpe_split: str | None = None,
        end_tokens: Iterable[str] = (),
        raw_bos: str | None = None,
        template: str | None = None,
    ) -> None:
        """Load a folder. Given the regex `bpe_split`, vocab.json and merges.txt can replace tokenizer.json."""
        try:
            self._backend = _load(folder, bpe_split)
            config = _read_config(folder)
            _add_declared_tokens(self._backend, config)
            self.named_tokens = _named_tokens(config)
            given = ChatTemplate(template, self.named_tokens) if template else None
            self.chat_template = given or ChatTemplate.read(folder, config, self.named_tokens)
        except CheckpointError as error:
            raise CheckpointError(f"{error} {_REMEDY}") from error
        self._wrap_ids = wrap_ids
        self.size: int = max(self._backend.get_vocab().values(), default=-1) + 1
        self.mask_id = self.token_id("<|mdm_mask|>")
        if self.mask_id is None:
            self.mask_id = self.token_id(self.named_tokens.get("mask_token", ""))
        self.eos_id = self.token_id(self.named_tokens.get("eos_token", ""))
        self.frame = _frame(self._backend)
        self.raw_bos_id = self.token_id(raw_bos or "")
        # LLaDA-8B-Base lacks the tokens of its own template, so its fine-tunes learn to spell them out.
        in_template = self.chat_template and "<|eot_id|>" in self.chat_template.source
        self.plain_turn_end = "<|eot_id|>" if in_template and self.token_id("<|eot_id|>") is None else None

        # The mask and the end tokens steer decoding, so they are special even where the files do not say so.
        steering = {"<|mdm_mask|>", "<|eot_id|>", *end_tokens, *self.named_tokens.values()}
        added = self._backend.get_added_tokens_decoder()
        self._backend.add_special_tokens([t.content for t in added.values() if t.content in steering and not t.special])
        self._added = {number: token.content for number, token in added.items()}
        self.special_ids = frozenset(n for n, token in added.items() if token.special or token.content in steering)
        longest_first = sorted((self._added[number] for number in self.special_ids), key=len, reverse=True)
        self.special_pattern = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")

    def as_json(self) -> str:
        return self._backend.to_str()

    def token_id(self, text: str) -> int | None:
        return self._backend.token_to_id(text) if text else None

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Encode text, turning special-token strings into their ids."""
        return _encode(self._backend, text, add_special_tokens)

    def encode_plain(self, text: str) -> list[int]:
        """Encode text, keeping special-token strings as ordinary text."""
        return _encode(self._plain_backend, text, False)

    def with_raw_bos(self, ids: list[int]) -> list[int]:
        """Prepend the family's bos to the ids of a text, unless a special token opens it, as in a rendered chat."""
        return ids if self.raw_bos_id is None or (ids and ids[0] in self.special_ids) else [self.raw_bos_id, *ids]

    def far_exceeds(self, texts: Iterable[str], limit: int) -> bool:
        """Return whether the texts hold over twice `limit` tokens. Tokenising stops as soon as that is known."""
        texts = list(texts)
        if sum(map(len, texts)) <= 8 * limit:
            return False
        count, piece = 0, max(4 * limit, 4096)
        for text in texts:
            for start in range(0, len(text), piece):
                count += len(self.encode(text[start : start + piece]))
                if count > 2 * limit:
                    return True
        return False

    def decode(self, ids: Sequence[int], skip_special: bool = True) -> str:
        """Decode ids. Unknown ids decode to nothing, and invalid UTF-8 to U+FFFD."""
        size = self.size
        known = [each % size for each in ids] if self._wrap_ids else [each for each in ids if 0 <= each < size]
        return self._backend.decode(known, skip_special_tokens=skip_special)

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's bytes, which may be part of a character."""
        token_id = token_id % self.size if self._wrap_ids else token_id
        if token_id in self._added:
            return self._added[token_id].encode()
        token = self._backend.id_to_token(token_id) if 0 <= token_id < self.size else None
        if token is None:
            return b""
        if isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel):
            table = _byte_table()
            return b"".join(table.get(character) or character.encode() for character in token)
        if byte := _FALLBACK_BYTE.fullmatch(token):
            return bytes.fromhex(byte[1])
        # Other decoders drop the space before a first token, so decode it as a second one.
        return self.decode([token_id, token_id])[len(self.decode([token_id])) :].encode()

    @functools.cached_property
    def _plain_backend(self) -> tokenizers.Tokenizer:
        # Use a copy: `encode_special_tokens` affects the whole tokenizer, which other threads are using.
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        return backend


def _encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    text = well_formed(text)
    if len(text) < _LONG_TEXT:
        return backend.encode(text, add_special_tokens=add_special_tokens).ids
    return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids  # This call frees the GIL.


def _frame(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """Return the ids that the model expects before and after any text: [CLS] and [SEP] for BERT, none for LLaDA."""
    sample = backend.encode("a")
    own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else ([], [])


def _load(folder: Path, bpe_split: str | None) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if bpe_split and not path.is_file() and (folder / "vocab.json").is_file():
        return _byte_level_bpe(folder, bpe_split)
    if not path.is_file():
        raise CheckpointError(f"{path} is missing{', and so is vocab.json' if bpe_split else ''}.")
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(f"{path} is not a readable tokenizer ({error}).") from error
    backend.no_truncation()
    backend.no_padding()
    return backend


def _byte_level_bpe(folder: Path, split: str) -> tokenizers.Tokenizer:
    try:
        model = tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    except Exception as error:
        raise CheckpointError(f"vocab.json and merges.txt in {folder} are not readable ({error}).") from error
    backend, steps = tokenizers.Tokenizer(model), tokenizers.pre_tokenizers
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(split), "isolated"), steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _read_config(folder: Path) -> dict[str, Any]:
    paths = (folder / "special_tokens_map.json", folder / "tokenizer_config.json")
    return {key: value for path in paths if path.exists() for key, value in read_json(path).items() if value}


def _add_declared_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """Add the tokens that only tokenizer_config.json has, as transformers does."""
    try:
        declared = {int(number): each for number, each in config.get("added_tokens_decoder", {}).items()}
        for number, fields in sorted(declared.items()):
            if backend.token_to_id(fields["content"]) is None:
                backend.add_tokens([tokenizers.AddedToken(**fields)])
                if backend.token_to_id(fields["content"]) != number:
                    raise ValueError(f"tokenizer.json cannot give {fields['content']!r} the id {number}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"added_tokens_decoder in tokenizer_config.json does not fit ({error}).") from error


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Return `bos_token`, `eos_token` and so on. The files give each as a string or an object with `content`."""
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)}


@functools.cache
def _byte_table() -> dict[str, bytes]:
    """Return byte-level BPE's table: a printable byte is its own character, and the others start at U+0100."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): bytes([b]) for b in printable} | {chr(256 + i): bytes([b]) for i, b in enumerate(others)}
