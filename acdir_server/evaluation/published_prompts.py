"""The prompts of benchmarks whose scores are published under one fixed wording. `--instruction` replaces the opening.

The texts are the benchmarks' own: GPQA's from OpenAI's simple-evals, and the others from their authors' scripts. Where
those have one form for a chat API and one for plain text, `is_chat` selects the form.
"""

from collections.abc import Sequence
from dataclasses import replace
from string import ascii_uppercase

from acdir_server.evaluation.prompts import Wording
from acdir_server.metrics.item import Item, ask, last_user_turn, with_question
from acdir_server.metrics.public_sets import EVALPLUS_TASKS

_GPQA = (
    "Answer the following multiple choice question. The last line of your response should be of the following format: "
    "'Answer: $LETTER' (without quotes) where LETTER is one of {}. Think step by step before answering."
)
_MMLU_PRO = "The following are multiple choice questions (with answers){}. Think step by step and then "
_MMLU_PRO_CHAT = _MMLU_PRO + 'output the answer in the format of "The answer is (X)" at the end.'
_MMLU_PRO_TEXT = _MMLU_PRO + 'finish your answer with "the answer is (X)" where X is the correct letter choice.\n'
_STEP_BY_STEP = "Let's think step by step."
_EVALPLUS = "Please provide a self-contained Python script that solves the following problem in a markdown code block:"


class _Published(Wording):
    def _opening(self, published: str, gap: str = "\n\n") -> str:
        text = published if self.instruction is None else self.instruction
        return text and text + gap


class Gpqa(_Published):
    def pose(self, item: Item, examples: Sequence[Item] = ()) -> Item:
        letters = ascii_uppercase[: max(len(item.options), 4)]  # Still ABCD where a repeated option was dropped.
        text = f"{self._opening(_GPQA.format(letters))}{item.stem}\n\n{_listed(item, ')')}"
        return replace(item, messages=with_question(item.messages, text))


class MmluPro(_Published):
    def pose(self, item: Item, examples: Sequence[Item] = ()) -> Item:
        about = f" about {item.subject}" if item.subject else ""
        opening = self._opening((_MMLU_PRO_CHAT if self.is_chat else _MMLU_PRO_TEXT).format(about))
        solved = "".join(f"{self._question(each)}{_worked_answer(each)}\n\n" for each in examples)
        text = f"{opening}{solved}{self._question(item)}{_STEP_BY_STEP}"
        if self.is_chat:
            return replace(item, messages=with_question(item.messages, f"{text}\n\n"))
        return replace(item, messages=with_question(item.messages, text), reply_end="Question:")

    def _question(self, item: Item) -> str:
        gap = " " if self.is_chat else "\n"
        return f"Question:{gap}{item.stem}\nOptions:{gap}{_listed(item, '.')}\nAnswer: "


class EvalPlus(_Published):
    def pose(self, item: Item, examples: Sequence[Item] = ()) -> Item:
        problem = item.messages[last_user_turn(item.messages)]["content"]
        if item.code and item.code.stub:
            problem = item.code.stub.strip()
        elif item.code:
            problem = f'"""\n{problem}\n{item.code.shown_tests}\n"""'
        if self.is_chat:
            text = self._opening(_EVALPLUS, "\n") + f"```python\n{problem}\n```"
            return replace(item, messages=with_question(item.messages, text))
        next_problem = None if item.code and item.code.stub else '\n"""'
        return replace(item, messages=ask(f"{self._opening('')}{problem}\n"), reply_end=next_problem)


def _listed(item: Item, mark: str) -> str:
    return "\n".join(f"{letter}{mark} {text}" for letter, text in zip(ascii_uppercase, item.options, strict=False))


def _worked_answer(example: Item) -> str:
    return (example.worked_reply or f"{_STEP_BY_STEP} The answer is ({example.answer}).").removeprefix("A: ")


WORDINGS: dict[str, type[Wording]] = {"gpqa": Gpqa, "mmlu_pro": MmluPro, **dict.fromkeys(EVALPLUS_TASKS, EvalPlus)}
