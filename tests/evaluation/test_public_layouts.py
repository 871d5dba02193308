"""Files and replies that are common in public sets, and must neither stop a run nor be misread."""

import pytest

from tests.evaluation.rows import is_right, read_rows

LAYOUTS = {
    "GSM-Hard": {"input": "q", "code": "def solution(): return 2", "target": 2.0},
    "MathQA": {"Problem": "q", "correct": "2", "annotated_formula": "add(1, 1)", "linear_formula": "add(n0,n1)"},
    "MuSR": {"narrative": "n", "question": "q", "choices": ["a", "b"], "answer_index": 0, "answer_choice": "a"},
    "NuminaMath": {"source": "s", "problem": "q", "solution": "2", "messages": [{"role": "user", "content": "q"}]},
    "OlympiadBench": {"question": "q", "final_answer": ["2"], "modality": "Text-only"},
    "the question twice": {"question": "一加一是多少？", "problem": "一加一是多少？", "answer": 2},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_fields_that_no_prompt_needs_do_not_stop_the_run(tmp_path, name):
    [item] = read_rows(tmp_path, LAYOUTS[name])
    assert item.references in (["2"], ["A"])


@pytest.mark.parametrize("formula", ["B := 2I", "A/B", "[A] = 2", "[B]^2", r"B \text{ doubles}"])
def test_a_letter_that_is_stated_after_a_boxed_formula_wins(tmp_path, formula):
    [right, wrong] = read_rows(tmp_path, *({"question": "q", "choices": list("wxyz"), "answer": key} for key in "DB"))
    assert is_right(rf"\boxed{{{formula}}} Answer: D", right) and not is_right(rf"\boxed{{{formula}}} Answer: D", wrong)
    assert all(is_right(rf"\boxed{{{box}}}. Some think the answer is B.", right) for box in ("D", "(D) z"))


def test_several_options_may_be_joined_by_a_plus(tmp_path):
    [item] = read_rows(tmp_path, {"question": "q", "choices": list("wxyz"), "answer": ["A", "C"]})
    assert is_right("Answer: A+C", item) and not is_right("Answer: A+B+C", item)
