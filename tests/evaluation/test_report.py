"""What a matrix reports: its tables, figures and page, and warnings of settings that do nothing."""

import csv
import json
import re
import shutil
import tracemalloc
from pathlib import Path

import pytest
from acdir_server.metrics.tables import csv_table, latex_table

from acdir_server.evaluation.folder import RunFolder
from acdir_server.evaluation.html_report import _replay
from acdir_server.evaluation.options import Shard
from acdir_server.settings import RequestSettings
from acdir_server.settings.in_force import idle_settings
from tests.evaluation.harness import add_up, predictions_of, question_of, write_lines, write_sums

GRID = """
baseline = "plain"
[tasks.sums]
data = "sums.jsonl"
[settings.plain]
[settings."a_\\u001b[2J&<b>"]
sweep.temperature = [0.9, 0.1, 0.5]
sweep.model = ["x", "y"]
"""


@pytest.fixture
def grid(acdir, endpoint):
    """Greedy gets the first sum wrong, and sampling the second."""
    wrong = "<script>alert(1)</script> \\boxed{0}"
    endpoint.answer = lambda body: wrong if f" {int(body['temperature'] > 0)} +" in question_of(body) else add_up(body)
    write_sums("sums.jsonl", 3)
    endpoint.cards += [{"id": "x"}, {"id": "y"}]
    Path("m.toml").write_text(GRID)
    return lambda *flags, **status: acdir(
        "matrix", "m.toml", "--url", endpoint.url, "--output", "out", *flags, **status
    )


def test_every_format_tells_the_same_and_keeps_text_as_text(grid):
    output = grid("--figures", "svg", "pdf", "--against", "time")
    assert "\x1b" not in output.out + output.err + grid("--list").out
    assert "every value of model gave the same replies" in output.out
    rows = list(csv.DictReader(Path("out/report.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [(row["temperature"], row["model"], row["rescued"]) for row in rows[:3]] == [
        ("", "", ""),
        ("0.9", "x", "1"),
        ("0.9", "y", "1"),
    ]
    assert float(rows[1]["percent"]) == pytest.approx(200 / 3)
    assert r"a\_ {[}2J\&\textless{}b\textgreater{} & 0.9 & x & 3 & 66.7" in Path("out/report.tex").read_text()
    assert Path("out/report.md").read_text().count("Rescued: 0. Broken: 1.") == 6
    assert json.loads(Path("out/report.json").read_text())["cells"][1]["broken"] == [{"index": 1, "id": "1"}]
    page = Path("out/report.html").read_text()
    assert page.count('<details class="problem"') == 12 and "&lt;script&gt;" in page
    assert not re.search(r"<script|<b>|\x1b|(?:src|href)=\"(?!data:)", page)
    assert re.findall(r"model=(\w) -->", Path("out/accuracy_time.svg").read_text()) == ["x", "y"]
    assert Path("out/accuracy_time.svg").read_text().count("<!-- temperature=0.9 -->") == 2
    assert Path("out/accuracy_time.pdf").read_bytes().startswith(b"%PDF")


def test_a_finished_cell_that_another_process_holds_is_reported(grid):
    grid("--only", "plain")
    folder = RunFolder(Path("out/sums/plain"))
    with folder.writer(folder.run(), Shard()):
        output = grid(status=1)
    assert "Another process" in output.err and "not finished" not in output.out and "earlier run" not in output.out


def test_trace_adds_the_remasks_of_changed_problems_to_a_finished_matrix(acdir, whole_run):
    Path("m.toml").write_text("""
        baseline = "actor"
        [tasks.file]
        [settings.actor]
        remask_method = "actor_only"
        [settings.critic]
    """)
    shutil.copytree(whole_run.folder, "out/file/critic")
    acdir("matrix", "m.toml", *whole_run.flags, "--output", "out", "--trace")
    rescued = [each["index"] for each in json.loads(Path("out/report.json").read_text())["cells"][1]["rescued"]]
    before, after = predictions_of(whole_run.folder), predictions_of("out/file/critic")
    assert rescued and [each["index"] for each in after if each.pop("trace", None)] == rescued and after == before
    page = Path("out/report.html").read_text()
    assert "Remasks, in order" in page and "with --trace" not in page


def test_the_page_lists_only_remasks_that_led_to_the_kept_try():
    def step(number, index, position, **more):
        remask = {"position": position, "token": "a", "score": 1.0}
        return {"pass": number, "try": index, "commits": [], "remasks": [remask], **more}

    trace = [step(0, 0, 0), step(1, 0, 1, reopened=[1]), step(2, 1, 1, reopened=[0, 1]), step(3, 2, 0, kept_try=1)]
    _, rewrites = _replay({"stats": {"kept_try": 1}, "trace": trace})
    assert [(each.at_pass, each.position) for each in rewrites] == [(1, 0), (3, 1)]


def test_a_setting_without_effect_is_named(acdir, checkpoint, caplog):
    Path("m.toml").write_text("[tasks.file]\n[settings.a]\nsweep.confidence_threshold = [0.1, 0.9]\ntop_p = 0.5")
    flags = ["--data", write_sums("sums.jsonl", 1), "--ckpt_path", checkpoint, "--gen_length", 2, "--steps", 2]
    assert "every value of confidence_threshold gave the same" in acdir("matrix", "m.toml", *flags).out
    assert re.findall(r"(\w+) has no effect: (.*)", caplog.text) == [
        ("confidence_threshold", "it needs unmask_policy threshold or critic."),
        ("top_p", "temperature is 0."),
    ]


@pytest.mark.parametrize(
    ("name", "values", "is_idle"),
    [
        ("block_steps", {"unmask_policy": "threshold"}, True),
        ("block_steps", {"unmask_policy": "threshold", "family": "SDAR"}, False),
        ("confidence_threshold", {"unmask_policy": "mine", "plugins": {"mine": "1"}}, False),
        ("count_logit_bias", {}, True),
        ("count_logit_bias", {"remask_method": "count_set"}, False),
        ("remask_rate", {"remask_method": "count_set"}, True),
        ("max_edit_passes", {}, True),
        ("gen_length", {"work": "loglikelihood"}, True),
    ],
)
def test_which_settings_are_idle(name, values, is_idle):
    assert (name in idle_settings(RequestSettings().model_dump() | values)) == is_idle


def test_cells_stay_text_in_csv_and_latex():
    assert csv_table(["a", "b"], [["=1+1", -1.5], ['x,"y"\n', None]]) == 'a,b\r\n\'=1+1,-1.5\r\n"x,""y"" ",\r\n'
    assert r"\textbackslash{}input\{x\} 5\% \$ \\" in latex_table("task", ["a"], [[r"\input{x} 5% $"]])


def test_finishing_and_resuming_do_not_hold_the_predictions_in_memory(whole_run, tmp_path):
    folder = RunFolder(shutil.copytree(whole_run.folder, tmp_path / "run"))
    run, first = folder.run(), predictions_of(folder.path)[0]
    run["problems"]["total"] = 200
    (folder.path / "run.json").write_text(json.dumps(run))
    write_lines(folder.path / "predictions.jsonl", (first | {"index": n, "text": "x" * 50_000} for n in range(200)))
    tracemalloc.start()
    with folder.writer(run, Shard()):
        assert folder.write_summary()["complete"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (folder.path / "predictions.jsonl").stat().st_size / 5
