"""Checks and encodes a request's `canvas`: texts, lists of token ids and holes, in the order of the reply."""

from collections.abc import Mapping, Sequence
from typing import Any

from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.schedule import divide_up
from acdir_server.errors import RequestError
from acdir_server.jobs import GivenCanvas
from acdir_server.planner.settings_checks import check_ids
from acdir_server.settings import RequestSettings

CanvasPart = str | Sequence[int] | Mapping[str, int]

_SHAPE = 'Give a list of texts, lists of token ids and holes such as {"masks": 3}.'
_CUT_OR_CHANGE_TEXT = ("stop", "stop_token_ids", "structured_outputs", "summary_truncate_repetition")


def given_canvas(config: EngineConfig, parts: Sequence[CanvasPart], settings: RequestSettings) -> GivenCanvas:
    _check_settings(config, settings)
    canvas = _encode(config, parts)
    if not canvas.holes:
        raise RequestError(f"canvas has no hole. {_SHAPE}", "canvas")
    if config.special.mask in canvas.tokens.values():
        raise RequestError('canvas holds the mask token, which is never filled. Use {"masks": 1}.', "canvas")
    ends = () if settings.ignore_eos else config.special.ends
    if any(token in ends and position < canvas.holes[-1].start for position, token in canvas.tokens.items()):
        raise RequestError("An end token in canvas would end the reply before a hole. Set ignore_eos.", "canvas")
    return canvas


def canvas_settings(
    canvas: GivenCanvas, request: RequestSettings, settings: RequestSettings, has_suffix: bool
) -> dict[str, int]:
    """Return the settings that a canvas decides. Only a hole that ends the canvas may hold an end token."""
    last, masks = canvas.holes[-1], sum(map(len, canvas.holes))
    length = masks + len(canvas.tokens)
    if has_suffix:
        raise RequestError("A request has a canvas or a suffix. Make the suffix the canvas's last text.", "suffix")
    if "gen_length" in request.model_fields_set and request.gen_length != length:
        raise RequestError(f"canvas has {length} tokens. Leave gen_length out.", "gen_length")
    if (settings.max_tokens or length) < length:
        raise RequestError(f"canvas has {length} tokens, and is never cut. Leave max_tokens out.", "max_tokens")
    unbroken = last.start if last.stop == length else last.stop
    return {"gen_length": length, "min_tokens": max(settings.min_tokens, 0 if settings.ignore_eos else unbroken)}


def with_steps_over_holes(canvas: GivenCanvas, request: RequestSettings) -> RequestSettings:
    """Return the request with `steps` scaled from the masks to the whole canvas, over which a schedule spreads them."""
    if not request.steps or request.block_steps:
        return request
    masks = sum(map(len, canvas.holes))
    length = masks + len(canvas.tokens)
    return request.model_copy(update={"steps": divide_up(length, divide_up(masks, request.steps))})


def _check_settings(config: EngineConfig, settings: RequestSettings) -> None:
    if config.card.block_causal:
        raise RequestError(f"{config.family_name} cannot see what follows a block. Leave canvas out.", "canvas")
    if settings.llada_fast_mode == "truncate_future":
        raise RequestError("truncate_future would hide part of the canvas. Use another llada_fast_mode.", "canvas")
    for name in _CUT_OR_CHANGE_TEXT:
        if getattr(settings, name):
            raise RequestError(f"{name} could cut or change the given text of a canvas. Turn it off.", name)
    if settings.edit_threshold not in (None, 1):
        raise RequestError("Editing could change the given text of a canvas. Set edit_threshold 1.", "edit_threshold")


def _encode(config: EngineConfig, parts: Sequence[CanvasPart]) -> GivenCanvas:
    if not isinstance(parts, list | tuple):
        raise RequestError(f"canvas is no list. {_SHAPE}", "canvas")
    if config.tokenizer.far_exceeds((part for part in parts if isinstance(part, str)), config.context):
        raise _too_long(config)
    tokens: dict[int, int] = {}
    holes: list[range] = []
    length = 0
    for index, part in enumerate(parts):
        ids = config.tokenizer.encode(part) if isinstance(part, str) else part
        size = _size(ids, index)
        if length + size > config.context:
            raise _too_long(config)
        if isinstance(ids, Mapping):
            holes.append(range(length, length + size))
        else:
            check_ids(config, ids, "canvas")
            tokens.update(enumerate(ids, length))
        length += size
    return GivenCanvas(tokens, tuple(holes))


def _size(part: Any, index: int) -> int:
    if isinstance(part, list | tuple) and all(type(token) is int for token in part):
        return len(part)
    if isinstance(part, Mapping) and part.keys() == {"masks"} and type(part["masks"]) is int and part["masks"] > 0:
        return part["masks"]
    raise RequestError(f"canvas[{index}] is not valid. {_SHAPE} A hole has at least one mask.", "canvas")


def _too_long(config: EngineConfig) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {config.context} tokens (--max_model_len), and canvas alone takes "
        "more. Shorten it.",
        "canvas",
        "context_length_exceeded",
    )
