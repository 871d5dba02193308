"""Plans the text between a prompt and a suffix: as a hole of masks, or through a left-to-right model's FIM tokens."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.length_search import LONGEST_HOLE
from acdir_server.errors import RequestError
from acdir_server.jobs import Hole
from acdir_server.settings import RequestSettings
from acdir_server.text.fim import marker_stops, own_markers, split_at_markers, text_encoder, with_markers
from acdir_server.text.prompts import Prompt, raw_prompt

_ANCHOR_TOKENS = 4


def prompt_around(
    config: EngineConfig, prefix: str | Sequence[int], suffix: str | None, is_document: bool, add_special_tokens: bool
) -> Prompt:
    """Return a raw prompt in the form in which this model reads a suffix. FIM markers in `prefix` may give one."""
    tokenizer, field = config.tokenizer, "suffix"
    own = own_markers(tokenizer) if config.card.block_causal else None
    if isinstance(prefix, str) and not (suffix or is_document):
        parts = split_at_markers(prefix)
        if parts and parts[0] != own:
            (_, prefix, suffix), is_document, field = parts, True, "prompt"
    if not (suffix and config.card.block_causal):
        return raw_prompt(tokenizer, prefix, suffix, add_special_tokens, is_document)
    if own is None:
        raise RequestError(
            f"{config.family_name} cannot see what follows a block, and its tokenizer has no FIM tokens. Leave the "
            "suffix out, or serve a bidirectional model such as LLaDA or Dream.",
            field,
        )
    encode = text_encoder(tokenizer, is_document)
    ids = with_markers(tokenizer, own, encode(prefix) if isinstance(prefix, str) else prefix, encode(suffix))
    return replace(raw_prompt(tokenizer, ids, None, add_special_tokens), stops=marker_stops(tokenizer))


def own_suffix(config: EngineConfig, prompt: Prompt) -> tuple[int, ...]:
    """Return the suffix without the tokenizer's closing tokens, such as BERT's [SEP]."""
    suffix, closing = prompt.suffix_ids, tuple(config.tokenizer.frame[1])
    return suffix[: -len(closing)] if closing and suffix[-len(closing) :] == closing else suffix


def unknown_hole(config: EngineConfig, prompt: Prompt, request: RequestSettings, block_length: int) -> Hole | None:
    """Return the hole whose length is to be found. There is none if the request fixes the length."""
    anchor = tuple(takewhile(lambda token: token != config.special.mask, own_suffix(config, prompt)[:_ANCHOR_TOKENS]))
    if not anchor or "gen_length" in request.model_fields_set or request.ignore_eos:
        return None
    room = config.context - len(prompt.ids) - len(prompt.suffix_ids)
    if request.min_tokens > LONGEST_HOLE:
        raise RequestError(
            f"The server finds the length of holes up to {LONGEST_HOLE} tokens. Lower min_tokens, or give gen_length.",
            "min_tokens",
        )
    if not block_length:  # The one block is the whole hole.
        return Hole(anchor, room, request.block_steps or request.steps)
    return Hole(anchor, room, 0 if request.block_steps or config.card.steps_per_block else request.steps)


def hole_ceiling(config: EngineConfig, hole: Hole, settings: RequestSettings) -> int:
    """Return the most masks that the hole can get. Only a form can widen it beyond what the search covers."""
    ceiling = min(settings.max_tokens or settings.gen_length, config.max_gen_length, hole.room)
    return ceiling if settings.structured_outputs else min(ceiling, LONGEST_HOLE)
