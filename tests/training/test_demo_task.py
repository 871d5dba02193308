import operator
import re

import pytest
from acdir_server.metrics.demo_task import SPLITS, final_answer, problems
from acdir_server.metrics.demo_task.splits import split_of

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


@pytest.mark.parametrize("count", range(1, 7))
def test_solutions_are_right_and_use_every_number_of_the_question(count):
    for problem in problems(250, count, "train", (count, count)):
        equations = re.findall(r"(\d+) ([-+*/]) (\d+) = (\d+)", problem.solution)
        assert len(equations) == count
        assert all(OPERATIONS[sign](int(left), int(right)) == int(result) for left, sign, right, result in equations)
        assert final_answer(problem.solution) == problem.answer == equations[-1][3]
        operands = {number for left, _, right, _ in equations for number in (left, right)}
        assert set(re.findall(r"\d+", problem.question)) <= operands
        assert not re.search(r"[<>{}|~^%@]", problem.question)


def test_a_question_belongs_to_one_split_whatever_the_seed():
    for split in SPLITS:
        assert {split_of(each.question) for seed in (0, 1) for each in problems(15, seed, split)} == {split}


def test_a_seed_gives_the_same_problems_and_a_longer_list_extends_a_shorter():
    assert problems(8, 5)[:3] == problems(3, 5) != problems(3, 6)


@pytest.mark.parametrize("bad", [{"split": "dev"}, {"operations": (0, 2)}, {"operations": (3, 2)}, {"count": -1}])
def test_impossible_requests_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        problems(**{"count": 1} | bad)


@pytest.mark.parametrize(
    ("text", "answer"),
    [("It is 1,200.", "1200"), ("9-4", "4"), ("down to -3", "-3"), (r"\boxed{2.5}.", "2.5"), ("none", None)],
)
def test_the_final_answer_is_the_last_number(text, answer):
    assert final_answer(text) == answer
