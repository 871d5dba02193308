"""What each task asks. The hub is a stand-in that serves small files under the real sets' names and columns."""

import json
import os
import subprocess
import sys

import pytest
from acdir_server.metrics.demo_task.splits import split_of
from acdir_server.metrics.public_sets import COMMITS, PUBLIC_SETS

from acdir_server.text.prompts import MATH_INSTRUCTION
from tests.evaluation.harness import (
    ROOT,
    command,
    parquet,
    predictions_of,
    question_of,
    results_of,
    summary_of,
    write_lines,
)

SUM = "What is 30 + 40?"
HUB_FILES = {
    "gsm8k": parquet([{"question": SUM, "answer": "30 + 40 = <<30+40=70>>70\n#### 70"}]),
    "math500": json.dumps({"problem": SUM, "solution": "Add.", "answer": "70", "unique_id": "test/1.json"}).encode(),
    "math": parquet([{"problem": SUM, "level": "Level 1", "type": "Algebra", "solution": r"It is $\boxed{70}$."}] * 2),
    "aime2025": json.dumps({"problem": SUM, "answer": 70.0, "id": "0"}).encode(),
}


@pytest.mark.slow
def test_public_sets_come_from_the_hub_and_then_from_its_cache(endpoint, tmp_path):
    tasks = "".join(f"[tasks.{task}]\n" for task in HUB_FILES)
    (tmp_path / "all.toml").write_text(f'{tasks}[settings.it]\nurl = "{endpoint.url}"')
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": endpoint.root, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}

    def run(*arguments, **variables):
        return subprocess.run(
            command(*arguments), cwd=ROOT, env=environment | variables, capture_output=True, text=True
        )

    def files_of(task):
        public = PUBLIC_SETS[task]
        folder = f"/datasets/{public.repository}/resolve/{COMMITS[public.repository]}"
        return {f"{folder}/{name}": HUB_FILES[task] for name in public.files}

    endpoint.files = files_of("gsm8k") | files_of("math500") | files_of("math")
    first = run("matrix", tmp_path / "all.toml", "--output", tmp_path / "out")
    assert first.returncode == 1 and "did not supply the data set math-ai/aime25" in first.stderr
    assert "give a copy with --data" in first.stderr

    endpoint.files = files_of("aime2025")
    second = run("eval", "--task", "aime2025", "--url", endpoint.url, "--output", tmp_path / "out/aime2025/it")
    assert second.returncode == 0, second.stderr
    summaries = {task: summary_of(tmp_path / "out" / task / "it") for task in HUB_FILES}
    assert {task: (each["count"], each["accuracy"]) for task, each in summaries.items()} == {
        task: (14 if task == "math" else 1, 1) for task in HUB_FILES
    }
    assert set(map(question_of, endpoint.bodies)) == {f"{SUM}\n\n{MATH_INSTRUCTION}"}
    assert [each["id"] for each in predictions_of(tmp_path / "out/math/it")[:7]] == [f"{n}-0" for n in range(7)]

    offline = run("eval", "--task", "gsm8k", "--url", endpoint.url, "--output", tmp_path / "again", HF_HUB_OFFLINE="1")
    assert offline.returncode == 0, offline.stderr


def test_a_server_that_knows_the_solutions_scores_full_marks(acdir, endpoint, shared):
    for task, question, solution in (("gsm8k", "question", "answer"), ("math500", "problem", "solution")):
        data = shared / "data" / task / "test.jsonl"
        rows = map(json.loads, data.read_bytes().splitlines()[:30])
        known = {" ".join(row[question].split()): row[solution] for row in rows}
        endpoint.answer = lambda body, known=known: known[" ".join(question_of(body).split())]
        flags = ["--task", task, "--data", data, "--limit", 30, "--instruction", ""]
        acdir("eval", *flags, "--url", endpoint.url, "--output", task)
        assert [summary_of(task)[name] for name in ("count", "accuracy", "scorer")] == [30, 1, "math"]


def test_demo_problems_follow_the_seed_and_are_never_training_problems(acdir, endpoint):
    def questions(name, *flags):
        acdir("eval", "--task", "demo", "--limit", 20, "--url", endpoint.url, "--output", name, *flags)
        return [each["question"] for each in predictions_of(name)]

    first, other = questions("a", "--seed", 0), questions("b", "--seed", 1)
    assert first == questions("c", "--seed", 0) != other and set(map(split_of, first + other)) == {"test"}
    assert set(map(split_of, questions("d", "--split", "validation"))) == {"validation"}


def test_a_spreadsheets_file_is_the_same_task_as_the_clean_one(acdir, checkpoint, tmp_path):
    write_lines("clean.jsonl", [{"question": "Zoë, 30 + 40?", "answer": "70"}, {"question": "Half?", "answer": "0.5"}])
    (tmp_path / "saved.csv").write_bytes(
        "\ufeffQuestion;ANSWER\r\nZoë, 30 + 40?;70,0\r\n;\r\n\r\nHalf?;0,50\r\n".encode()
    )
    for name in ("clean.jsonl", "saved.csv"):
        acdir("eval", "--task", name, "--ckpt_path", checkpoint, "--gen_length", 4, "--output", f"runs/{name}")
    assert results_of("runs/clean.jsonl") == results_of("runs/saved.csv")
    (tmp_path / "saved.csv").write_text("question,answer\nOne?,1\nTwo?\n")
    error = acdir("eval", "--task", "saved.csv", "--ckpt_path", checkpoint, "--output", "run", status=2).err
    assert "saved.csv, line 3: the answer is empty" in error


@pytest.mark.slow
def test_the_demo_task_at_a_server_needs_neither_torch_nor_the_maths_libraries(endpoint, tmp_path):
    (tmp_path / "m.toml").write_text(f'[tasks.demo]\nlimit = 2\n[settings.it]\nurl = "{endpoint.url}"')
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'math_verify', 'pyarrow', 'fastapi']))\n"
        "from acdir_server.commands import main; sys.exit(main())"
    )
    line = [sys.executable, "-c", script, "matrix", tmp_path / "m.toml", "--output", tmp_path]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and (tmp_path / "accuracy.png").exists(), done.stderr
