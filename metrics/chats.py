"""Questions that are chats, in OpenAI's layout or ShareGPT's."""

import re
from collections.abc import Sequence
from typing import Any

from .records import DataError, Record
from .references import clean_text
from .scorers import score_contains
from .spelling import fold

Messages = list[dict[str, str]]
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}


def read_chat(turns: Any, record: Record) -> Messages:
    return [_message(turn, record) for turn in (turns if isinstance(turns, list) else [None])]


def _message(turn: Any, record: Record) -> dict[str, str]:
    match turn:
        case {"role": str(role), "content": content} | {"from": str(role), "value": content}:
            parts = content if isinstance(content, list) else [{"text": content}]
            if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
                text = "\n".join(part["text"] for part in parts)
                return {"role": _ROLES.get(fold(role), fold(role)), "content": clean_text(text)}
    raise DataError(f"{record.place}: the question must be text, or messages with a `role` and text as `content`.")


def final_reply(messages: Messages) -> str | None:
    """Return the chat's final assistant message, or None."""
    return messages[-1]["content"] if len(messages) > 1 and messages[-1]["role"] == "assistant" else None


def are_prefills(replies: Sequence[str], references: Sequence[list[str]]) -> bool:
    """Return whether the chats' final assistant turns are prefills to continue, and not gold replies."""
    if all(score_contains(reply, each).correct for reply, each in zip(replies, references, strict=True)):
        return False
    return len(set(replies)) == 1 and (len(replies) > 1 or not re.search(r"[.!?}\d]$", replies[0]))
