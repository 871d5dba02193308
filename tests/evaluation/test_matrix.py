import json
import re
import shutil
from pathlib import Path

import pytest

from acdir_server.evaluation.matrix import read_matrix
from tests.evaluation.harness import ROOT, add_up, question_of, refusal, results_of, summary_of, write_lines, write_sums

# The scripted server's models get these of ten sums wrong.
MISTAKES = {"old": {0, 1, 2, 3}, "new": {3, 4}}
TWO_MODELS = """
baseline = "old"
[defaults]
url = "{url}"
[tasks.sums]
data = "sums.jsonl"
[settings.old]
model = "old"
published.sums = 61.5
[settings.new]
model = "new"
"""


@pytest.fixture
def two_models(endpoint, tmp_path):
    def answer(body):
        return "\\boxed{0}" if int(question_of(body).split()[2]) in MISTAKES[body["model"]] else add_up(body)

    endpoint.answer, endpoint.cards = answer, [{"id": name} for name in MISTAKES]
    (tmp_path / "files").mkdir()
    write_sums(tmp_path / "files" / "sums.jsonl", 10)
    (tmp_path / "files" / "two.toml").write_text(TWO_MODELS.format(url=endpoint.url))
    return tmp_path / "files" / "two.toml"


def cells_of(folder):
    return {cell["name"]: cell for cell in json.loads(Path(folder, "report.json").read_text())["cells"]}


def test_the_report_pairs_each_setting_with_the_baseline(acdir, two_models, endpoint):
    output = acdir("matrix", two_models).out
    report = Path("results/two/report.md").read_text()
    old, new = ([cell.strip() for cell in line.split("|")[1:9]] for line in re.findall(r"\| (?:old|new) .*", report))
    assert old == ["old", "10", "60.0 [31.3, 83.2]", "61.5", "-", "-", "-", "-"]
    assert new[2:5] == ["80.0 [49.0, 94.3]", "-", "old"] and new[5].startswith("+20.0 [-") and new[6:] == ["3", "1"]
    assert output.partition("Wrote")[0] in report and "not measured by this run" in report
    assert cells_of("results/two")["new"]["paired"]["p_value"] == pytest.approx(0.625)
    assert Path("results/two/accuracy.png").read_bytes().startswith(b"\x89PNG")

    acdir("matrix", two_models)
    assert len(endpoint.bodies) == 20 and Path("results/two/report.md").read_text() == report


def test_a_failing_cell_costs_no_other_and_resumes(acdir, two_models, endpoint):
    healthy = endpoint.answer
    endpoint.answer = lambda body: refusal(400, "Gone.") if body["model"] == "old" else healthy(body)
    output = acdir("matrix", two_models, "--output", "out", status=1)
    assert "1 of 2 cells did not finish" in output.err and "not finished" in output.out
    assert cells_of("out")["new"]["summary"]["accuracy"] == 0.8 and cells_of("out")["new"]["paired"] is None
    endpoint.answer, endpoint.bodies = healthy, []
    acdir("matrix", two_models, "--output", "out")
    assert [body["model"] for body in endpoint.bodies] == ["old"] * 10 and cells_of("out")["new"]["paired"][
        "rescued"
    ] == 3


def test_an_unforeseen_error_costs_no_other_cell(acdir, two_models, monkeypatch, caplog):
    two_models.write_text(two_models.read_text().replace('model = "old"', 'model = "old"\nscorer = "exact"'))
    monkeypatch.setattr("acdir_server.metrics.scorers._forms", lambda text: 1 / 0)
    acdir("matrix", two_models, "--output", "out", status=1)
    assert "ZeroDivisionError" in caplog.text and cells_of("out")["new"]["summary"]["complete"]


def test_cells_can_be_run_apart_and_reported_together(acdir, two_models, endpoint):
    assert "80.0" in acdir("matrix", two_models, "--only", "new", "--output", "out").out
    acdir("matrix", two_models, "--shard", "0/2", "--output", "out")
    assert len(endpoint.bodies) == 20 and not Path("out/report.md").exists()
    acdir("matrix", two_models, "--output", "out")
    assert len(endpoint.bodies) == 20 and cells_of("out")["new"]["paired"]["broken"] == 1


def test_a_problem_that_one_setting_cannot_fit_is_left_out_of_the_pair(acdir, two_models, endpoint):
    healthy, too_long = endpoint.answer, refusal(400, "context_length_exceeded")
    endpoint.answer = lambda body: too_long if body["model"] == "new" and "9 +" in question_of(body) else healthy(body)
    acdir("matrix", two_models, "--output", "out")
    new = cells_of("out")["new"]
    assert (new["summary"]["accuracy"], new["paired"]["rescued"], new["paired"]["broken"]) == (7 / 9, 3, 1)
    endpoint.answer = lambda body: too_long if body["model"] == "new" else healthy(body)
    assert "No problem fits" in acdir("matrix", two_models, "--output", "none", status=1).err
    assert cells_of("none")["new"]["paired"] is None


def test_settings_on_other_problems_are_not_paired(acdir, two_models):
    write_lines(two_models.parent / "other.jsonl", [{"question": "What is 7 + 7?", "answer": 14}])
    two_models.write_text(two_models.read_text() + 'data = "other.jsonl"')
    acdir("matrix", two_models, "--output", "out")
    assert cells_of("out")["new"]["paired"] is None


def test_cells_share_an_engine_and_equal_single_runs(acdir, whole_run, checkpoint, tmp_path, caplog):
    (tmp_path / "m.toml").write_text("""
        baseline = "actor"
        [tasks.file]
        [settings.actor]
        remask_method = "actor_only"
        sweep.llada_fast_mode = ["dual_cache", "full_window"]
        [settings.critic]
        sweep.llada-fast-mode = ["dual_cache", "full_window"]
    """)
    acdir("matrix", "m.toml", *whole_run.flags, "--output", "out")
    assert caplog.text.count("Loaded acdir:critic") == 1
    assert results_of("out/file/critic@full_window") == results_of(whole_run.folder)
    for mode in ("dual_cache", "full_window"):
        critic, actor = (cells_of("out")[f"{name}@{mode}"] for name in ("critic", "actor"))
        assert critic["baseline"] == actor["name"] and actor["summary"]["settings"]["llada_fast_mode"] == mode
        assert actor["summary"]["remask_count_mean"] == 0 < critic["summary"]["remask_count_mean"]


@pytest.mark.slow
def test_a_model_retrained_while_its_cell_waits_is_not_scored_as_the_old_one(acdir, two_models, endpoint, checkpoint):
    weights = Path(shutil.copytree(checkpoint, "model"), "model.safetensors").resolve()
    retrained = weights.read_bytes()[:-20_000] + bytes(20_000)
    endpoint.answer = lambda body: str(weights.write_bytes(retrained))
    two_models.write_text(two_models.read_text() + '[settings.local]\nurl = ""\nckpt_path = "model"\ngen_length = 2')
    flags = ["matrix", two_models, "--limit", 1, "--output", "out"]
    assert "local on sums: The model's files have changed" in acdir(*flags, status=1).err
    acdir(*flags)


@pytest.mark.slow
def test_an_adapter_and_an_endpoint_stand_beside_the_plain_model(acdir, tiny_llada, golden, endpoint, tmp_path):
    case = next(case for case in golden["cases"] if case["adapter"] and case["settings"]["cache"] == "none")
    write_lines("case.jsonl", [{"messages": case["messages"], "answer": case["text"]}])
    shutil.copytree(tiny_llada.parent / case["adapter"], "lora")
    schedule = "\n".join(f"{name} = {case['settings'][name]}" for name in ("steps", "gen_length", "block_length"))
    (tmp_path / "m.toml").write_text(f"""
        baseline = "plain"
        [defaults]
        ckpt_path = "{tiny_llada}"
        device = "cpu"
        {schedule}
        [tasks.case]
        data = "case.jsonl"
        scorer = "exact"
        [settings.tuned]
        adapter_path = "lora"
        [settings.plain]
        [settings.remote]
        url = "{endpoint.url}"
    """)
    acdir("matrix", "m.toml", "--output", "out")
    assert {name: summary_of(f"out/case/{name}")["accuracy"] for name in cells_of("out")} == {
        "tuned": 1,
        "plain": 0,
        "remote": 0,
    }
    assert cells_of("out")["tuned"]["paired"]["rescued"] == 1


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("[settings.a", "line 1"),
        ("[tasks.demo]", "settings: Field required"),
        ("[tasks.demo]\n[settings.a]\nblock_lenght = 8", "Did you mean block_length?"),
        ("[tasks.demo]\n[settings.a]\nsweep.temperature = [0, -1]", "[settings.a] with [tasks.demo]: temperature"),
        ("[tasks.demo]\n[settings.a]\nsweep.temperature = []", "no values"),
        ("[tasks.demo]\n[settings.a]\ntasks = ['gsm8k']", "there is no [tasks.gsm8k]"),
        ("baseline = 'b'\n[tasks.demo]\n[settings.a]", "the baseline 'b' is no setting"),
        ("[tasks.demo]\n[settings.'a/b']\n[settings.'A:b']", "would share the folder"),
        ("format_version = 2\n[tasks.demo]\n[settings.a]", "format_version"),
    ],
)
def test_a_bad_matrix_is_refused_before_anything_runs(acdir, tmp_path, text, told):
    (tmp_path / "m.toml").write_text(text + "\n")
    assert told in acdir("matrix", "m.toml", status=2).err and not (tmp_path / "results").exists()


def test_names_cannot_leave_the_output_folder(tmp_path):
    (tmp_path / "m.toml").write_text("[tasks.'..']\ntask = 'demo'\n[settings.'/a/../b']")
    (cell,) = read_matrix(tmp_path / "m.toml", {}).cells
    assert (tmp_path / cell.folder).resolve().parents[1] == tmp_path.resolve()


def test_the_examples_are_valid_and_lladas_has_the_published_settings(acdir):
    for file in ROOT.glob("examples/*.toml"):
        assert acdir("matrix", file, "--list").out.strip()
    cells = read_matrix(ROOT / "examples" / "llada_8b_instruct.toml", {}).cells
    names = ("gen_length", "steps", "block_length", "confidence_eos_eot_inf")
    assert [(cell.task, cell.published, *(getattr(cell.plan.engine, name) for name in names)) for cell in cells] == [
        ("gsm8k", 78.9, 256, 256, 8, False),
        ("gsm8k", 68.8, 512, 512, 512, True),
        ("math", 29.6, 512, 512, 512, True),
        ("math", 42.7, 512, 512, 64, False),
        ("mmlu", 65.4, 3, 3, 3, False),
        ("hellaswag", 75.3, 3, 3, 3, False),
        ("arc_challenge", 89.2, 512, 512, 512, False),
        ("humaneval", 47.0, 512, 512, 512, False),
        ("mbpp", 39.6, 256, 256, 256, True),
    ]
