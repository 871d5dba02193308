"""Scorers that name `row`: they see the whole record, and the file needs no answers."""

import json
from pathlib import Path

import pytest

from acdir_server.config.engine_config import EngineConfig
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from acdir_server.training.problem_sets import ProblemSets, reference_text
from acdir_server.training.recipes import CriticData
from tests.evaluation.harness import ROOT, parquet, predictions_of, question_of, summary_of, write_lines

COUNTDOWN = ROOT / "examples" / "plugins" / "countdown.py"
PUZZLES = [{"question": f"Make {40 + n}.", "numbers": [40, n], "target": 40 + n} for n in range(1, 5)]
SHOWS_ROW = """
import json
from acdir_server.metrics.scorers import Score
def score(reply, references, row): return Score(1, json.dumps([references, row]))
"""


@pytest.fixture
def run(acdir, endpoint):
    endpoint.answer = lambda body: "40 + 2"

    def run(source, *flags, data="data.jsonl", status=0):
        Path("mine.py").write_text(source)
        task = ["--data", data] if data else []
        scorer = ["--plugins", "mine.py", "--scorer", "mine"]
        return acdir("eval", *task, *scorer, "--url", endpoint.url, "--output", "run", *flags, status=status)

    return run


def seen():
    return [json.loads(each["extracted"]) for each in predictions_of("run")]


def test_answers_may_be_absent_and_structures_arrive_whole(run, endpoint):
    answers = [{"numbers": [40, 2], "target": 42}, [[1, 2], [3, 4]], "So\n#### 1,000", None, ["a", "b"], {"text": "x"}]
    rows = [{"Question": f"Q{index}", "Board State": [index], "answer": each} for index, each in enumerate(answers)]
    write_lines("data.jsonl", rows := [*rows, {"Question": "Q6", "choices": ["yes", "no"]}])
    run(SHOWS_ROW)
    references = [[json.dumps(answers[0])], ["[[1, 2], [3, 4]]"], ["1000"], [], ["a", "b"], ["x"], []]
    assert seen() == [list(pair) for pair in zip(references, rows, strict=True)]
    *plain, listed = sorted(map(question_of, endpoint.bodies))
    assert plain == [f"Q{index}" for index in range(6)] and listed.startswith("Q6\nA. yes\nB. no")


def test_other_scorers_refuse_an_object_and_name_the_remedy(run):
    write_lines("data.jsonl", [{"question": "Q", "answer": {"numbers": [40, 2], "target": 42}}])
    assert "a scorer that names `row`" in run("def score(reply, references): return 1", status=2).err
    assert "no field holds the answer" in run(SHOWS_ROW, "--answer_field", "anwser", status=2).err


@pytest.mark.parametrize(
    "parameters",
    [
        *("references, options, row", "references, row, options", "references, options, *, row"),
        *("row, options", "row, references, options"),
    ],
)
def test_the_row_may_stand_anywhere_beside_options(run, parameters):
    write_lines("data.jsonl", PUZZLES)
    options = "from pydantic import BaseModel\nclass Options(BaseModel): above: int = 43\n"
    run(f"{options}def score(reply, {parameters}): return row['target'] > options.above")
    assert summary_of("run")["accuracy"] == 0.25


def test_keys_have_any_spelling_and_each_call_gets_its_own_copy(run, endpoint):
    Path("data.parquet").write_bytes(parquet([{"Question": "Q", "Free Numbers": [40, 2], "Note": "n"}]))
    endpoint.answer = lambda body: ["a", "b"]
    checks = "row['free_numbers'].pop() == 2 and 'note' in row and row.get('NOTE') == 'n' and not row.get('other')"
    flags = ["--n", 2, "--temperature", 1, "--ignore_fields", "note"]
    told = run("def score(reply, row): return row['number']", *flags, data="data.parquet", status=1).err
    assert "number; the row has Question, Free Numbers, Note" in told
    run(f"def score(reply, row): return {checks}", *flags, data="data.parquet")
    assert summary_of("run")["accuracy"] == 1


def test_a_corrected_row_scores_the_stored_reply_again(run, endpoint):
    source = COUNTDOWN.read_text()
    write_lines("data.jsonl", [{"question": "Q", "numbers": [40, 3], "target": 42}])
    run(source)
    assert summary_of("run")["accuracy"] == 0
    write_lines("data.jsonl", [{"question": "Q", "numbers": [40, 2], "target": 42}])
    run(source)
    assert summary_of("run")["accuracy"] == 1 and len(endpoint.bodies) == 1


def test_the_example_scores_a_csv_file_as_it_does_json(run):
    Path("data.csv").write_text('question,numbers,target\nQ,"[40, 2]",42\nR,"[40, 3]",43\n')
    run(COUNTDOWN.read_text(), data="data.csv")
    assert summary_of("run")["accuracy"] == 0.5


def test_generated_problems_have_a_row_too(run):
    run(SHOWS_ROW, "--task", "demo", "--limit", 1, data=None)
    ((references, row),) = seen()
    assert row == {"id": "0", "question": predictions_of("run")[0]["question"], "answer": references[0]}


def test_a_matrix_scores_and_reports_a_file_without_answers(acdir, endpoint):
    endpoint.answer = lambda body: "40 + 2"
    write_lines("data.jsonl", [{"question": each["question"], "puzzle": each} for each in PUZZLES])
    Path("mine.py").write_text("def score(reply, references, row): return row['puzzle']['target'] == 42")
    Path("m.toml").write_text('[tasks.p]\ndata = "data.jsonl"\nscorer = "mine"\n[settings.a]\n[settings.b]\nseed = 1')
    acdir("matrix", "m.toml", "--url", endpoint.url, "--plugins", "mine.py", "--output", "out")
    assert [summary_of(f"out/p/{name}")["accuracy"] for name in "ab"] == [0.25, 0.25]


def test_in_training_the_scorer_decides_and_careful_answers_only_supply_texts(checkpoint, tmp_path):
    solved = {"question": "Make 45.", "numbers": [40, 5], "target": 45, "answer": "40 + 5"}
    rows = [each | {"answer": None} for each in PUZZLES[:2]] + [PUZZLES[2] | {"answer": "43"}, solved]
    options = EngineOptions(ckpt_path=str(checkpoint), plugins=[str(COUNTDOWN)], gen_length=8)

    def load(rows):
        data = CriticData(data=str(write_lines(tmp_path / "data.jsonl", rows)), scorer="countdown")
        return ProblemSets(data, Planner(EngineConfig(options)), options)

    sets = load(rows)
    assert sets.fingerprint() != load([*rows[:3], solved | {"note": "edited"}]).fingerprint()
    assert sorted(item.question for item in sets.unanswered()) == ["Make 41.", "Make 42.", "Make 43."]
    sets.take_as_references(["40 + 1"] * 3)
    items = sorted([*sets.validation, *sets.training(0, 3)], key=lambda item: item.question)
    assert list(map(reference_text, items)) == ["40 + 1"] * 3 + ["40 + 5"] and not sets.unanswered()
    assert [sets.is_right(item, "40 + 1") for item in items] == [True, False, False, False]
    assert sets.is_right(items[1], "2 + 40") and sets.has_references
