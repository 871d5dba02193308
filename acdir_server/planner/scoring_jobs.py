"""Turns items to score into jobs. Items with the same context share a job, and so can share masked passes."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import RequestError
from acdir_server.jobs import Job, Scoring, count_masks
from acdir_server.settings import RequestSettings, ScoringSettings
from acdir_server.text.continuations import TextOrIds, split_ids
from acdir_server.text.prompts import Prompt, raw_prompt

# A context and its continuation: as a pair, or as a mapping with those two keys.
ScoredItem = tuple[TextOrIds, TextOrIds] | Mapping[str, TextOrIds]
_MAX_MASKED_TOKENS = 2**20  # Per job, summed over its masks. Bounds the job's memory and planning time.
_MAX_MASKS = 2**12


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
    by_context: dict[tuple[int, ...], list[tuple[int, tuple[int, ...]]]] = defaultdict(list)
    for index, item in enumerate(items):
        given_context, given_continuation = _parse_item(item, index, config)
        context, continuation = split_ids(config.tokenizer, given_context, given_continuation)
        if request.add_special_tokens and isinstance(given_context, str):
            context = config.tokenizer.with_raw_bos(context)
        by_context[tuple(context)].append((index, tuple(continuation)))
    jobs: list[Job] = []
    for ids, members in by_context.items():
        prompt = _context_prompt(config, ids, request.add_special_tokens)
        for index, own in members:
            _check_size(config, prompt, own, index, request.samples)
        for part in _split_into_jobs(members, request.samples):
            indices, continuations = zip(*part, strict=True)
            scoring = Scoring(indices, continuations, request.samples, request.is_greedy)
            jobs.append(Job(request_id, len(jobs), prompt, settings, retry_count, received, scoring=scoring))
    return jobs


def _parse_item(item: Any, index: int, config: EngineConfig) -> tuple[TextOrIds, TextOrIds]:
    match item:
        case {"context": context, "continuation": continuation} | [context, continuation]:
            pass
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
    return context, continuation


def _context_prompt(config: EngineConfig, context: tuple[int, ...], add_special_tokens: bool) -> Prompt:
    """Return the context as a prompt. An empty context becomes the bos token, or else eos, as in lm-eval."""
    tokenizer, eos = config.tokenizer, config.special.eos
    if not context:
        bos = tokenizer.token_id(tokenizer.named_tokens.get("bos_token", ""))
        context = tuple(tokenizer.frame[0]) or tuple(token for token in (bos, eos) if token is not None)[:1]
    prompt = raw_prompt(tokenizer, context, None, add_special_tokens)
    return replace(prompt, suffix_ids=(eos,)) if config.card.eos_after_continuation and eos is not None else prompt


def _check_size(config: EngineConfig, prompt: Prompt, continuation: tuple[int, ...], index: int, samples: int) -> None:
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
    if count_masks(continuation, samples) * len(continuation) > _MAX_MASKED_TOKENS:
        most = _MAX_MASKED_TOKENS // len(continuation)
        raise RequestError(f"Item {index} is too long for {samples} samples. Use at most {most}.", "samples")


def _split_into_jobs(
    members: list[tuple[int, tuple[int, ...]]], samples: int
) -> Iterator[list[tuple[int, tuple[int, ...]]]]:
    start = masks = tokens = 0
    for place, (_, continuation) in enumerate(members):
        own = count_masks(continuation, samples)
        if place > start and (masks + own > _MAX_MASKS or tokens + own * len(continuation) > _MAX_MASKED_TOKENS):
            yield members[start:place]
            start, masks, tokens = place, 0, 0
        masks, tokens = masks + own, tokens + own * len(continuation)
    yield members[start:]
