"""An unclear file stops the run with the flag that settles it. The public sets' layouts need none."""

import contextlib
import functools
import json
import re
import shlex
from pathlib import Path

import pytest
from acdir_server.metrics.datafile import read_items
from acdir_server.metrics.records import DataError

from acdir_server.errors import UsageError
from acdir_server.training.workspace import Workspace
from tests.evaluation.harness import ROOT, predictions_of, question_of, summary_of, write_lines
from tests.evaluation.rows import is_right, read_rows

ASK = {"question": "Which?"}
FOUR = ["ash", "elm", "yew", "oak"]


@pytest.fixture
def read(tmp_path):
    return functools.partial(read_rows, tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("table", [["Zoë", 4]], '[["Zoë", 4]]'),
        ("context", {"title": "Ida"}, '{"title": "Ida"}'),
        ("facts", ["Ida has 4.", "Jo has 0."], "Ida has 4.\n\nJo has 0."),
        ("a", 3, "3"),
        ("source", "long " * 19 + "text", "long " * 19 + "text"),
        *((name, "Ida", "Ida") for name in ("background_info", "info", "title", "hint", "code", "blood_type")),
        *((name, "Ida", "Ida") for name in ("target_language", "student_answer", "input_file", "abstract")),
        *((name, "x is 2", "x is 2") for name in ("equation", "notes", "source_text", "target", "task")),
        ("points", [[0, 1]], "[[0, 1]]"),
    ],
)
def test_a_field_that_may_belong_to_the_question_is_shown_or_ignored_by_a_flag(read, name, value, shown):
    rows = [ASK | {"answer": 1, name: None}, ASK | {"answer": 7, name: value, "level": 2}]
    with pytest.raises(DataError, match=f"line 2: .* --question_field {name} question. .* --ignore_fields {name}.$"):
        read(*rows)
    assert read(*rows, question_fields=[name, "question"])[1].question == f"{shown}\n\nWhich?"
    assert read(*rows, ignore_fields=[name.upper()]) == read(*rows, scorer=None)
    assert read(*rows, scorer=None)[1].question == "Which?"


def fields(names, **values):
    return dict.fromkeys(names.split(","), "some text") | values


GPQA = "Pre-Revision Question,Pre-Revision Incorrect Answer 1,Self-reported question-writing time (minutes),Question,"
GPQA += "Explanation,Revision Comments (from Question Writer),Subdomain,Writer's Difficulty Estimate,Record ID,"
GPQA += "Extra Revised Question,Non-Expert Validator Accuracy,Majority Non-Expert Vals Incorrect,High-level domain,"
GPQA += "Expert Validator Accuracy,Question Writer,Feedback_EV_1,Websites visited_NEV_3,Canary String"
WRONG = {f"Incorrect Answer {number}": FOUR[number] for number in (1, 2, 3)}
TRIVIA = {"value": "ash", "aliases": ["Ash tree"], "normalized_value": "ash", "type": "WikipediaEntity"}
RULE = {"style": "rule", "ground_truth": "7"}
PUBLIC = {
    "MATH": (fields("problem,level,type", solution=r"\boxed{3}"), ["3"]),
    "MMLU": (fields("question,subject", choices=FOUR, answer=2), ["C"]),
    "MMLU-Pro": (
        fields("question_id,question,cot_content,category,src,answer_index", options=FOUR, answer="C"),
        ["C"],
    ),
    "ARC": (fields("id,question", choices={"text": FOUR, "label": list("1234")}, answerKey="3"), ["C"]),
    "GPQA": (fields(GPQA, **{"Correct Answer": "ash"}, **WRONG), None),
    "SciQ": (fields("question,support", correct_answer="ash", distractor1="elm", distractor2="yew"), None),
    "AQuA": (fields("question,rationale", options=["A)1", "B)2"], correct="B"), ["B"]),
    "WinoGrande": (fields("qID,sentence", option1="ash", option2="elm", answer="2"), ["B"]),
    "MBPP": (fields("source_file,task_id,prompt,code", test_imports=[], test_list=["assert f()"]), None),
    "AIME": (fields("id,problem,solution,url,year", answer="070"), ["070"]),
    "AIME 1983": (fields("ID,Year,Problem Number,Question,Part", Answer=70), ["70"]),
    "AMC": (fields("id,problem,question,url", answer=7.0), ["7"]),
    "SVAMP": (fields("ID,Body,Question,Equation,Type,question_concat", Answer=7.0), ["7"]),
    "SQuAD": (fields("id,title,context,question", answers={"text": ["1", "2"], "answer_start": [0, 5]}), ["1", "2"]),
    "SQuAD's own": (fields("context,question", is_impossible=False, answers=[{"text": "a", "answer_start": 0}]), ["a"]),
    "DROP": (fields("section_id,query_id,passage,question", answers_spans={"spans": ["3"], "types": ["n"]}), ["3"]),
    "TriviaQA": (fields("question,question_source,entity_pages,search_results", answer=TRIVIA), ["ash", "Ash tree"]),
    "NQ-open": (fields("question", answer=["4 May 1972", "May 1972"]), ["4 May 1972", "May 1972"]),
    "WebQuestions": (fields("url,question", answers=["ash", "elm"]), ["ash", "elm"]),
    "verl": (
        fields("data_source,prompt,ability,extra_info", reward_model=RULE),
        ["7"],
    ),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_sets_layout_needs_no_flag(read, caplog, name):
    row, references = PUBLIC[name]
    text = {key: f"The {key}." if value == "some text" and name != "AMC" else value for key, value in row.items()}
    item, _ = read(text, text)
    assert (item.references, item.needs, caplog.text) == (references or item.references, "any", "")


def test_the_examples_need_no_flag():
    assert [len(read_items(path)) > 1 for path in ROOT.glob("examples/*.jsonl")] == [True, True]


@pytest.mark.parametrize(
    "row",
    [
        *(ASK | {"answer": each} for each in ([2, 3, 5], ["2", "3"], [2, 2], [1, 12], ["red", "blue"])),
        ASK | {"answers": [2, 3]},
        "question,answer\nWho?,\"['Ida', 'Jo']\"\n",
    ],
)
def test_a_list_that_may_be_one_answer_stops_the_run(read, row):
    with pytest.raises(DataError, match=r"line \d: .* --list_answers any"):
        read(row)
    for meaning in ("any", "all", "ordered"):
        (item,) = read(row, list_answers=meaning)
        first, whole = is_right(item.references[0], item), is_right(", ".join(item.references), item)
        assert len(item.references) > 1 and (first if meaning == "any" else whole and not first)
    assert read(row, list_answers="text")[0].references[0].startswith("[")
    assert read(row, scorer="contains_all")[0].needs == "any"


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            [2, 3, 5],
            ["2, 3, 5", "5,3,2", "[2, 3, 5]", "2 3 5", "The primes are 2, 3, and 5.", r"So \boxed{\{2, 3, 5\}}."],
            ["3", "2, 3", "2, 3, 5, 7", "2, 3 or 5", "2, 3, 3", "235", "", r"2, 3, 5? No: \boxed{2, 3}"],
        ),
        ([2, 3], [r"$\boxed{2}$ and $\boxed{3}$", "x = 2, x = 3", "Answer: **3 and 2**\nDone."], [r"\boxed{2}"]),
        ([1000, 0.5], ["1,000 and 1/2"], ["1, 0, 0.5"]),
        (["red", "blue"], ["Blue and red.", "They are:\n- red\n- blue", "red\nblue", '["red", "blue"]'], ["red"]),
        (["Trinidad and Tobago", "Peru"], ["Peru, Trinidad and Tobago"], ["Peru and Tobago"]),
        (["(1, 2)", "(3, 4)"], ["(3, 4), (1, 2)"], ["(1, 3), (2, 4)"]),
    ],
)
def test_a_reply_must_give_all_of_a_list_and_no_more(read, answer, right, wrong):
    (item,) = read(ASK | {"answer": answer}, list_answers="all")
    assert [reply for reply in right + wrong if is_right(reply, item)] == right


def test_an_ordered_list_is_right_in_its_order_only(read):
    for row, reply in (({"answer": [2, 1, 3]}, "2, 1, 3"), ({"choices": FOUR[:3], "answer": "B, A, C"}, "B, A, C")):
        with pytest.raises(DataError, match="ordered"):
            read(ASK | row)
        (item,) = read(ASK | row, list_answers="ordered")
        assert is_right(reply, item) and not is_right(", ".join(sorted(reply.split(", "))), item)


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (ASK | {"answer": "0101"}, ["0101", "It is 0101 in base 2.", r"\boxed{0101_2}", "0b0101"], ["101", "00101"]),
        ("question,answer\nZip?,'02134\n", ["The answer is 02134, in zone 5.", r"\boxed{\text{02134}}"], ["2134"]),
        ({"question": "Bond's number?", "answer": "007"}, ["Agent 007."], ["7", r"\boxed{7}", "-007"]),
        ({"question": "Find 2 in three bits.", "answer": "010"}, ["010"], ["10"]),
        ({"problem": "Which?", "answer": "070"}, ["70", "070", r"\boxed{70}"], ["7"]),
        ({"question": "Find $m + n$.", "answer": "070"}, ["70", "070"], ["700"]),
        (ASK | {"answer": "001", "id": "AIME-3"}, ["1"], ["10"]),
    ],
)
def test_leading_zeros_make_text_except_in_aime(read, row, right, wrong):
    (item,) = read(row)
    assert [reply for reply in right + wrong if is_right(reply, item)] == right
    assert is_right(str(int(item.references[0])), item, "math")


@pytest.mark.parametrize(
    ("answer", "field", "part"),
    [
        ({"numbers": [40, 2], "target": 42}, "target", "42"),
        ({"value": 5, "unit": "km"}, "value", "5"),
        ({"city": "Oslo"}, "city", "Oslo"),
        ([{"type": "person", "text": "Ida"}], "text", "Ida"),
    ],
)
def test_an_object_is_never_scored_as_a_part_of_itself(read, answer, field, part):
    for named in (None, "answer"):
        with pytest.raises(DataError, match=f"is an object .* --answer_field answer.{field},"):
            read(ASK | {"answer": answer}, answer_field=named)
    assert read(ASK | {"answer": answer}, answer_field=f"answer.{field}")[0].references == [part]
    text = json.dumps(answer)
    assert read(ASK | {"answer": text})[0].references == [text]
    assert read('question,answer\nWhich?,"{}"'.format(text.replace('"', '""')))[0].references == [text]


@pytest.mark.parametrize(
    "row",
    [
        "Question,Best Answer,Correct Answers,Incorrect Answers\nWhich?,ash,ash; the elm;,oak; yew\n",
        "Question,Correct Answers\nWhich?,ash; the elm\n",
        "question,answer,aliases\nWhich?,ash,\"['the elm']\"\n",
        ASK | {"answer": "ash", "answer_aliases": ["the elm"]},
        ASK | {"answer": "ash", "Alternative answer": "the elm"},
    ],
)
def test_further_right_answers_count(read, row):
    (item,) = read(row)
    assert item.references == ["ash", "the elm"] and is_right("Elm.", item) and not is_right("oak", item)


def test_the_flags_that_a_refusal_names_settle_it(acdir, endpoint):
    Path("a.csv").write_bytes("question,options,answer,miasto\nGdzie?,\"['a', 'Łódź', 'c']\",2,Łódź\n".encode("cp1250"))
    flags, endpoint.answer = ["--data", "a.csv", "--url", endpoint.url, "--output", "run"], lambda body: "Łódź"
    for pattern, value in (("--encoding", "cp1250"), ("--ignore_fields miasto", ""), ("--choice_answers index1", "")):
        assert re.search(pattern, acdir("eval", *flags, status=2).err) and not endpoint.bodies
        flags += shlex.split(f"{pattern} {value}")
    acdir("eval", *flags)
    assert "B. Łódź" in question_of(endpoint.bodies[0]) and summary_of("run")["accuracy"] == 1


def test_another_meaning_of_a_list_scores_the_stored_replies_again(acdir, endpoint):
    write_lines("a.jsonl", [ASK | {"answer": [2, 3]}])
    flags, endpoint.answer = ["eval", "--data", "a.jsonl", "--url", endpoint.url, "--output", "run"], lambda body: "3"
    acdir(*flags, "--list_answers", "any")
    acdir(*flags, "--list_answers", "all")
    (prediction,) = predictions_of("run")
    assert (prediction["earlier_score"], prediction["score"], len(endpoint.bodies)) == (1, 0, 1)
    assert "does not check" in acdir(*flags, "--list_answers", "all", "--scorer", "rouge", status=2).err


@pytest.mark.parametrize(
    ("begun", "now", "resumes"),
    [
        ("3", "4", True),
        ("3", "4, any", True),
        ("3, 10 s, 2 GiB", "4, 10 s, 2 GiB", True),
        ("3", "4, all", False),
        ("3, 10 s, 2 GiB", "4, 5 s, 2 GiB", False),
        ("1234567890abcdef", "4234567890abcdef", False),
    ],
)
def test_a_training_run_resumes_after_an_upgrade_of_the_built_in_scorers(tmp_path, begun, now, resumes):
    workspace = Workspace(tmp_path / "critic")
    workspace.claim({"scorer_version": begun})
    workspace.write("checkpoint", {}, {})
    with contextlib.nullcontext() if resumes else pytest.raises(UsageError, match="scorer_version was"):
        workspace.claim({"scorer_version": now})
    assert workspace.begun()["scorer_version"] == begun
