"""Building a prompt's token ids from messages or raw text."""

import hashlib
import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from acdir_server.errors import RequestError
from acdir_server.settings import DecodingSettings
from acdir_server.settings.tools import Tool
from acdir_server.text.escaping import Escaper
from acdir_server.text.fim import text_encoder
from acdir_server.text.messages import Message, as_turns, check_results_follow_calls, uses_tools
from acdir_server.text.reasoning import THOUGHT_MARKERS
from acdir_server.text.tokenizer import Tokenizer, well_formed
from acdir_server.text.tool_parsers import template_format
from acdir_server.text.tool_parsers.base import CallFormat
from acdir_server.text.tool_parsers.generic import GENERIC_FORMAT, as_ordinary_turns

MATH_INSTRUCTION = "Solve this step by step, and put the final answer in \\boxed{}."

PROMPT_SETTINGS = {
    "use_chat_template",
    "chat_template_kwargs",
    "add_special_tokens",
    "flatten_messages",
    "prompt_style",
}
_ENDING_TOKENS = 16  # Enough for a marker that is spelt in bytes.
_PLAIN_TURN_MARKERS = ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>")


@dataclass(frozen=True)
class Prompt:
    """The ids before and after the canvas. `chars` and `sha256` are of the user's text, without any template."""

    ids: tuple[int, ...]
    suffix_ids: tuple[int, ...]
    chars: int
    sha256: str
    stops: tuple[str, ...] = ()  # Text that ends the reply, beside the request's `stop`.
    is_prefilled: bool = False  # The reply continues a final assistant message, which no critic judges.
    ending: str | None = None  # A chat's prefill, or else its last few tokens as text. None for a raw prompt.


def flatten(messages: Sequence[Mapping[str, str]]) -> str:
    return "\n".join(message["content"] for message in messages if message["content"])


def native_call_format(tokenizer: Tokenizer, settings: DecodingSettings) -> CallFormat | None:
    """Return the format of the template's own tool calls, or None if tools need the generic prompt."""
    has_roles = settings.use_chat_template and not settings.flatten_messages
    return template_format(tokenizer.chat_template) if has_roles and tokenizer.chat_template else None


def chat_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    settings: DecodingSettings,
    add_generation_prompt: bool | None = None,
    tools: Sequence[Tool] = (),
) -> Prompt:
    """Render a chat as the model was trained to see it.

    A final assistant message is continued, unless `add_generation_prompt` is given: then every turn is closed.
    """
    turns, declared = as_turns(messages), [tool.as_json() for tool in tools]
    text = flatten(turns)
    if not text.strip():
        raise RequestError("The prompt is empty. Send at least one message with text.", "messages")
    last, is_closed = turns[-1], bool(messages[-1].get("is_closed"))  # A closed message is answered, not continued.
    add_generation_prompt = True if is_closed else add_generation_prompt
    if "tool_calls" in last and add_generation_prompt is None:
        raise RequestError("The last message has tool calls. Add a message with the role tool for each.", "messages")
    if calls_and_tools := [call["function"] for turn in turns for call in turn.get("tool_calls", ())] + declared:
        text += well_formed(json.dumps(calls_and_tools, ensure_ascii=False))
    ids = _encode_chat(tokenizer, turns, declared, settings, add_generation_prompt)
    is_prefilled = last["role"] == "assistant" and bool(last["content"].strip()) and not is_closed
    ending = last["content"] if is_prefilled else tokenizer.decode(ids[-_ENDING_TOKENS:], skip_special=False)
    prompt = replace(_prompt(ids, [], text, "messages"), is_prefilled=is_prefilled, ending=ending)
    if settings.use_chat_template:
        return replace(prompt, stops=(tokenizer.plain_turn_end,)) if tokenizer.plain_turn_end else prompt
    return _framed(tokenizer, prompt, is_text=True) if settings.add_special_tokens else prompt


def raw_prompt(
    tokenizer: Tokenizer,
    prompt: str | Sequence[int],
    suffix: str | None = None,
    add_special_tokens: bool = True,
    is_document: bool = False,
) -> Prompt:
    """Encode a prompt without a template. Special-token strings are honoured, except in a user's document."""
    encode = text_encoder(tokenizer, is_document)
    if isinstance(prompt, str):
        ids, text = encode(prompt), well_formed(prompt)
    else:
        ids, text = list(prompt), tokenizer.decode(prompt, skip_special=False)
    given = _prompt(ids, encode(suffix) if suffix else [], text, "prompt")
    return _framed(tokenizer, given, isinstance(prompt, str)) if add_special_tokens else given


def _framed(tokenizer: Tokenizer, prompt: Prompt, is_text: bool) -> Prompt:
    """Add the tokenizer's special tokens around prompt, canvas and suffix, unless the user has written them."""
    opening, closing = map(tuple, tokenizer.frame)
    ids = tuple(tokenizer.with_raw_bos(list(prompt.ids))) if is_text else prompt.ids
    suffix_ids = prompt.suffix_ids
    return replace(
        prompt,
        ids=ids if ids[: len(opening)] == opening else opening + ids,
        suffix_ids=suffix_ids if suffix_ids[-len(closing) :] == closing else suffix_ids + closing,
    )


def _prompt(ids: list[int], suffix_ids: list[int], text: str, field: str) -> Prompt:
    if not ids and not suffix_ids:
        raise RequestError("The prompt is empty. Send at least one token.", field)
    return Prompt(tuple(ids), tuple(suffix_ids), len(text), hashlib.sha256(text.encode()).hexdigest())


def _ask_for_steps(turns: list[Message]) -> None:
    asker = next((turn for turn in reversed(turns) if turn["role"] == "user"), turns[0])
    asker["content"] = f"{asker['content'].rstrip()}\n\n{MATH_INSTRUCTION}"


def _encode_chat(
    tokenizer: Tokenizer,
    turns: list[Message],
    tools: list[Any],
    settings: DecodingSettings,
    add_generation_prompt: bool | None,
) -> list[int]:
    """Render and encode a chat. The request's text is escaped first, so only the template writes special tokens."""
    has_tools = bool(tools) or uses_tools(turns)
    native = native_call_format(tokenizer, settings) if has_tools else None
    if native and native.drops_lone_results:
        check_results_follow_calls(turns)
    escaper = _tool_escaper(tokenizer, native or GENERIC_FORMAT) if has_tools else Escaper(tokenizer)
    turns, tools = [_escaped(turn, escaper) for turn in turns], escaper.escape(tools, markers_too=True)
    is_flat = settings.flatten_messages or not settings.use_chat_template
    if has_tools and not native:
        turns, tools = as_ordinary_turns(turns, tools, None if is_flat else tokenizer.chat_template), []
    if is_flat:
        turns = [{"role": "user", "content": flatten(turns)}]
    if settings.prompt_style == "math":
        _ask_for_steps(turns)
    if not settings.use_chat_template:
        return escaper.encode(flatten(turns))
    variables = escaper.escape(settings.chat_template_kwargs)
    return escaper.encode(_render(tokenizer, turns, tools, variables, add_generation_prompt))


def _tool_escaper(tokenizer: Tokenizer, calls: CallFormat) -> Escaper:
    turn_markers = _PLAIN_TURN_MARKERS if tokenizer.plain_turn_end else ()
    source = tokenizer.chat_template.source if tokenizer.chat_template else ""
    thought_markers = [each for each in THOUGHT_MARKERS if each in source or tokenizer.token_id(each) is not None]
    return Escaper(tokenizer, (*calls.markers, *thought_markers, *turn_markers), calls.opener)


def _escaped(turn: Message, escaper: Escaper) -> Message:
    """Escape a turn. Markers stay in a system prompt, which may explain them, and in the model's own earlier text."""
    own = ("content", "reasoning_content") if turn["role"] in ("system", "assistant") else ()
    return {key: escaper.escape(value, markers_too=key not in own) for key, value in turn.items()}


def _render(
    tokenizer: Tokenizer,
    turns: list[Message],
    tools: list[Any],
    variables: Mapping[str, Any],
    add_generation_prompt: bool | None,
) -> str:
    template = tokenizer.chat_template
    if template is None:
        raise RequestError(
            "This model's tokenizer has no chat template. Turn use_chat_template off, or send a raw prompt.",
            "use_chat_template",
        )
    *earlier, last = turns
    if last["role"] != "assistant" or add_generation_prompt is not None:
        return template.render(turns, add_generation_prompt is not False, variables, tools)
    # Cut the rendering where the last message ends. The space after the mark shows whether the template trims.
    mark = uuid.uuid4().hex
    rendered = template.render([*earlier, {**last, "content": f"{last['content']}{mark} "}], False, variables, tools)
    before, found, after = rendered.partition(mark)
    if not found:
        raise RequestError("The chat template drops a final assistant message. End with a user message.", "messages")
    return before.rstrip() if last["content"].strip() and not after.startswith(" ") else before
