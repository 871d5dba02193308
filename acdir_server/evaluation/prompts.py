"""Building a problem's prompt: its instruction, its few-shot examples, and the options that likelihood scores.

A chat model gets the examples as earlier turns. Without a chat template, and for likelihood, the prompt is one text
in lm-eval's format, which the published scores of base models use.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Literal

from acdir_server.metrics.choices import BLANK
from acdir_server.metrics.item import Item, ask, last_user_turn, with_question
from acdir_server.metrics.references import without_gsm8k_marks
from acdir_server.text.prompts import flatten

_INSTRUCTIONS = {
    "choice": "Answer with the letter of the best option.",
    "code": "Write the whole Python function, in one code block.",
    "summary": "Summarize the text above.",
}
_INSTRUCTIONS_FOR_SEVERAL = {
    "all": "Answer with the letters of all the right options. There may be one or several.",
    "ordered": "Answer with the letters of the options, in the right order.",
}
_MMLU_HEADING = "The following are multiple choice questions (with answers) about {}."
_MBPP_TASK = "You are an expert Python programmer, and here is your task: {} Your code should pass these tests:\n\n{}"


@dataclass(frozen=True)
class Wording:
    task: str
    instruction: str | None = None  # None selects the default for the problem's kind.
    is_chat: bool = True
    likelihood_of: Literal["letter", "text"] | None = None

    def pose(self, item: Item, examples: Sequence[Item] = ()) -> Item:
        if self.likelihood_of or (not self.is_chat and (examples or item.kind != "answer")):
            return self._as_text(item, examples)
        shots = [
            message
            for example in examples
            for message in (*self._turns(example), {"role": "assistant", "content": _chat_reply(example)})
            if message["role"] != "system"
        ]
        turns = self._turns(item)
        opening = int(turns[0]["role"] == "system")
        return replace(item, messages=[*turns[:opening], *shots, *turns[opening:]])

    def _turns(self, item: Item) -> list[dict[str, str]]:
        question = item.messages[last_user_turn(item.messages)]["content"]
        if item.code and item.code.stub:
            question = f"```python\n{item.code.stub.strip()}\n```"
        elif item.code and item.code.shown_tests:
            question += f"\n\nYour code must pass these tests:\n{item.code.shown_tests}"
        elif item.code and item.code.entry_point and item.code.entry_point not in question:
            question += f"\n\nName the function `{item.code.entry_point}`."
        usual = (item.options and _INSTRUCTIONS_FOR_SEVERAL.get(item.needs)) or _INSTRUCTIONS.get(item.kind)
        instruction = usual if self.instruction is None else self.instruction
        return with_question(item.messages, f"{question}\n\n{instruction}" if instruction else question)

    def _as_text(self, item: Item, examples: Sequence[Item]) -> Item:
        """Return the item as plain text. The instruction goes first, so that the text ends where the answer begins."""
        heading = self.instruction
        if heading is None and self.task == "mmlu" and item.subject:
            heading = _MMLU_HEADING.format(item.subject.replace("_", " "))
        solved = list(map(self._solved, examples))
        if self._fills_blank(item):
            return _with_filled_blanks(item, "".join(f"{text}\n\n" for text in (heading, *solved) if text))
        text = "\n\n".join(filter(None, (heading, *solved, self._context(item))))
        if self.likelihood_of:
            return replace(item, messages=ask(text), continuations=self._continuations(item))
        ends = {"answer": "\nQuestion:", "choice": "\n\n", "summary": "\n\n"}
        return replace(item, messages=ask(text), reply_end=ends.get(item.kind))

    def _fills_blank(self, item: Item) -> bool:
        return item.has_blank and self.likelihood_of == "text" and self.task == "file"

    def _solved(self, example: Item) -> str:
        if not self._fills_blank(example):
            return self._context(example) + self._target(example)
        before, after = _around_blank(example)
        return before + example.options[ascii_uppercase.index(example.references[0])] + after

    def _context(self, item: Item) -> str:
        question = flatten(item.messages)
        if item.code:
            shown = item.code.shown_tests
            return item.code.stub or f"{_MBPP_TASK.format(question, shown) if shown else question}\n[BEGIN]\n"
        if self.likelihood_of == "text":
            stem = flatten(with_question(item.messages, item.stem))
            return stem if self.task == "hellaswag" else f"Question: {stem}\nAnswer:"
        forms = {"choice": "{}\nAnswer:", "summary": "{}\nSummary:", "answer": "Question: {}\nAnswer:"}
        return forms[item.kind].format(question)

    def _continuations(self, item: Item) -> tuple[str, ...]:
        options = item.options if self.likelihood_of == "text" else ascii_uppercase[: len(item.options)]
        return tuple(f" {option}" for option in options)

    def _target(self, example: Item) -> str:
        if example.worked_reply and not self.likelihood_of:
            paragraph = re.sub(r"\n\s*\n", "\n", example.worked_reply)  # A blank line may end the reply.
            return example.worked_reply if example.code else f" {paragraph}"
        if example.code:
            return f"{example.solution}" if example.code.stub else f"{example.solution}\n[DONE]"
        if example.options and example.needs == "any":
            return self._continuations(example)[ascii_uppercase.index(example.references[0])]
        return f" {_chat_reply(example)}"


def _around_blank(item: Item) -> tuple[str, str]:
    """Return the problem's text before its blank, and the text after it."""
    text = flatten(with_question(item.messages, item.stem))
    *_, blank = BLANK.finditer(text)
    return text[: blank.start()], text[blank.end() :]


def _with_filled_blanks(item: Item, opening: str) -> Item:
    """Return the item with each option in the blank. The rest of the sentence is scored, as in lm-eval's WinoGrande.

    Where no word follows the blank, the option itself is scored.
    """
    before, after = _around_blank(item)
    before = opening + before
    if any(map(str.isalnum, after)) or not before.strip():
        contexts = tuple(before + option for option in item.options)
        continuations = (after or ".",) * len(contexts)
    else:
        contexts = (before.rstrip(" "),) * len(item.options)
        continuations = tuple(before[len(contexts[0]) :] + option + after for option in item.options)
    return replace(item, messages=ask(f"{before}_{after}"), contexts=contexts, continuations=continuations)


def _chat_reply(example: Item) -> str:
    if example.worked_reply:
        return example.worked_reply
    if example.code:
        return f"```python\n{(example.code.stub + (example.solution or '')).strip()}\n```"
    if example.kind != "answer" or not example.solution:
        return example.answer
    return without_gsm8k_marks(example.solution, r"The answer is \boxed{{}}.")  # As the instruction asks.
