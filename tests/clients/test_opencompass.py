"""OpenCompass exits with 0 even when it has lost a whole data set, so these tests read its scores."""

import csv
import hashlib
import json

import pytest
from acdir_server.metrics.demo_task import final_answer

from tests.api.harness import ROOT

DEMO_PROBLEMS = ROOT / "examples" / "demo_problems.jsonl"


@pytest.fixture
def evaluate(server, run_client, tmp_path):
    """The scores and the predictions by model, and the stats rows of one run."""

    def run(config, **variables):
        known = len(server.rows())
        arguments = [f"examples/{config}", "--debug", "--work-dir", tmp_path / "run"]
        output = run_client("opencompass/bin/opencompass", *arguments, ACDIR_URL=f"{server.url}/v1", **variables)
        (summary,) = tmp_path.glob("run/*/summary/*.csv")
        (line,) = csv.DictReader(summary.read_text().splitlines())
        print(line)
        scores = {name: score for name, score in line.items() if name.startswith("acdir")}
        assert line["metric"] == "accuracy" and "-" not in scores.values(), output[-6000:]
        predictions = {
            file.parent.name: list(json.loads(file.read_text()).values())
            for file in tmp_path.glob("run/*/predictions/*/*.json")
        }
        return {name: float(score) for name, score in scores.items()}, predictions, server.rows()[known:]

    return run


def share_right(predictions):
    return (
        100
        * sum(final_answer(each["prediction"]) == each["gold"].split("#### ")[1] for each in predictions)
        / len(predictions)
    )


@pytest.mark.parametrize(
    ("config", "names"),
    [("opencompass_demo.py", {"acdir"}), ("opencompass_demo_classes.py", {"acdir-streaming", "acdir-requests"})],
)
def test_all_three_model_classes_score_the_demo_task(evaluate, config, names):
    count = len(DEMO_PROBLEMS.read_text().splitlines())
    scores, predictions, rows = evaluate(config)
    assert set(scores) == names and [row["status"] for row in rows] == ["ok"] * count * len(names)
    for name, score in scores.items():
        assert len(predictions[name]) == count
        assert score >= 80 and score == pytest.approx(share_right(predictions[name]), abs=5)


def test_twenty_gsm8k_questions_get_one_stats_row_each(evaluate, shared, tmp_path):
    lines = (shared / "data" / "gsm8k" / "test.jsonl").read_text().splitlines()[:20]
    (tmp_path / "gsm8k.jsonl").write_text("\n".join(lines))
    scores, predictions, rows = evaluate("opencompass_demo.py", ACDIR_DATA=tmp_path / "gsm8k.jsonl")
    assert 0 <= scores["acdir"] <= 100 and [row["status"] for row in rows] == ["ok"] * 20

    def hashes(texts):
        return sorted(hashlib.sha256(text.encode()).hexdigest() for text in texts)

    assert sorted(row["prompt_sha256"] for row in rows) == hashes(json.loads(line)["question"] for line in lines)
    assert sorted(row["output_sha256"] for row in rows) == hashes(each["prediction"] for each in predictions["acdir"])
