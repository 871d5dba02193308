"""The main job on real input: a pretrained actor, served with no decoding flags, and scored three ways.

The actor is SmolLM2-135M-Instruct, tuned to write the Snips requests (Coucke et al., 2018) as function calls.
"""

import csv
import hashlib
import json
import subprocess
import sys

import pytest

from tests.api.harness import ROOT, Server, environment

REQUESTS = 8  # Each takes some 50 passes on a CPU, twice.
# The example's model, with a scorer for whole calls in place of that for final numbers.
CONFIG = """
datasets[0]["eval_cfg"] = {"evaluator": {"type": "same_call_evaluator.SameCall"}}
custom_imports = {"imports": ["same_call_evaluator"]}
"""
EVALUATOR = """
from opencompass.openicl.icl_evaluator import BaseEvaluator
from same_call import score


class SameCall(BaseEvaluator):
    def score(self, predictions, references):
        right = [score(reply, [reference]) for reply, reference in zip(predictions, references, strict=True)]
        return {"accuracy": 100 * sum(right) / len(right)}
"""


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.timeout(1500)
def test_opencompass_acdir_eval_and_the_stats_rows_agree(shared, run_client, tmp_path):
    snips, actor, data = shared / "snips", tmp_path / "actor", tmp_path / "snips.jsonl"
    subprocess.run([sys.executable, snips / "make_actor.py", actor], check=True)
    lines = (snips / "test.jsonl").read_text().splitlines(keepends=True)[:REQUESTS]
    data.write_text("".join(lines))
    (tmp_path / "config.py").write_text((ROOT / "examples" / "opencompass_demo.py").read_text() + CONFIG)
    (tmp_path / "same_call_evaluator.py").write_text(EVALUATOR)
    (tmp_path / "same_call.py").symlink_to(snips / "same_call.py")

    command = [sys.executable, "-m", "acdir_server", "eval", "--ckpt_path", actor, "--data", data, "--device", "cpu"]
    command += ["--plugins", snips / "same_call.py", "--scorer", "same_call", "--output", tmp_path / "own"]
    with subprocess.Popen(command, env=environment()) as own, Server(tmp_path, "--ckpt_path", actor) as server:
        variables = {"ACDIR_URL": f"{server.url}/v1", "ACDIR_DATA": data, "ACDIR_TOKENIZER": actor}
        program = ("opencompass/bin/python", "-m", "opencompass.cli.main", "config.py", "--debug", "--work-dir", "run")
        output = run_client(*program, cwd=tmp_path, ACDIR_CONTEXT=1024, **variables)
        rows = server.rows()
    assert own.returncode == 0

    (table,) = tmp_path.glob("run/*/summary/*.csv")
    (line,) = csv.DictReader(table.read_text().splitlines())
    assert line["acdir"] != "-", output[-6000:]
    summary = json.loads((tmp_path / "own" / "summary.json").read_text())
    predictions = [json.loads(each) for each in (tmp_path / "own" / "predictions.jsonl").read_text().splitlines()]
    print(f"OpenCompass: {line['acdir']}; acdir eval: {summary['accuracy']:.2%}")
    assert float(line["acdir"]) == pytest.approx(100 * summary["accuracy"], abs=0.01)
    assert summary["accuracy"] >= 0.5

    assert [(row["status"], row["finish_reason"]) for row in rows] == [("ok", "stop")] * REQUESTS
    served = {row["prompt_sha256"]: (row["output_sha256"], row["forward_passes"]) for row in rows}
    assert served == {
        sha256(json.loads(problem)["question"]): (sha256(each["text"]), each["stats"]["forward_passes"])
        for problem, each in zip(lines, predictions, strict=True)
    }
    (replies,) = tmp_path.glob("run/*/predictions/*/*.json")
    heard = sorted(sha256(each["prediction"]) for each in json.loads(replies.read_text()).values())
    assert heard == sorted(row["output_sha256"] for row in rows)
