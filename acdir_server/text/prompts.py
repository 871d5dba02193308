"""Building a prompt's token ids from messages or raw text."""

import hashlib
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from acdir_server.errors import RequestError
from acdir_server.settings import DecodingSettings
from acdir_server.text.tokenizer import Tokenizer, well_formed

MATH_INSTRUCTION = "Solve this step by step, and put the final answer in \\boxed{}."

PROMPT_SETTINGS = {
    "use_chat_template",
    "chat_template_kwargs",
    "add_special_tokens",
    "flatten_messages",
    "prompt_style",
}

Message = dict[str, str]


@dataclass(frozen=True)
class Prompt:
    """The ids before and after the canvas. `chars` and `sha256` are of the user's text, without any template."""

    ids: tuple[int, ...]
    suffix_ids: tuple[int, ...]
    chars: int
    sha256: str
    stops: tuple[str, ...] = ()  # Text that ends the reply, beside the request's `stop`.
    is_prefilled: bool = False  # The reply continues a final assistant message, which no critic judges.


def flatten(messages: Sequence[Mapping[str, str]]) -> str:
    return "\n".join(message["content"] for message in messages if message["content"])


def chat_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, str]],
    settings: DecodingSettings,
    add_generation_prompt: bool | None = None,
) -> Prompt:
    """Render a chat as the model was trained to see it.

    A final assistant message is continued, unless `add_generation_prompt` is given: then every turn is closed.
    """
    turns = [_turn(message) for message in messages]
    text = flatten(turns)
    if not text.strip():
        raise RequestError("The prompt is empty. Send at least one message with text.", "messages")
    is_prefilled = turns[-1]["role"] == "assistant" and bool(turns[-1]["content"].strip())
    if settings.flatten_messages or not settings.use_chat_template:
        turns = [{"role": "user", "content": text}]
    if settings.prompt_style == "math":
        _ask_for_steps(turns)
    if settings.use_chat_template:
        ids = _apply_template(tokenizer, turns, settings.chat_template_kwargs, add_generation_prompt)
        prompt = replace(_prompt(ids, [], text, "messages"), is_prefilled=is_prefilled)
        return replace(prompt, stops=(tokenizer.plain_turn_end,)) if tokenizer.plain_turn_end else prompt
    prompt = replace(_prompt(_encode_text(tokenizer, flatten(turns)), [], text, "messages"), is_prefilled=is_prefilled)
    return _framed(tokenizer, prompt, is_text=True) if settings.add_special_tokens else prompt


def raw_prompt(
    tokenizer: Tokenizer, prompt: str | Sequence[int], suffix: str | None = None, add_special_tokens: bool = True
) -> Prompt:
    """Encode a prompt without a template. Special-token strings are honoured."""
    if isinstance(prompt, str):
        ids, text = tokenizer.encode(prompt), well_formed(prompt)
    else:
        ids, text = list(prompt), tokenizer.decode(prompt, skip_special=False)
    given = _prompt(ids, tokenizer.encode(suffix) if suffix else [], text, "prompt")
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


def _turn(message: Mapping[str, str]) -> Message:
    role, content = (message.get("role"), message.get("content")) if isinstance(message, Mapping) else (None, None)
    if not isinstance(role, str) or not isinstance(content, str | None):
        raise RequestError("Give each message as a mapping with the strings `role` and `content`.", "messages")
    turn = {"role": "system" if role == "developer" else well_formed(role), "content": well_formed(content or "")}
    if isinstance(reasoning := message.get("reasoning_content"), str):
        turn["reasoning_content"] = well_formed(reasoning)
    return turn


def _ask_for_steps(turns: list[Message]) -> None:
    asker = next((turn for turn in reversed(turns) if turn["role"] == "user"), turns[0])
    asker["content"] = f"{asker['content'].rstrip()}\n\n{MATH_INSTRUCTION}"


def _encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode_plain(text) if tokenizer.special_pattern.search(text) else tokenizer.encode(text)


def _apply_template(
    tokenizer: Tokenizer, turns: list[Message], variables: Mapping[str, Any], add_generation_prompt: bool | None
) -> list[int]:
    """Render and encode a chat. Special-token strings in user text are escaped, so only the template writes any."""
    mark = uuid.uuid4().hex  # Random, so that no user's text contains it.
    special = tokenizer.special_pattern

    def escape(value: Any) -> Any:
        if isinstance(value, str):
            return special.sub(lambda found: f"{mark}({found[0].encode().hex()})", value)
        if isinstance(value, Mapping):
            return {escape(key): escape(each) for key, each in value.items()}
        return [escape(each) for each in value] if isinstance(value, list) else value

    def unescape(text: str) -> str:
        return re.sub(rf"{mark}\((\w+)\)", lambda found: bytes.fromhex(found[1]).decode(), text)

    rendered = _render(tokenizer, escape(turns), escape(variables), add_generation_prompt)
    if mark not in rendered:
        return tokenizer.encode(rendered)
    ids: list[int] = []
    for index, piece in enumerate(special.split(rendered)):  # Text and special tokens alternate.
        ids += tokenizer.encode(piece) if index % 2 else tokenizer.encode_plain(unescape(piece))
    return ids


def _render(
    tokenizer: Tokenizer, turns: list[Message], variables: Mapping[str, Any], add_generation_prompt: bool | None
) -> str:
    template = tokenizer.chat_template
    if template is None:
        raise RequestError(
            "This model's tokenizer has no chat template. Turn use_chat_template off, or send a raw prompt.",
            "use_chat_template",
        )
    *earlier, last = turns
    if last["role"] != "assistant" or add_generation_prompt is not None:
        return template.render(turns, add_generation_prompt is not False, variables)
    # Cut the rendering where the last message ends. The space after the mark shows whether the template trims.
    mark = uuid.uuid4().hex
    rendered = template.render([*earlier, {**last, "content": f"{last['content']}{mark} "}], False, variables)
    before, found, after = rendered.partition(mark)
    if not found:
        raise RequestError("The chat template drops a final assistant message. End with a user message.", "messages")
    return before.rstrip() if last["content"].strip() and not after.startswith(" ") else before
