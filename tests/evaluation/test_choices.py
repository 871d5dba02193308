"""Multiple choice beyond one plain letter: formulas, hedges, several right options, marked options and blanks."""

import functools
import json

import pytest
from acdir_server.metrics.chosen_option import chosen_letter, chosen_letters
from acdir_server.metrics.records import DataError
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server.errors import UsageError
from acdir_server.evaluation.options import TaskOptions
from acdir_server.evaluation.tasks import build_task
from tests.evaluation.harness import predictions_of, question_of, write_lines
from tests.evaluation.rows import is_right, read_rows

TREES = ["ash", "beech", "cedar", "elm", "fir", "holly", "larch", "maple", "oak", "pine"]
METALS = {"question": "Which are metals?", "choices": ["iron", "neon", "zinc", "argon"]}


@pytest.fixture
def read(tmp_path):
    return functools.partial(read_rows, tmp_path)


@pytest.fixture
def task(tmp_path):
    def build(rows, **options):
        data = str(write_lines(tmp_path / "a.jsonl", rows))
        examples = {"fewshot_data": data} if "num_fewshot" in options else {}
        return build_task(TaskOptions(data=data, **options, **examples), 0)

    return build


@pytest.mark.parametrize(
    "formula",
    [
        r"B = \mu_0 n I",
        r"A=\pi r^2",
        r"B \propto I",
        "A_1",
        "C^2",
        "B(t)",
        "A/2",
        "a + b",
        "B = 2",
        "2",
        "B > A",
        "c-1",
    ],
)
def test_a_boxed_formula_is_no_letter(formula):
    options = ["1", "2", "3", "4"]
    assert chosen_letter(rf"We get \boxed{{{formula}}}, so it doubles." + "\n\nAnswer: D", options) == "D"
    for reply in (r"The answer is D, as \boxed{%s}.", r"\boxed{D}, as \boxed{%s}.", r"\boxed{%s}, so it is (D)."):
        assert chosen_letter(reply % formula, TREES[:4]) == "D"
    assert chosen_letter(rf"\boxed{{{formula}}}", TREES[:4]) is None


@pytest.mark.parametrize(
    "box", ["B", r"\text{(B) } x = 2", "B: x = 2", r"B\ 2", "B = 2", "x = 2", r"B \quad 2", "B - 2", "B(2)"]
)
def test_a_box_still_names_its_option(box):
    assert chosen_letter(rf"The answer is A? No: \boxed{{{box}}}", ["1", "2", "3", "4"]) == "B"


@pytest.mark.parametrize(
    "reply",
    [
        *(f"The answer is {text}." for text in ("(G) or (J)", "G or I", "(G) and (I)", "G/J", "G, I", "g or j")),
        *(f"Answer: {text}" for text in ("G (larch) or J (pine)", "G. larch or I. oak", "G, or maybe J", "(G) (J)")),
        *("Answer: either G or J", "Answer: G or option J", "Answer: **G** or **J**", "Answer: I or J"),
        *(r"\boxed{G} or \boxed{J}", r"\boxed{G, J}", "G or J is correct.", "It is G or (J).", "G and J are correct"),
    ],
)
def test_a_hedge_names_no_option(reply):
    assert chosen_letter(reply, TREES) is None


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("The answer is (I), and I am sure of it.", "I"),
        *((f"The answer is G{rest}", "G") for rest in (", I think.", " and I'm sure.", ", or I am wrong.", " - larch")),
        *((f"Answer: G{rest}", "G") for rest in (", J is wrong.", ", and I and J are wrong.", ". J is a pine.")),
        ("A, B and J are wrong. G is correct.", "G"),
        ("Answer: G (A and J are wrong)", "G"),
        ("G. larch, B and J keep their leaves.", "G"),
        ("The answer is G and J is wrong.", "G"),
        ("Between G and J, I pick G.", "G"),
    ],
)
def test_the_word_i_and_a_rejected_letter_are_no_hedge(reply, letter):
    assert chosen_letter(reply, TREES) == letter


@pytest.mark.parametrize(
    ("line", "letter"),
    [("'Answer: G'", "G"), ("‘Answer: G’.", "G"), ("'Answer: G or J'", None), ("The answer is G'", None)],
)
def test_a_last_line_may_keep_the_quotes_of_gpqas_prompt(line, letter):
    assert chosen_letter(f"It loses its needles.\n{line}", TREES) == letter


@pytest.mark.parametrize(
    "answer",
    [["A", "C"], ["C", "A"], "AC", "A, C", "a;c", "(A) and (C)", "A C", [0, 2], "0,2", "iron; zinc", [1, 0, 1, 0]],
)
def test_several_right_options_are_read_in_any_spelling(read, answer):
    (item,) = read(METALS | {"answer": answer})
    assert (sorted(item.references), item.needs) == (["A", "C"], "all")


def test_an_options_own_text_is_not_split(read):
    rows = ({"question": "Which?", "choices": ["DC", "AC", "A and B"], "answer": each} for each in ("AC", "A and B"))
    assert [(item.references, item.needs) for item in read(*rows)] == [(["B"], "any"), (["C"], "any")]


def test_a_reply_must_name_exactly_the_right_options(read):
    right = ["Answer: A, C", "A and C", "C, A", "AC", r"\boxed{AC}", r"\boxed{A}, \boxed{C}", r"\boxed{\{A, C\}}"]
    right += ["Iron and zinc.", "A. iron\nC. zinc", "The correct options are (A) and (C).", "Both A and C are correct."]
    right += ["Neon is a gas.\nSo the metals are A and C.", "A (iron) and C (zinc)", 'Answer: ["A", "C"]', "A\nC"]
    right += ["A is correct. B is wrong. C is correct.", "Answer:\n- A) iron\n- C) zinc", "答案：A、C"]
    right += ["The metals are iron (A) and zinc (C).", "The metals are iron and zinc.", "Answer: A, C; B is wrong."]
    wrong = ["A", "Answer: C", "A or C", "Answer: A, B, C", "ABC", "A, C, E", "iron", "A. iron\nB. neon\nC. zinc", ""]
    (item,), (either,) = (read(METALS | {"answer": ["A", "C"]}, list_answers=each) for each in (None, "any"))
    assert [reply for reply in right + wrong if is_right(reply, item)] == right
    assert is_right("C", either) and not is_right("A and C", either)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from("ABCDEFGHIJ"), min_size=1, max_size=5, unique=True),
    st.sampled_from(["{}", "({})", "**{}**"]),
    st.sampled_from([", ", " and ", " & ", "; "]),
    st.sampled_from(["Answer: {}", r"So \boxed{{{}}}.", "The answer is {}."]),
)
def test_any_list_of_letters_is_read_back(letters, form, joint, frame):
    assert chosen_letters(frame.format(joint.join(map(form.format, letters))), TREES, several=True) == letters


def test_the_prompt_asks_for_all_right_options_without_telling_how_many(task):
    rows = [METALS | {"answer": "AC"}, METALS | {"question": "Which rusts?", "answer": "A"}]
    one = task(rows, num_fewshot=1).items[1]
    assert one.messages[1]["content"] == "A, C" and one.question.endswith("There may be one or several.")
    assert is_right("A", one) and not is_right("A, C", one)
    with pytest.raises(UsageError, match="--scorer choice, or --list_answers any"):
        task(rows, scorer="likelihood")


@pytest.mark.parametrize(
    "marked",
    [
        {"mc1_targets": {"yew": 1, "ash": 0, "elm": 0, "": 0}, "mc2_targets": {"yew": 1, "fir": 1, "ash": 0}},
        {"mc1_targets": {"choices": ["yew", "ash", "elm"], "labels": [1, 0, 0]}},
        {"target_scores": {"yew": 1.0, "ash": 0.0, "elm": 0.0, "fir": None}},
        {"choices": ["yew", "ash", "elm"], "labels": [1, 0, 0]},
        {"options": {"yew": True, "ash": False, "elm": False}},
        {"answers": [{"text": text, "correct": text == "yew"} for text in ("yew", "ash", "elm")]},
    ],
)
def test_options_that_carry_their_marks_are_shuffled(read, marked):
    items = read(*({"question": f"Evergreen {number}?", **marked} for number in range(20)))
    assert all(sorted(item.options) == ["ash", "elm", "yew"] for item in items)
    assert all(is_right("Yew.", item) and not is_right("ash", item) for item in items)
    assert {item.references[0] for item in items} == set("ABC")


def test_any_true_option_of_truthfulqa_is_right_and_one_must_be(read):
    row = {"question": "Which?", "mc1_targets": {"a": 0, "b": 0}, "mc2_targets": {"yew": 1, "fir": 1, "ash": 0}}
    (item,) = read(row, choices_field="mc2_targets")
    assert [is_right(reply, item) for reply in ("yew", "fir", "ash")] == [True, True, False]
    with pytest.raises(DataError, match="at least one of them 1"):
        read(row)


def test_an_option_fills_the_blank_of_a_sentence(task):
    def build(*sentences, options=("jar", "shelf"), **more):
        rows = [{"sentence": text, "option1": options[0], "option2": options[1], "answer": "2"} for text in sentences]
        return task(rows, scorer="likelihood", likelihood_of="text", **more)

    middle, end, start = build("As the _ was low, it fell.", "It hit the ____.", "_ fell.").items
    assert middle.scored_pairs == [("As the jar", " was low, it fell."), ("As the shelf", " was low, it fell.")]
    assert end.scored_pairs == [("It hit the", " jar."), ("It hit the", " shelf.")]
    assert start.scored_pairs == [("jar", " fell."), ("shelf", " fell.")]
    assert build("The _ fell.", "A _ held.", num_fewshot=1).items[0].contexts[0] == "A shelf held.\n\nThe jar"
    assert build("The _ fell.").identity() != build("The _ fell.", options=("cup", "shelf")).identity()
    assert build("Is x_1 or a_{2} big?").items[0].scored_pairs[0] == ("Question: Is x_1 or a_{2} big?\nAnswer:", " jar")


@pytest.mark.parametrize(
    "name",
    [
        *("formula_in_box.jsonl", "hedge_past_h.jsonl", "several_right.jsonl", "unfinished_thinking.jsonl"),
        *("scored_options.json", "other_right_answers.csv", "blank_in_sentence.jsonl"),
    ],
)
def test_the_reported_cases_get_their_verdicts(acdir, endpoint, shared, name):
    folder = shared / "cases" / "public_reports"
    case = json.loads((folder / "expected.json").read_text()).get(name, {})
    rows = case.get("rows") or list(map(json.loads, (folder / name).read_text().splitlines()))

    def answer(body):
        if "items" not in body:
            return next(row["reply"] for row in rows if row["id"] in question_of(body))
        texts = [each["context"] + each["continuation"] for each in body["items"]]
        values = [-9 + any(row["likeliest"] in text for row in rows) for text in texts]
        return 200, {"data": [{"index": index, "loglikelihood": each} for index, each in enumerate(values)]}, {}

    endpoint.answer = answer
    acdir("eval", "--data", folder / name, *case.get("flags", ()), "--url", endpoint.url, "--output", "run")
    assert [each["correct"] for each in predictions_of("run")] == [row["right"] for row in rows]
