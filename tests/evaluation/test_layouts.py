"""Files whose problems are more than a question and an answer: passages, options, chats, nested answers and code."""

import functools
import json

import pytest
from acdir_server.metrics.records import DataError

from tests.evaluation.rows import read_rows

TREES = ["ash", "elm", "yew"]
ASKED = "Evergreen?\nA. ash\nB. elm\nC. yew"
USER, SYSTEM = {"role": "user", "content": "2 + 9?"}, {"role": "system", "content": "Be brief."}


@pytest.fixture
def read(tmp_path):
    return functools.partial(read_rows, tmp_path)


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"context": "Ida has 4.", "question": "How many?"}, "Ida has 4.\n\nHow many?"),
        ({"Passage": ["Ida has 4.", "Jo has 0."], "input": "How many?"}, "Ida has 4.\n\nJo has 0.\n\nHow many?"),
        ({"instruction": "Add.", "input": "1, 3"}, "Add.\n\n1, 3"),
        ({"instruction": "Add 1 and 3.", "input": ""}, "Add 1 and 3."),
    ],
)
def test_a_passage_goes_before_its_question(read, caplog, row, question):
    (item,) = read(row | {"answer": 4, "id": 1, "data_source": "mine"})
    assert item.question == question and not caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {"choices": TREES, "answer": 2},
        {"choices": TREES, "answer": 3},
        {"choices": TREES, "answer": "yew"},
        {"options": TREES, "answer": "(c)"},
        {"options": ["A)ash", "B)elm", "C)yew"], "correct": "C"},
        {"options": {"A": "ash", "B": "elm", "C": "yew", "D": None}, "answer": "C. yew"},
        {"choices": {"text": TREES, "label": ["1", "2", "3"]}, "answerKey": "3"},
        {"question": {"stem": "Evergreen?", "choices": [{"text": text} for text in TREES]}, "answerKey": "C"},
        {"option1": "ash", "option2": "elm", "option3": "yew", "answer": 3},
        {"question": ASKED, "choices": TREES, "answer": "C"},
        {"choices": TREES, "label": [0, 0, 1]},
        {"answers": TREES, "label": 3},
        {"options": [{"key": key, "value": text} for key, text in zip("ABC", TREES, strict=True)], "answer": "yew"},
        {"options": TREES, "answer": None, "label": "C"},
        "Evergreen?,ash,elm,yew,c\n",
        "question,choices,answer\nEvergreen?,\"['ash' 'elm'\n 'yew']\",C\n",
        "question,choices,answer\nEvergreen?,\"{'text': array(['ash', 'elm', 'yew'], dtype=object), "
        "'label': array(['A', 'B', 'C'], dtype=object)}\",C\n",
        "Question,A,B,C,D,Answer\nEvergreen?,ash,elm,yew,,C\n",
        "question,answer,A,B,C\nEvergreen?,C,ash,elm,yew\n",
        "question,choices,answer\nEvergreen?,\"['ash', 'elm', 'yew']\",2.0\n",
        "Evergreen?,ash,elm,yew,C\nWhich comes first?,input,output,answer,A\n",
        "sep=;\nTrees;;;;\n\nEvergreen?;ash;elm;yew;C;\n",
    ],
)
def test_options_are_shown_and_the_answer_becomes_a_letter(read, row):
    item = read(row if isinstance(row, str) else {"question": "Evergreen?", **row})[0]
    assert (item.question, item.references, item.options, item.kind) == (ASKED, ["C"], tuple(TREES), "choice")


def test_distractors_are_shuffled_with_the_answer(read):
    wrong = {"Incorrect Answer 1": "ash", "Incorrect Answer 2": "elm"}
    items = read(*({"Question": f"Evergreen {number}?", "Correct Answer": "yew", **wrong} for number in range(30)))
    assert all(item.options["ABC".index(item.references[0])] == "yew" for item in items)
    assert {item.references[0] for item in items} == set("ABC") and sorted(items[0].options) == TREES


def test_the_whole_file_decides_where_indexes_start(read):
    def letters(*answers, field="choices", more=(), **options):
        rows = ({"question": "Which?", field: [*TREES, "oak"], "answer": each, **dict(more)} for each in answers)
        return "".join("".join(item.references) for item in read(*rows, **options))

    assert (letters(1, 0), letters(1, 4), letters(1, 3, choice_answers="index1")) == ("BA", "AD", "AC")
    for answers, field in (((1, 3), "choices"), (("1", "3"), "options"), ((2,), "options"), (([1, 3], 2), "choices")):
        with pytest.raises(DataError, match=r"line 1: .* --choice_answers index0 .* --choice_answers index1"):
            letters(*answers, field=field)
    assert letters(1, 3, more={"subject": "trees"}) == letters(1, 3, field="endings") == "BD"  # MMLU and HellaSwag.


@pytest.mark.parametrize(
    ("row", "told"),
    [
        ({"choices": [2, 3, 4], "answer": 2}, "could mean two .* --choice_answers text or --choice_answers index0"),
        ({"choices": TREES, "answer": "oak"}, "'oak' names none of the 3 options"),
        ({"choices": "ash, elm", "answer": "A"}, "no list of options"),
        ({"choices": ["ash"], "answer": "A"}, "2 to 26 options"),
        ({"test": "def check(f):\n    assert f()"}, "nothing runs the tests"),
        ({"test": "def test_it():\n    assert f()", "entry_point": "f"}, "nothing runs the tests"),
        ({"test": "assert f(", "entry_point": "f"}, "not valid Python"),
    ],
)
def test_a_doubtful_problem_is_refused(read, row, told):
    with pytest.raises(DataError, match=f"line 1: .*{told}"):
        read({"question": "Which?", **row})


def test_options_can_be_named_or_left_out(read):
    row = {"question": "Evergreen?", "trees": TREES, "options": {"depth": 2, "wide": 1}, "answer": "yew"}
    assert read(row, choices_field="Trees")[0].question == ASKED
    assert read(row, choices_field="none", ignore_fields=["trees"])[0].references == ["yew"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, USER, assistant(r"2 + 9 = \boxed{11}")]},
        {"messages": [SYSTEM, USER, assistant("That makes eleven.")], "answer": 11},
        {"messages": [SYSTEM, USER, assistant("It is 11, friend")], "answer": 11},
        {
            "system": "Be brief.",
            "conversations": [{"from": "human", "value": "2 + 9?"}, {"from": "gpt", "value": "11"}],
        },
        {"prompt": [SYSTEM, {"role": "user", "content": [{"type": "text", "text": "2 + 9?"}]}], "answer": 11},
        {"prompt": [SYSTEM, USER], "completion": [assistant("11")]},
        {"prompt": [SYSTEM, USER], "reward_model": {"style": "rule", "ground_truth": "11"}},
        {"prompt": [SYSTEM, USER], "answer": "2 + 9 is\n#### 11"},
        f"prompt,answers\n\"{[SYSTEM, USER]}\",\"{{'text': array(['11'], dtype=object)}}\"\n",
        {"messages": json.dumps([SYSTEM, USER]), "answers": {"text": ["11"], "answer_start": [5]}},
    ],
)
def test_a_chat_is_sent_without_its_answer(read, row):
    (item,) = read(row)
    assert (item.messages, item.references) == ([SYSTEM, USER], ["11"])


def test_an_opening_for_the_model_to_continue_is_kept(read):
    rows = [{"messages": [USER, assistant("Let us think.")], "answer": answer} for answer in (11, 12)]
    assert read(*rows)[0].messages[-1] == assistant("Let us think.")
    assert read({"messages": [USER, assistant("The sum is")], "answer": 11})[0].question == "The sum is"


def test_nested_fields_can_be_named(read):
    row = {"in": {"Text": "Who?"}, "out": {"best": {"value": "Ida", "aliases": ["I."]}, "worst": "Jo"}}
    (item,) = read(row, question_fields=["in.Text"], answer_field="out.best")
    assert (item.question, item.references) == ("Who?", ["Ida", "I."])


def test_an_article_with_highlights_is_a_summary(read):
    (item,) = read({"article": "It rained. A lot.", "highlights": "Rain: 70.0 mm"})
    assert (item.kind, item.question, item.references) == ("summary", "It rained. A lot.", ["Rain: 70.0 mm"])
