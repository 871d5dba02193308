"""Code tasks from the file to the summary."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from acdir_server.metrics.datafile import read_items
from acdir_server.metrics.sandbox import Limits, run_program

from tests.evaluation.harness import ROOT, command, predictions_of, question_of, summary_of, write_lines

MBPP = {
    "task_id": 11,
    "text": "Write a function to negate a number.",
    "code": "def neg(x):\r\n\treturn -x",
    "test_list": ["assert neg(one) == -1", "assert neg(-2) == 2"],
    "test_setup_code": "one = neg(-1)",
    "challenge_test_list": [],
}


def test_tests_that_are_not_shown_run_too(tmp_path):
    (item,) = read_items(write_lines(tmp_path / "plus.jsonl", [MBPP | {"test": "assert neg(7) == -7"}]))
    assert "neg(7)" not in item.code.shown_tests
    assert run_program(item.code.programs("def neg(x): return -x if x < 7 else 0"), Limits()) == "AssertionError"


def test_every_humaneval_solution_passes_and_a_body_that_raises_fails(shared):
    items = read_items(shared / "data" / "humaneval" / "HumanEval.jsonl.gz")
    assert len(items) == 164
    items = items if os.environ.get("CI") else items[::20]  # Each takes a process.
    programs = [item.code.programs(item.solution) for item in items]
    programs += [item.code.programs("    raise NotImplementedError") for item in items]
    with ThreadPoolExecutor(2) as pool:
        causes = list(pool.map(run_program, programs, [Limits()] * len(programs)))
    assert causes == [None] * len(items) + ["NotImplementedError"] * len(items)


def test_code_runs_only_when_allowed_and_a_bad_program_fails_alone(acdir, endpoint, tmp_path):
    replies = ["```python\ndef neg(x):\n    return 0 - x\n```", "def neg(x): return -x\n[DONE]\nMore.", "while 1: 0"]
    endpoint.answer = lambda body: replies
    write_lines("mbpp.jsonl", [MBPP])
    flags = ["eval", "--data", "mbpp.jsonl", "--url", endpoint.url, "--n", 3, "--code_timeout_s", 1, "--output", "run"]
    flags += ["--temperature", 1]
    assert "Add --allow_code_execution" in acdir(*flags, status=2).err and not endpoint.bodies
    acdir(*flags, "--allow_code_execution")
    assert summary_of("run")["metrics"] == pytest.approx({"pass@1": 2 / 3, "pass@2": 1, "pass@3": 1})
    assert predictions_of("run")[0]["further_samples"][1]["extracted"] == "it ran out of time"
    assert "assert neg(-2) == 2" in question_of(endpoint.bodies[0]) and "-x" not in question_of(endpoint.bodies[0])
    for flag in ("allow_code_execution", "allow_unconfined_code"):
        (tmp_path / "m.toml").write_text(f"[tasks.mbpp]\n{flag} = true\n[settings.a]")
        assert "a file cannot allow" in acdir("matrix", "m.toml", status=2).err


def test_the_known_files_are_asked_in_full_and_their_right_replies_are_right(acdir, endpoint, shared):
    folder = shared / "cases" / "files"
    for name, case in json.loads((folder / "expected.json").read_text()).items():
        endpoint.answer = lambda body, case=case: case["right_reply"]
        flags = ["--data", folder / name, "--limit", 1, "--allow_code_execution"]
        acdir("eval", *flags, "--url", endpoint.url, "--output", name)
        prompt = json.dumps(endpoint.bodies[-1]["messages"])
        assert all(text in prompt for text in case["prompt_holds"]), name
        assert not any(text in prompt for text in case["prompt_lacks"]) and summary_of(name)["accuracy"] == 1, name


@pytest.mark.parametrize("name", ["own_test_call", "split_program", "class_stub"])
def test_the_reported_replies_get_their_verdicts(acdir, endpoint, shared, name):
    file = shared / "cases" / "public_reports" / f"{name}.jsonl"
    rows = list(map(json.loads, file.read_text().splitlines()))
    endpoint.answer = lambda body: next(row["reply"] for row in rows if row["id"] in question_of(body))
    acdir("eval", "--data", file, "--url", endpoint.url, "--allow_code_execution", "--output", "run")
    assert [each["correct"] for each in predictions_of("run")] == [row["right"] for row in rows]


@pytest.mark.parametrize(
    "tests",
    [{"test": "def check(candidate):\n    assert candidate(1) == -1"}, {"assertion": "assert neg(1) == -1"}, {}],
    ids=["humaneval", "mbpp", "inputs alone"],
)
def test_evalplus_own_layout_is_refused_before_any_problem_is_asked(acdir, endpoint, tests):
    row = {"prompt": "def neg(x):\n", "entry_point": "neg", "canonical_solution": "    return -x", "atol": 0}
    write_lines("plus.jsonl", [row | tests | {"base_input": [[1]], "plus_input": plus} for plus in ({}, [[7]])])
    flags = ["--url", endpoint.url, "--allow_code_execution", "--output", "run"]
    error = acdir("eval", "--data", "plus.jsonl", *flags, status=2).err
    assert "line 1: 'plus_input'" in error and "evalplus/mbppplus" in error and not endpoint.bodies


def test_stored_replies_get_the_present_verdicts_without_being_asked_again(acdir, endpoint, tmp_path):
    endpoint.answer = lambda body: "def neg(x): return -x\ndef main(): input()\nmain()"
    write_lines("mbpp.jsonl", [MBPP])
    flags = ["eval", "--data", "mbpp.jsonl", "--url", endpoint.url, "--allow_code_execution", "--output", "run"]
    acdir(*flags)
    released = {"scorer_version": "3, 10 s, 2 GiB"}
    run = json.loads((tmp_path / "run/run.json").read_text())
    (tmp_path / "run/run.json").write_text(json.dumps(run | {"problems": run["problems"] | released}))
    write_lines("run/predictions.jsonl", [predictions_of("run")[0] | released | {"correct": False, "score": 0.0}])
    acdir(*flags)
    assert (summary_of("run")["accuracy"], summary_of("run")["rescored"], len(endpoint.bodies)) == (1, 1, 1)


@pytest.mark.slow
def test_a_kernel_without_landlock_runs_code_only_with_the_second_flag(endpoint, tmp_path):
    without_landlock = (
        "import errno, os, sys, pyseccomp as s; f = s.SyscallFilter(s.ALLOW);"
        "f.add_rule(s.ERRNO(errno.ENOSYS), 'landlock_create_ruleset'); f.load(); os.execv(sys.argv[1], sys.argv[1:])"
    )
    endpoint.answer = lambda body: "def neg(x): return -x"
    data = write_lines(tmp_path / "mbpp.jsonl", [MBPP])
    flags = ["--data", data, "--url", endpoint.url, "--allow_code_execution", "--output", tmp_path / "run"]

    def run(*more):
        arguments = [sys.executable, "-c", without_landlock, *command("eval", *flags, *more)]
        return subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)

    refused = run()
    assert refused.returncode == 2 and "--allow_unconfined_code" in refused.stderr and not endpoint.bodies
    assert "can read, change and delete your files, and reach Unix" in run("--allow_unconfined_code").stderr
    assert summary_of(tmp_path / "run")["accuracy"] == 1
