"""GPQA, MMLU-Pro, HumanEval+ and MBPP+, on small files with the real sets' columns."""

import csv
import json
import re
from pathlib import Path

import pytest
from acdir_server.metrics.public_sets import PUBLIC_SETS, PublicSet

from acdir_server.evaluation.options import TaskOptions
from acdir_server.evaluation.tasks import build_task
from tests.evaluation.harness import parquet, predictions_of, question_of, summary_of, write_lines

GPQA_NOTES = (
    *("Pre-Revision Question", "Pre-Revision Correct Answer", "Self-reported question-writing time (minutes)"),
    *("Explanation", "Revision Comments (from Question Writer)", "Subdomain", "Writer's Difficulty Estimate"),
    *("Extra Revised Question", "Non-Expert Validator Accuracy", "Majority Non-Expert Vals Incorrect", "Record ID"),
    *("Question Writer", "Feedback_EV_1", "Sufficient Expertise?_EV_1", "Websites visited_NEV_3", "Canary String"),
)
ASSERTION = "import numpy as np\n\ndef assertion(out, exp, atol):\n    assert np.array_equal(out, exp)\n\n"
LOOP = "for i, (inp, exp) in enumerate(zip(inputs, results)):"


def mmlu_pro(subject, number, **fields):
    options = [f"{number + step}" for step in range(10)]
    row = {"question_id": number, "question": f"{subject} {number}?", "options": options, "answer": "J"}
    return row | {"answer_index": 9, "cot_content": "", "category": subject, "src": "ori_mmlu-x"} | fields


def example(subject, number):
    worked = f"A: Let's think step by step. On {subject}. The answer is (B)."
    return mmlu_pro(subject, number, options=["x", "y", *["N/A"] * 8], answer="B", answer_index=1, cot_content=worked)


def humaneval_plus(name, check, inputs, results, helpers=ASSERTION):
    test = (
        f"{helpers}def check(candidate):\n    inputs = {inputs}\n    results = {results}\n    {LOOP}\n        {check}"
    )
    prompt = f'\n\ndef {name}(x):\n    """Do it."""\n'
    return {"task_id": name, "prompt": prompt, "canonical_solution": "    pass", "entry_point": name, "test": test}


def mbpp_plus(name, inputs, results, helpers=ASSERTION):
    test = f"{helpers}inputs = {inputs}\nresults = {results}\n{LOOP}\n    assertion({name}(*inp), exp, 0)\n"
    listed = [f"assert {name}({inputs[0][0]!r})", "assert False"]  # EvalPlus runs none of the original assertions.
    row = {"task_id": 2, "code": "pass", "prompt": f"Write {name}.", "source_file": "Mike's.ipynb", "test_imports": []}
    return row | {"test_list": listed, "test": test}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Each set's files are read from the test's folder."""

    def fetch(self, examples=False):
        return [tmp_path / Path(name).name for name in (self.example_files if examples else self.files)]

    monkeypatch.setattr(PublicSet, "fetch", fetch)
    return lambda task, examples=False: PUBLIC_SETS[task].fetch(examples)[0]


def test_gpqa_has_the_simple_evals_prompt_and_shuffled_options(acdir, endpoint, hub):
    rows = [
        {"Question": f"Which is {n}?\n", "Correct Answer": f"right {n}", "High-level domain": domain}
        | {f"Incorrect Answer {k}": f"wrong {k}\n" for k in (1, 2, 3)}
        | dict.fromkeys(GPQA_NOTES, "A note that the model must not see.")
        for n, domain in enumerate(["Physics", "Biology"] * 6)
    ]
    with hub("gpqa").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])

    def answer(body):
        letter, number = re.search(r"(\w)\) right (\d+)", question_of(body)).groups()
        if int(number) % 2:
            return f"Answer: {'B' if letter == 'A' else 'A'}"
        return (
            "Option A) looks likely, and so does B.\n\n" + ("Answer: " if int(number) % 4 else "**Answer:** ") + letter
        )

    endpoint.answer = answer
    output = acdir("eval", "--task", "GPQA-Diamond", "--url", endpoint.url, "--output", "run").out
    assert summary_of("run")["by_subject"] == {"Biology": 0, "Physics": 1} and re.search(r"Physics *\| *100.0", output)
    assert summary_of("run")["metrics"] == {"acc_official": 0.25}  # Its pattern misses a bold `Answer:`.
    assert re.fullmatch(
        r"Answer the following multiple choice question. The last line of your response should be of the following "
        r"format: 'Answer: \$LETTER' \(without quotes\) where LETTER is one of ABCD. Think step by step before "
        r"answering.\n\nWhich is 0\?\n\nA\) \w+ \d\nB\) \w+ \d\nC\) \w+ \d\nD\) \w+ \d",
        predictions_of("run")[0]["question"],
    )
    assert len({each["references"][0] for each in predictions_of("run")}) > 2
    flags = ["--task", "gpqa", "--num_fewshot", 1, "--url", endpoint.url, "--output", "other"]
    assert "has no examples" in acdir("eval", *flags, status=2).err


def test_mmlu_pro_takes_worked_examples_of_the_subject_and_reports_by_subject(acdir, endpoint, hub):
    subjects = ("math", "computer science")
    hub("mmlu_pro").write_bytes(parquet([mmlu_pro(name, n) for name in subjects for n in (10, 20, 30)]))
    hub("mmlu_pro", True).write_bytes(parquet([example(name, n) for name in subjects for n in range(5)]))
    endpoint.answer = lambda body: f"A first guess is B. The answer is ({'J' if 'math' in question_of(body) else 'I'})."
    acdir("eval", "--task", "mmlu-pro", "--limit", 2, "--url", endpoint.url, "--output", "run")
    summary = summary_of("run")
    assert summary["by_subject"] == {"computer science": 0, "math": 1} and summary["scorer"] == "choice"
    assert summary["metrics"] == {"acc_official": 0.5}
    options = "".join(f"{letter}. {10 + step}\n" for step, letter in enumerate("ABCDEFGHIJ"))
    solved = "Answer: Let's think step by step. On math. The answer is (B).\n\n"
    assert predictions_of("run")[0]["question"] == (
        "The following are multiple choice questions (with answers) about math. Think step by step and then output "
        'the answer in the format of "The answer is (X)" at the end.\n\n'
        + "".join(f"Question: math {n}?\nOptions: A. x\nB. y\n{solved}" for n in range(5))
        + f"Question: math 10?\nOptions: {options}Answer: Let's think step by step.\n\n"
    )
    base = build_task(TaskOptions(task="mmlu_pro", num_fewshot=1), 0, use_chat_template=False).items[0]
    assert base.reply_end == "Question:" and base.question.endswith(
        f"letter choice.\n\n\nQuestion:\nmath 0?\nOptions:\nA. x\nB. y\n{solved}"
        f"Question:\nmath 10?\nOptions:\n{options}Answer: Let's think step by step."
    )


def test_a_released_matrix_whose_table_has_a_new_tasks_name_stays_a_file(acdir, endpoint):
    write_lines("pro.jsonl", [mmlu_pro("math", 10)])
    endpoint.answer = lambda body: "J"
    table, flags = '[tasks.mmlu_pro]\ndata = "pro.jsonl"\n', ["matrix", "m.toml", "--url", endpoint.url]
    Path("m.toml").write_text(f'{table}task = "file"\n[settings.old]')
    acdir(*flags, "--output", "out")
    run = Path("out/mmlu_pro/old/run.json")
    run.write_text(json.dumps(json.loads(run.read_text()) | {"format_version": 1}))
    Path("m.toml").write_text(f"{table}num_fewshot = 0\n[settings.old]\n[settings.new]")
    acdir(*flags, "--output", "out")
    assert len(endpoint.bodies) == 2 and question_of(endpoint.bodies[0]) == question_of(endpoint.bodies[1])
    acdir(*flags, "--output", "fresh")
    assert [summary_of(f"{name}/mmlu_pro/new")["task"] for name in ("out", "fresh")] == ["file", "mmlu_pro"]


def test_any_file_may_name_its_subject_and_worked_solution(acdir, endpoint):
    rows = [
        {"question": f"{n} + 1?", "answer": n + 1, "area": "ab"[n % 2], "how": f"Add. \\boxed{{{n + 1}}}"}
        for n in range(4)
    ]
    flags = ["eval", "--data", write_lines("d.jsonl", rows), "--fewshot_data", "d.jsonl", "--num_fewshot", 1]
    flags += ["--url", endpoint.url, "--output", "run"]
    typo = ["--subject_field", "aera", "--ignore_fields", "area", "how"]
    assert "Correct --subject_field" in acdir(*flags, *typo, status=2).err
    acdir(*flags, "--subject_field", "Area", "--solution_field", "how")
    plain = ["eval", "--data", "d.jsonl", "--url", endpoint.url, "--output", "plain"]
    acdir(*plain, "--ignore_fields", "how", "area")
    acdir(*plain, "--ignore_fields", "how", "--subject_field", "area")  # The finished run asks nothing again.
    assert summary_of("plain")["by_subject"] == {"a": 1, "b": 1} and len(endpoint.bodies) == 8
    assert summary_of("run")["by_subject"] == {"a": 1, "b": 1}
    (body,) = (each for each in endpoint.bodies[:4] if question_of(each) == "1 + 1?")
    assert [turn["content"] for turn in body["messages"][:2]] == ["3 + 1?", "Add. \\boxed{4}"]


def verdicts(acdir, endpoint, task, programs):
    """Return whether each program passes. `programs` has one for each problem, by its function's name."""
    endpoint.answer = lambda body: next(
        f"Here:\n```python\ndef {name}(x):\n    return {code}\n```"
        for name, code in programs.items()
        if f"{name}(" in question_of(body)
    )
    acdir("eval", "--task", task, "--allow_code_execution", "--url", endpoint.url, "--output", "run")
    return [each["correct"] for each in predictions_of("run")]


def test_humaneval_plus_runs_the_extended_tests_with_evalplus_own_root_check(acdir, endpoint, hub):
    poly, check = "def _poly(xs, x):\n    return xs[0] + xs[1] * x\n\n", "assert _poly(*candidate(*inp), inp) <= 0.0001"
    rows = [humaneval_plus(name, check, [[[2, 1]]], [-2], poly) for name in ("root", "below")]
    rows.append(humaneval_plus("size", "assertion(candidate(*inp), exp, 0)", [[1], [-1]], [1, 1]))
    write_lines(hub("humaneval_plus"), rows)
    programs = {"root": "-x[0] / x[1]", "below": "-9", "size": "x"}
    assert verdicts(acdir, endpoint, "HumanEval+", programs) == [True, False, False]
    assert summary_of("run")["scorer_version"].endswith("60 s, 4 GiB")
    assert predictions_of("run")[0]["question"] == (
        "Please provide a self-contained Python script that solves the following problem in a markdown code block:\n"
        '```python\ndef root(x):\n    """Do it."""\n```'
    )
    write_lines("original.jsonl", [rows[0] | {"test": "def check(candidate):\n    assert candidate(1)"}])
    flags = ["--task", "humaneval_plus", "--data", "original.jsonl", "--url", endpoint.url, "--output", "other"]
    assert "does not hold EvalPlus's extended tests" in acdir("eval", *flags, status=2).err


@pytest.mark.parametrize(
    "bool_case", ["", "    if isinstance(out, bool):\n        exact_match = out == exp\n    else:\n    "]
)
def test_mbpp_plus_shows_one_assertion_and_checks_every_problem(acdir, endpoint, hub, bool_case):
    idle = f"def assertion(out, exp, atol):\n{bool_case}    exact_match = exp == (out is not None)\n\n"
    rows = [mbpp_plus(name, [["a"], [""]], [True, False], idle) for name in ("says", "always")]
    hub("mbpp_plus").write_bytes(parquet([mbpp_plus("size", [[1], [-1]], [1, 1]), *rows]))
    programs = {"size": "abs(x)", "says": "bool(x)", "always": "True"}
    assert verdicts(acdir, endpoint, "mbpp_plus", programs) == [True, True, False]
    docstring = '"""\nWrite size.\nassert size(1)\n"""\n'
    assert predictions_of("run")[0]["question"].endswith(f"code block:\n```python\n{docstring}```")
    base = build_task(TaskOptions(task="mbpp_plus"), 0, use_chat_template=False).items[0]
    assert (base.question, base.reply_end) == (docstring, '\n"""')
