import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from acdir_server.metrics.datafile import read_items
from acdir_server.metrics.scorers import SCORERS, last_boxed, score_math


@pytest.mark.parametrize(("name", "count"), [("gsm8k/test", 1319), ("gsm8k/train", 7473), ("math500/test", 500)])
def test_every_reference_solution_is_right_and_is_wrong_against_another_answer(shared, name, count):
    path = shared / "data" / f"{name}.jsonl"
    rows, items = list(map(json.loads, path.read_bytes().splitlines())), read_items(path)
    assert len(items) == count
    answers = [item.references[0].removeprefix("x=") for item in items]
    for index, (row, item) in enumerate(zip(rows, items, strict=True)):
        solution = row.get("solution", row["answer"])
        other = next(answers[each] for each in range(index - 1, -count, -1) if answers[each] != answers[index])
        assert score_math(solution, item.references).correct, item.id
        assert not score_math(solution, [other]).correct, (item.id, other)


def test_an_answer_that_is_off_in_its_last_digit_is_wrong(shared):
    for reference in {item.references[0] for item in read_items(shared / "data" / "math500" / "test.jsonl")}:
        near = re.sub(r"\d(?=\D*$)", lambda digit: str((int(digit[0]) + 1) % 10), reference)
        if near != reference and "mbox" not in reference:  # There the last digit is a unit's, and units do not count.
            assert not score_math(f"So $\\boxed{{{near}}}$.", [reference]).correct, reference


@pytest.mark.parametrize(
    ("scorer", "reply", "reference", "right"),
    [
        ("math", r"\boxed{\dfrac{2}{4}}", "0.5", True),
        ("math", r"\boxed{\sqrt{8}}", r"2\sqrt{2}", True),
        ("math", r"\boxed{\$1{,}000}", "1000", True),
        ("math", r"\boxed{70.0}", "070", True),
        ("math", r"\boxed{0.333333}", "0.3333333333", True),
        ("math", r"\boxed{0.33}", "0.3333333333", False),
        ("math", r"\boxed{0.0000673}", "0.0000672", False),
        ("math", r"\boxed{10000001}", "10000000", False),
        ("math", r"\boxed{52}", "52_8", True),
        ("math", r"\boxed{52_{9}}", "52_8", False),
        ("math", r"\boxed{3}. No, wait: \boxed{4}", "3", False),
        ("math", r"\boxed{(1, 2)}", "(2, 1)", False),
        ("math", "First 3, then 4. She makes $18.00 a day.", "18", True),
        ("math", "First 18, then 4. So the total is 3.", "18", False),
        ("math", "It is −3.", "-3", True),
        ("math", "#### 1. Add them\nThe answer is 9.", "9", True),
        ("math", "", "0", False),
        ("math", "9" * 6000, "9", False),
        ("math", r"\boxed{" * 3000, "1", False),
        ("number", "So 12 + 1,030 = 1,042. The answer is 1,042.", "1042", True),
        ("number", "The answer is −4.", "4", False),
        ("number", "No idea.", "4", False),
        ("exact", "The answer is **Paris**.", "paris", True),
        ("exact", r"\boxed{\text{B}}", "(B)", True),
        ("exact", "Not Paris", "Paris", False),
        ("contains", "It lies in PARIS, I think.", "Paris", True),
        ("contains", "12345678", "1234567", False),
        ("contains", "A comparison.", "Paris", False),
        ("auto", "So she has 12.", "12 apples", True),
        ("auto", "So she has 12.", "12 million", False),
        ("auto", r"\boxed{\frac12}", "1/2", True),
        ("auto", "Answer: 2024-01-02", "2024-02-01", False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_verdicts(scorer, reply, reference, right):
    assert SCORERS[scorer](reply, [reference]).correct == right


def test_only_contains_all_needs_every_reference():
    assert SCORERS["contains_all"]("11 and 33", ["11", "22", "33", "44"]).score == 0.5
    assert all(scorer("33", ["11", "33"]).correct == (name != "contains_all") for name, scorer in SCORERS.items())


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (r"\boxed{\frac{1}{2}} }", r"\frac{1}{2}"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        (r"\boxed{1} and then \boxed{2", "1"),
        (r"\boxed{\boxed{3}}", "3"),
        (r"{ $\boxed 9$", "9"),
        (r"\fbox {a}", "a"),
        ("{no box}", None),
    ],
)
def test_the_last_whole_box_counts(text, content):
    assert last_boxed(text) == content


def test_maths_can_be_scored_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score_math, r"\boxed{x + x}", ["2x"]).result().correct
