"""Turns items to score into jobs. Items with the same context share a job, and so can share masked passes."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import RequestError
from acdir_server.jobs import Job, Masks, Scoring, count_masks
from acdir_server.settings import RequestSettings, ScoringSettings
from acdir_server.text.continuations import TextOrIds, split_ids
from acdir_server.text.prompts import Prompt, raw_prompt

# A context, its continuation and optionally `masks`: as a tuple, or as a mapping with those keys.
ScoredItem = (
    tuple[TextOrIds, TextOrIds] | tuple[TextOrIds, TextOrIds, Sequence[Sequence[int]] | None] | Mapping[str, Any]
)
_MAX_MASKED_TOKENS = 2**20  # Per job, summed over its masks. Bounds the job's memory and planning time.
_MAX_MASKS = 2**12


class _Member(NamedTuple):
    """An item without its context."""

    item_index: int
    continuation: tuple[int, ...]
    masks: Masks  # Empty unless the item gives them.

    def mask_count(self, samples: int) -> int:
        return len(self.masks) or count_masks(self.continuation, samples)


def scoring_jobs(
    config: EngineConfig,
    items: Sequence[ScoredItem],
    request: ScoringSettings,
    settings: RequestSettings,
    retry_count: int,
) -> list[Job]:
    if config.card.canvas_length:
        raise RequestError(f"{config.family_name} defines no likelihood. Have it generate the answer instead.")
    if isinstance(items, str | Mapping) or not items:
        raise RequestError("Give a list of items, each with a context and a continuation.", "items")
    received, request_id = time.time(), uuid.uuid4().hex
    by_context: dict[tuple[tuple[int, ...], bool], list[_Member]] = defaultdict(list)
    for index, item in enumerate(items):
        given_context, given_continuation, given_masks = _parse_item(item, index, config)
        context, continuation = split_ids(config.tokenizer, given_context, given_continuation)
        if request.add_special_tokens and isinstance(given_context, str):
            context = config.tokenizer.with_raw_bos(context)
        masks = () if given_masks is None else _parse_masks(given_masks, len(continuation), index)
        if masks and settings.in_order:
            raise RequestError(f"{config.family_name} is scored from left to right. Leave out masks.", "items")
        by_context[tuple(context), bool(masks)].append(_Member(index, tuple(continuation), masks))
    jobs: list[Job] = []
    for (ids, has_masks), members in by_context.items():
        prompt = _context_prompt(config, ids, request.add_special_tokens)
        # The official estimator's frame. Given masks are scored in the frame of a generation, which has no such eos.
        if config.card.eos_after_continuation and config.special.eos is not None and not has_masks:
            prompt = replace(prompt, suffix_ids=(config.special.eos,))
        for member in members:
            _check_size(config, prompt, member, request.samples)
        for part in _split_into_jobs(members, request.samples):
            indices, continuations, given = zip(*part, strict=True)
            scoring = Scoring(indices, continuations, request.samples, request.is_greedy, given if has_masks else ())
            jobs.append(Job(request_id, len(jobs), prompt, settings, retry_count, received, scoring=scoring))
    return jobs


def _parse_item(item: Any, index: int, config: EngineConfig) -> tuple[TextOrIds, TextOrIds, Any]:
    match item:
        case {"context": context, "continuation": continuation, "masks": masks} | [context, continuation, masks]:
            pass
        case {"context": context, "continuation": continuation} | [context, continuation]:
            masks = None
        case _:
            raise RequestError(f"Item {index} is no context with a continuation. Give both.", "items")
    size = config.card.vocab_size
    for part in (context, continuation):
        are_ids = isinstance(part, list | tuple) and all(isinstance(each, int) and 0 <= each < size for each in part)
        if not (isinstance(part, str) or are_ids):
            raise RequestError(
                f"Item {index} holds neither text nor token ids from 0 to {size - 1}. Correct it.", "items"
            )
    if not continuation:
        raise RequestError(f"Item {index} has an empty continuation. Give at least one token to score.", "items")
    return context, continuation, masks


def _parse_masks(masks: Any, tokens: int, index: int) -> Masks:
    if not (isinstance(masks, list | tuple) and masks and all(isinstance(mask, list | tuple) for mask in masks)):
        raise RequestError(f"Item {index} has no list of masks. Give one or more, as in [[0, 1], [1]].", "items")
    if len(masks) > _MAX_MASKS or len(masks) * tokens > _MAX_MASKED_TOKENS:
        most = min(_MAX_MASKED_TOKENS // max(tokens, 1), _MAX_MASKS)
        raise RequestError(f"Item {index} has {len(masks)} masks. Give an item of its length at most {most}.", "items")
    for mask in masks:
        if not (mask and all(type(at) is int and 0 <= at < tokens for at in mask) and len(set(mask)) == len(mask)):
            raise RequestError(
                f"The continuation of item {index} has {tokens} tokens. Give each mask one or more different "
                f"positions from 0 to {tokens - 1}.",
                "items",
            )
    return tuple(map(tuple, masks))


def _context_prompt(config: EngineConfig, context: tuple[int, ...], add_special_tokens: bool) -> Prompt:
    """Return the context as a prompt. An empty context becomes the bos token, or else eos, as in lm-eval."""
    tokenizer, eos = config.tokenizer, config.special.eos
    if not context:
        bos = tokenizer.token_id(tokenizer.named_tokens.get("bos_token", ""))
        context = tuple(tokenizer.frame[0]) or tuple(token for token in (bos, eos) if token is not None)[:1]
    return raw_prompt(tokenizer, context, None, add_special_tokens)


def _check_size(config: EngineConfig, prompt: Prompt, member: _Member, samples: int) -> None:
    index, continuation, _ = member
    if not continuation:
        raise RequestError(f"Item {index} has no token in its continuation. Give at least one to score.", "items")
    if config.special.mask in continuation:
        raise RequestError(f"Item {index} has the mask token in its continuation. Take it out.", "items")
    length = len(prompt.ids) + len(continuation) + len(prompt.suffix_ids)
    if length > config.context:
        raise RequestError(
            f"This model's maximum context length is {config.context} tokens (--max_model_len), and item {index} takes "
            f"{length}. Shorten its context.",
            "items",
            "context_length_exceeded",
        )
    if member.mask_count(samples) * len(continuation) > _MAX_MASKED_TOKENS:
        most = _MAX_MASKED_TOKENS // len(continuation)
        raise RequestError(f"Item {index} is too long for {samples} samples. Use at most {most}.", "samples")


def _split_into_jobs(members: list[_Member], samples: int) -> Iterator[list[_Member]]:
    start = masks = tokens = 0
    for place, member in enumerate(members):
        own, continuation = member.mask_count(samples), member.continuation
        if place > start and (masks + own > _MAX_MASKS or tokens + own * len(continuation) > _MAX_MASKED_TOKENS):
            yield members[start:place]
            start, masks, tokens = place, 0, 0
        masks, tokens = masks + own, tokens + own * len(continuation)
    yield members[start:]
