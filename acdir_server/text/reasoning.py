"""How models mark their thoughts. A new format is an entry in `THOUGHT_FORMATS`, and a value of --reasoning_parser."""

from dataclasses import dataclass

from acdir_server.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ThoughtFormat:
    opener: str
    closer: str
    label: str = ""  # Ordinary text that follows the opener, and is no part of the thoughts.
    can_recur: bool = False  # Whether thoughts may also follow text, a call or other thoughts.
    switch: str = ""  # The token with which a prompt asks for thoughts. Without it, a grammar admits none.

    @property
    def opening(self) -> str:
        return self.opener + self.label


_THINK_TAGS = ThoughtFormat("<think>", "</think>")
_CHANNEL = ThoughtFormat("<|channel>", "<channel|>", "thought", can_recur=True, switch="<|think|>")
THOUGHT_FORMATS = {"qwen3": _THINK_TAGS, "deepseek_r1": _THINK_TAGS, "gemma4": _CHANNEL}  # By vLLM's names.
THOUGHT_MARKERS = (_THINK_TAGS.opener, _THINK_TAGS.closer)  # Those that need not be special tokens.


def thought_format(name: str | None, tokenizer: Tokenizer) -> ThoughtFormat | None:
    """Return the format that --reasoning_parser names.

    The default is a format whose markers are special tokens, since without them a client could not find the answer.
    """
    if name is not None:
        return None if name == "none" else THOUGHT_FORMATS[name]
    formats = THOUGHT_FORMATS.values()
    return next((each for each in formats if tokenizer.token_id(each.closer) in tokenizer.special_ids), None)
