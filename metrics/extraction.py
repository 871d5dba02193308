"""Finding the final answer in a reply or a worked solution."""

import re
from collections.abc import Iterator

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*(?:(?P<box>\{)|(?P<bare>\w[\w.]*)(?=\$))|\\.|[{}]")
# Diffusion models damage the command too: `\.boxed{`, `boxed{`, `\box{`, `\boxed(`, `\boxed 5`.
_BOX_START = re.compile(r"(?:\\\W?|(?<![a-z]))(?:boxed|fbox)[ \t]*[{(]|\\box[a-z]*[ \t]*\{|\\boxed[ \t]*(?=[-\d])")
_BOX_END = re.compile(r"\n|\. |</|\\[)\]]|(?<=[^\\])\$")
_ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# GSM8K's last line. A Markdown heading, such as "#### 1. Add them", is not one.
_MARKED = re.compile(r"####[ \t]*(-?\$?\d[\d,]*(?:\.\d+)?)\.?[ \t]*$", re.MULTILINE)
_STATED = re.compile(r"(?:answer(?: is\b:?|[*\"]*:)|答案(?:[是为][:：]?|[:：]))(?:\s|\*\*)*(?=\S)", re.IGNORECASE)
_BETWEEN_BOXES = re.compile(r"\}(?:[ \t$,*]|\\[(), ]|\\quad){0,9}(?:(and|or)(?:[ \t$*]|\\\(){1,9})?\\boxed\{")
_THOUGHT_START = re.compile(r"""(?<![`'"])(?:<think(?:ing)?>|\[THINK]|◁think▷)""")  # A quoted tag is a mention.
_THOUGHT_END = re.compile(r"</think(?:ing)?>|\[/THINK]|◁/think▷")
_TEXT_COMMAND = re.compile(r"\\(?:text|math)(?:bf|rm|it)?\s*\{([^{}]*)\}")


def last_boxed(text: str) -> str | None:
    """Return the content of the last complete `\\boxed{...}`."""
    last: tuple[int, int] | None = None
    opened: list[int | None] = []  # For each open brace: the start of its box's content, or None outside a box.
    for token in _BOX_OR_BRACE.finditer(text):
        if token["bare"]:
            last = token.span("bare")
        elif token["box"] or token[0] == "{":
            opened.append(token.end() if token["box"] else None)
        elif token[0] == "}" and opened and (start := opened.pop()) and (last is None or start > last[0]):
            last = (start, token.start())
    return text[slice(*last)].strip() if last else None


def marked_answer(text: str) -> str | None:
    """Return the answer that a worked solution marks: in a box, or after `####`."""
    return last_boxed(text) or next((found.replace(",", "") for found in reversed(_MARKED.findall(text))), None)


def final_box(reply: str) -> str | None:
    """Return the content of the last box, even if damaged. Empty boxes, as in an echoed instruction, are skipped."""
    return next(boxes_from_last(reply), None)


def boxes_from_last(reply: str) -> Iterator[str]:
    """Yield the content of the reply's boxes, starting with the last."""
    reply = reply.replace("\boxed", r"\boxed")  # With a backspace, which JSON makes of an unescaped `\b`.
    starts = list(_BOX_START.finditer(reply))[-20:]
    ends = [start.start() for start in starts[1:]] + [len(reply)]
    for start, end in reversed(list(zip(starts, ends, strict=False))):
        rest = reply[start.end() : end]
        content = last_boxed(r"\boxed{" + rest)
        if content is None:
            content = _BOX_END.split(rest.strip(), maxsplit=1)[0].strip().rstrip(".>")
            content = content if re.search(r"[(\[]", content) else content.rstrip(")]")
            content += "}" * (content.count("{") - content.count("}"))
        if content.strip("{} "):
            yield content


def joined_boxes(reply: str) -> str:
    """Return the reply with each row of boxes, such as `\\boxed{A} and \\boxed{C}`, as one box."""
    return _BETWEEN_BOXES.sub(lambda found: f" {found[1]} " if found[1] else ", ", reply)


def closing_boxes(reply: str) -> list[str]:
    """Return the boxes' contents in the last line that has any, as in `x = \\boxed{2} or x = \\boxed{3}`."""
    line = next((line for line in reversed(reply.splitlines()) if r"\boxed" in line), "")
    return [box for part in line.split(r"\boxed")[1:][-20:] if (box := last_boxed(rf"\boxed{part}"))]


def opens_thought(prompt_end: str) -> bool:
    """Return whether a prompt ends in `<think>`, as the chat templates of some reasoning models make it."""
    return any(not prompt_end[found.end() :].strip() for found in _THOUGHT_START.finditer(prompt_end))


def after_reasoning(reply: str, starts_in_thought: bool = False) -> str:
    """Return what follows a reasoning model's `</think>`, without a thought that is never closed.

    With `starts_in_thought`, the opening tag was in the prompt.
    """
    *thoughts, rest = _THOUGHT_END.split(f"<think>{reply}" if starts_in_thought else reply)
    if opened := _THOUGHT_START.search(rest):
        has_lost_its_tag = rest.rstrip().endswith("</answer>")
        return rest if has_lost_its_tag else rest[: opened.start()].lstrip("\n")
    return rest.lstrip("\n") if thoughts else reply


def tagged_answer(reply: str) -> str | None:
    """Return the content of the last `<answer>` element."""
    return next((found.strip() for found in reversed(_ANSWER_TAG.findall(reply))), None) or None


def stated_answer(text: str) -> str | None:
    """Return the text after the last "answer is" or "Answer:"."""
    found = list(_STATED.finditer(text))
    rest = text[found[-1].end() :].strip() if found else None
    in_json = rest and found[-1][0].rstrip().endswith('":') and re.match(r'"[^"]*"|[^,}]+', rest)
    return in_json[0].strip('" \n') if in_json else rest


def without_text_commands(text: str) -> str:
    return _TEXT_COMMAND.sub(r"\1", text)
