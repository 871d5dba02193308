"""Scoring code: how a reply becomes a program, and the limits under which that runs."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from acdir_server.metrics import sandbox
from acdir_server.metrics.code_problems import CodeProblem
from acdir_server.metrics.datafile import read_items
from acdir_server.metrics.sandbox import Limits, run_program

from tests.evaluation.harness import predictions_of, question_of, summary_of, write_lines

STUB = 'import math\n\n\ndef root(x):\n    """The square root."""\n'
ROOT_PROBLEM = CodeProblem("assert root(9) == 3", STUB, "root")
WHOLE = "def root(x):\n    y = math.sqrt(x)\n    return y\n"
MBPP = {
    "task_id": 11,
    "text": "Write a function to negate a number.",
    "code": "def neg(x):\r\n\treturn -x",
    "test_list": ["assert neg(one) == -1", "assert neg(-2) == 2"],
    "test_setup_code": "one = neg(-1)",
    "challenge_test_list": [],
}


@pytest.mark.parametrize(
    "reply",
    [
        "    y = math.sqrt(x)\n    return y\n\nprint(root(-1))\ndef root(",
        "y = math.sqrt(x)\n    return y",
        "```python\ny = math.sqrt(x)\nreturn y\n```",
        f" {WHOLE}",
        f"Here:\n```python\n{WHOLE}```\nUse it so:\n```python\nroot(-1)\n```",
        f"```\ndef root(x): return 0\n```\nNo, rather:\n```py\nfrom __future__ import annotations\n{WHOLE}",
        f"```python\n{WHOLE}\nif __name__ == '__main__':\n    root(input())\n```",
        f"Here it is:\n\n{WHOLE}\nThis takes the root.",
        f"Sure! ```python title=a.py\n{WHOLE}\nprint(root(int(input())))\n```",
        f"[PYTHON]\n{WHOLE}assert root(4) == 3\n[/PYTHON]",
        "```python\ndef half(x): return x ** 0.5\n```\nThen:\n```python\ndef root(x): return half(x)\n```",
        f"```python\n{WHOLE}```\nIts signature:\n```python\ndef root(x): ...\n```",
        "\ty = x\n# The root:\n\treturn y ** 0.5\n\nThat is all.",
    ],
)
def test_a_right_function_passes_however_the_reply_wraps_it(reply):
    assert run_program(ROOT_PROBLEM.programs(reply), Limits()) is None


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("", "AssertionError"),
        ("return (", "Error"),
        ("raise SystemExit(0)", "SystemExit"),
        ("import os; os._exit(0)", "it ended early"),
        ("import os; print('started\\npassed', flush=True); os._exit(0)", "it ended early"),
        ("while True: pass", "it ran out of time"),
        ("return len(bytearray(2**31))", "MemoryError"),
        ("while True: print('x' * 9999)", "File too large"),
        ("return input()", "EOFError"),
    ],
)
def test_a_program_that_does_not_reach_the_end_of_its_tests_fails(body, cause):
    assert cause in run_program(ROOT_PROBLEM.programs(f"    {body}"), Limits(seconds=1, memory_gib=0.5))


def test_tests_that_are_not_shown_run_too(tmp_path):
    (item,) = read_items(write_lines(tmp_path / "plus.jsonl", [MBPP | {"test": "assert neg(7) == -7"}]))
    assert "neg(7)" not in item.code.shown_tests
    assert run_program(item.code.programs("def neg(x): return -x if x < 7 else 0"), Limits()) == "AssertionError"


def test_a_program_that_only_waits_runs_out_of_time_too(monkeypatch):
    monkeypatch.setattr(sandbox, "_WALL_TIME_FACTOR", 1)
    assert run_program(["import time; time.sleep(600)"], Limits(seconds=1)) == "it ran out of time"


@pytest.mark.parametrize("isolate", [True, False])
def test_a_program_has_a_scratch_folder_no_secrets_and_leaves_no_process(tmp_path, monkeypatch, isolate):
    isolate = isolate and sandbox.can_isolate()
    monkeypatch.setattr(sandbox, "can_isolate", lambda: isolate)
    monkeypatch.setenv("ACDIR_API_KEY", "sesame")
    monkeypatch.chdir(tmp_path)
    sleeper = f"import time; time.sleep(20) # {tmp_path}"
    program = (
        "import os, subprocess, sys\nopen('litter', 'w').close()\nassert 'ACDIR_API_KEY' not in os.environ\n"
        f"subprocess.Popen([sys.executable, '-c', {sleeper!r}])"
    )
    assert run_program([program], Limits()) is None and not list(tmp_path.iterdir())
    left = [each for each in psutil.process_iter(["cmdline"]) if sleeper in (each.info["cmdline"] or ())]
    assert not psutil.wait_procs(left, timeout=10)[1]


def test_a_program_has_no_network():
    if not sandbox.can_isolate():
        pytest.skip("This system grants no user namespaces.")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        program = f"import socket; socket.create_connection({ours.getsockname()})"
        assert "unreachable" in run_program([program], Limits())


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
    assert "Add --allow_code_execution" in acdir(*flags, status=2).err and not endpoint.bodies
    acdir(*flags, "--allow_code_execution")
    assert summary_of("run")["metrics"] == pytest.approx({"pass@1": 2 / 3, "pass@2": 1, "pass@3": 1})
    assert predictions_of("run")[0]["further_samples"][1]["extracted"] == "it ran out of time"
    assert "assert neg(-2) == 2" in question_of(endpoint.bodies[0]) and "-x" not in question_of(endpoint.bodies[0])
    (tmp_path / "m.toml").write_text("[tasks.mbpp]\nallow_code_execution = true\n[settings.a]")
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
