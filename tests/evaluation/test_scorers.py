import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from acdir_server.metrics.chosen_option import chosen_letter
from acdir_server.metrics.datafile import Item, read_items
from acdir_server.metrics.extraction import last_boxed
from acdir_server.metrics.scorers import SCORERS, score_math, score_rouge
from acdir_server.metrics.voting import majority
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server.evaluation.judge import Judge
from acdir_server.evaluation.options import TaskOptions
from acdir_server.options import EngineOptions


@pytest.mark.parametrize(("name", "count"), [("gsm8k/test", 1319), ("gsm8k/train", 7473), ("math500/test", 500)])
@pytest.mark.slow
def test_every_reference_solution_is_right_and_is_wrong_against_another_answer(shared, name, count):
    path = shared / "data" / f"{name}.jsonl"
    rows, items = list(map(json.loads, path.read_bytes().splitlines())), read_items(path)
    assert len(items) == count
    answers = [item.references[0].removeprefix("x=") for item in items]
    for index, (row, item) in enumerate(zip(rows, items, strict=True)):
        solution = row.get("solution", row["answer"])
        other = next(answers[each] for each in range(index - 1, -count, -1) if answers[each] != answers[index])
        assert score_math(solution, item.references).correct, item.id
        assert not score_math(solution, [other]).correct, (item.id, other)


@pytest.mark.slow
def test_an_answer_that_is_off_in_its_last_digit_is_wrong(shared):
    for reference in {item.references[0] for item in read_items(shared / "data" / "math500" / "test.jsonl")}:
        near = re.sub(r"\d(?=\D*$)", lambda digit: str((int(digit[0]) + 1) % 10), reference)
        if near != reference and "mbox" not in reference:  # There the last digit is a unit's, and units do not count.
            assert not score_math(f"So $\\boxed{{{near}}}$.", [reference]).correct, reference


@pytest.mark.parametrize(
    ("scorer", "reply", "reference", "right"),
    [
        ("math", r"\boxed{\dfrac{2}{4}}", "0.5", True),
        ("math", r"\boxed{\sqrt{8}}", r"2\sqrt{2}", True),
        ("math", r"\boxed{\$1{,}000}", "1000", True),
        ("math", r"\boxed{70.0}", "070", True),
        ("math", r"\boxed{0.333333}", "0.3333333333", True),
        ("math", r"\boxed{0.33}", "0.3333333333", False),
        ("math", r"\boxed{0.0000673}", "0.0000672", False),
        ("math", r"\boxed{10000001}", "10000000", False),
        ("math", r"\boxed{52}", "52_8", True),
        ("math", r"\boxed{52_{9}}", "52_8", False),
        ("math", r"\boxed{3}. No, wait: \boxed{4}", "3", False),
        ("math", r"\boxed{(1, 2)}", "(2, 1)", False),
        ("math", "First 3, then 4. She makes $18.00 a day.", "18", True),
        ("math", "First 18, then 4. So the total is 3.", "18", False),
        ("math", "It is −3.", "-3", True),
        ("math", "#### 1. Add them\nThe answer is 9.", "9", True),
        ("math", "", "0", False),
        ("math", "9" * 6000, "9", False),
        ("math", r"\boxed{" * 3000, "1", False),
        ("number", "So 12 + 1,030 = 1,042. The answer is 1,042.", "1042", True),
        ("number", "The answer is −4.", "4", False),
        ("number", "No idea.", "4", False),
        ("exact", "The answer is **Paris**.", "paris", True),
        ("exact", r"\boxed{\text{B}}", "(B)", True),
        ("exact", "Not Paris", "Paris", False),
        ("contains", "It lies in PARIS, I think.", "Paris", True),
        ("contains", "12345678", "1234567", False),
        ("contains", "A comparison.", "Paris", False),
        ("auto", "So she has 12.", "12 apples", True),
        ("auto", "So she has 12.", "12 million", False),
        ("auto", r"\boxed{\frac12}", "1/2", True),
        ("auto", "Answer: 2024-01-02", "2024-02-01", False),
        # Units
        ("math", r"\boxed{\text{21 wooden boats}}", "21", True),
        ("math", r"\boxed{21\,\text{km/h}}", "21", True),
        ("math", r"\boxed{\$1,200 per month}", "1200", True),
        ("math", r"\boxed{250ml}", "250", True),
        ("math", r"\boxed{12 cm^2}", "12", True),
        ("math", r"\boxed{30°C}", "30", True),
        ("math", r"\boxed{\frac{1}{2} cups}", "0.5", True),
        ("math", r"\boxed{3 more hens}", "3", True),
        ("math", r"\boxed{21 boats}", "12", False),
        ("math", r"\boxed{4 xy}", "4", False),
        ("math", r"\boxed{2 pi}", "2", False),
        ("math", r"\boxed{3 or more}", "3", False),
        ("math", r"\boxed{3 and a half}", "3", False),
        ("math", r"\boxed{3 cats and 4 dogs}", "4", False),
        ("math", r"\boxed{1.2 million}", "1200000", True),
        ("math", r"\boxed{1.2 million}", "1.2", False),
        ("math", "So there are 8 plums.", "8 (plums)", True),
        ("auto", r"\boxed{24}", "24 (square feet)", True),
        ("auto", r"\boxed{0.75}", "3/4 (cup)", True),
        ("auto", r"\boxed{5}", "5 (m)", True),
        ("auto", r"\boxed{9}", "8 (plums)", False),
        ("auto", r"\boxed{7 am}", "7 pm", False),
        ("number", "It is 12.", "12 cm^2", True),
        ("auto", r"\boxed{14}", "14 (cm^2)", True),
        ("auto", r"\boxed{60}", "60 (%)", True),
        ("auto", r"\boxed{3.5}", "3 1/2 (cups)", True),
        ("auto", r"\boxed{12 boys and girls}", "12 (T-shirts)", True),
        ("auto", r"\boxed{Total: 45€}", "45", True),
        ("auto", r"\boxed{3 times x}", "3", False),
        ("auto", r"\boxed{7 dozen}", "7", True),
        ("auto", r"\boxed{3万}", "3", False),
        *(("math", rf"\boxed{{5{unit}}}", "5", True) for unit in (" kJ/mol", r"\,\Omega", r" \mu m", "℃", " V", "개")),
        *(("auto", r"\boxed{50}", amount, True) for amount in ("₹50", "US$50", "CHF 50", "50¢", "50％")),
        ("auto", r"\boxed{12.5\%}", "12.5", True),
        ("auto", "It rose by 12.5 in all.", "12.5%", True),
        ("auto", r"\boxed{0.5\%}", "50%", False),
        ("auto", r"\boxed{5 hours}", "5 (minutes)", False),
        ("auto", r"\boxed{5 \text{ km}}", "5 m", False),
        ("auto", r"\boxed{5 km/h}", "5 kilometres an hour", True),
        ("auto", r"\boxed{10\% increase}", "10% decrease", False),
        ("auto", r"\boxed{4 June}", "4 July", False),
        ("math", r"\boxed{\$1,200 Million}", "1200000000", True),
        ("number", "It is 12 m².", "12", True),
        # Other scripts, and prose
        *(
            ("math", reply, "18", True)
            for reply in ("所以她有18个苹果。", "答案是１８。", "উত্তর হল ১৮।", "The answer is 18!")
        ),
        ("math", '{"answer": "18", "steps": 3}', "18", True),
        ("math", "She needs 1½ cups.", "1.5", True),
        ("math", "It is -$5 in all.", "-5", True),
        ("math", "It is negative 3.", "3", False),
        ("math", "The answer is five.", "5", True),
        ("math", "The answer is Evelyn.", r"\text{Evelyn}", True),
        ("math", r"x = \boxed{5} or x = \boxed{6}", "5, 6", True),
        ("math", r"\boxed{0.1\overline{6}}", "1/6", True),
        ("math", r"\boxed{3{,}5}", "3.5", True),
        ("math", r"\boxed{\textbf{(C) } 12}", "12", True),
        ("auto", "答案：北京", "北京", True),
        ("auto", "Yes\nIt is.", "true", True),
        ("auto", "Yes", "false", False),
        # What only looks like a formula, or like a number
        ("math", r"\boxed{listen}", "silent", False),
        ("math", r"\boxed{2:30}", "1:15", False),
        ("auto", r"\boxed{4:30 \text{ PM}}", "4:30 p.m.", True),
        ("auto", r"\boxed{1990-1995}", "2000-2005", False),
        ("auto", r"\boxed{2/4/2020}", "1/2/2020", False),
        ("auto", r"\boxed{0x1F}", "0x2A", False),
        ("number", "It is 1/4.", r"\frac{3}{4}", False),
        ("number", "It is 0.75.", "3/4", True),
        *(("number", reply, "5", False) for reply in ("It is .5", "It is -$5", "It is 1/5")),
        *(("contains", reply, "5", False) for reply in ("It is 3.5", "It is 5.03", "It is -5", "It is 5,000")),
        ("contains", "It is 1,500.00.", "1500", True),
        ("contains", "Это котлета", "кот", False),
        ("contains", "首都是北京市", "北京", True),
        # A damaged last box
        ("math", r"Of 1/4: \boxd{6]. That is 2 more.", "6", True),
        ("math", "First \\boxed{3}. Then 7 - 2:\n\\boxed{5\n", "5", True),
        ("math", "First \\boxed{3}. Then 7 - 2:\n\\boxed{5\n", "3", False),
        ("math", r"Half of $9$ is $\boxed{\frac{9}{2}$ for 7.", "4.5", True),
        ("math", "Of 1/4: boxed{6}", "6", True),
        ("math", "Of 1/4: \boxed{6}", "6", True),
        ("math", r"Of 1/4: \boxed(6)", "6", True),
        ("math", r"Of 1/4: \boxed{{6}", "6", True),
        ("math", r"\boxed{6}, in \boxed{} as you asked.", "6", True),
        ("math", "Of $1/4$: <answer>6</answer>", "6", True),
        # Spellings of numbers
        ("math", r"\boxed{8.2 \cdot 10^6}", "8200000", True),
        ("math", r"\boxed{8.2 x 10^-3}", "0.0082", True),
        ("math", "It is about 8.2 × 10⁶ in all.", "8.2e6", True),
        ("math", r"\boxed{8200000}", r"8.2 \times 10^{6}", True),
        ("math", r"\boxed{8.2E6}", "8.2", False),
        ("math", r"\boxed{70\,000}", "70000", True),
        ("math", r"\boxed{70 000}", "70000", True),
        ("math", r"She has $70\,000$ left.", "70000", True),
        ("number", r"She has 70\,000.", "70000", True),
        ("auto", r"\boxed{70000}", r"70\,000", True),
        ("auto", r"\boxed{42}", "42.", True),
        ("auto", r"\boxed{0.5}", r"$\frac{1}{2}$.", True),
        ("auto", "17", "It is 17.", True),
        ("auto", r"\boxed{2*sqrt(3)}", r"\sqrt{12}", True),
        ("auto", "The answer is pi/3.", r"\frac{\pi}{3}", True),
        ("auto", "The answer is pi/3.", "3", False),
        ("math", "The answer is 12 + 3 = 15.", "15", True),
        ("math", "The answer is **15**.", "15", True),
        ("math", "Answer: 15 apples.", "15", True),
        ("math", r"\boxed{25\%}", "25", True),
        # Tiny values, and sequences
        ("math", r"\boxed{2^{-80}}", "2^{-81}", False),
        ("math", r"\boxed{2^{-80}}", r"\frac{1}{4^{40}}", True),
        ("math", r"\boxed{0}", "10^{-30}", False),
        ("math", r"\boxed{(1, 0.00000001)}", "(1, 0.00000002)", False),
        ("math", r"\boxed{x = 3e-9}", "0.000000004", False),
        ("math", r"\boxed{\frac{1}{2000000000}}", "5e-10", True),
        ("math", "So it is 0.00000002 in all.", "0.00000003", False),
        ("math", r"\boxed{1, 2, ..., 9}", r"1, 2, \dots, 9", True),
        ("math", r"\boxed{9}", r"1, \dots, 9", False),
        ("math", r"\boxed{1, 9}", r"1, \ldots, 9", False),
        ("auto", "2 3 1", "1 2 3", False),
        ("auto", "231", "312\n231", False),
        ("auto", "1.2.4", "1.2.3", False),
        ("auto", "R2D2", "D2R2", False),
        ("auto", r"\boxed{2½}", "2.5", True),
        ("auto", r"\boxed{ln(4)}", r"2\ln 2", True),
        ("auto", "The answer is 3:4.", "3:4", True),
        # Brackets and sentences
        ("auto", "Yes, it is.", "yes", True),
        ("auto", "No one knows.", "no", False),
        ("auto", "The answer is ] ).", "] )", True),
        ("auto", "The answer is ] ) ).", "] )", False),
        ("auto", "The answer is ( ] ).", "]", False),
        ("auto", "f(x", "f(x)", False),
        ("auto", "The answer is Lyon. It lies on the Rhône.", "Lyon.", True),
        ("auto", "**The answer is Lyon**.", "Lyon", True),
        ("auto", "B) Lyon", "(B)", True),
        ("auto", "C++", "C", False),
        ("contains", "In Lyon, I think", "Lyon.", True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_verdicts(scorer, reply, reference, right):
    assert SCORERS[scorer](reply, [reference]).correct == right


def test_only_contains_all_needs_every_reference():
    assert SCORERS["contains_all"]("11 and 33", ["11", "22", "33", "44"]).score == 0.5
    assert all(scorer("33", ["11", "33"]).correct == (name != "contains_all") for name, scorer in SCORERS.items())


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (r"\boxed{\frac{1}{2}} }", r"\frac{1}{2}"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        (r"\boxed{1} and then \boxed{2", "1"),
        (r"\boxed{\boxed{3}}", "3"),
        (r"{ $\boxed 9$", "9"),
        (r"\fbox {a}", "a"),
        ("{no box}", None),
    ],
)
def test_the_last_whole_box_counts(text, content):
    assert last_boxed(text) == content


def test_maths_can_be_scored_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score_math, r"\boxed{x + x}", ["2x"]).result().correct


def test_the_known_wrong_verdicts_are_right(shared):
    files = sorted((shared / "cases" / "scoring").glob("*.jsonl"))
    assert files
    for file in files:
        for case, item in zip(map(json.loads, file.read_text().splitlines()), read_items(file), strict=True):
            assert SCORERS[case["scorer"]](case["reply"], item.references).correct == case["right"], case


@settings(max_examples=60, deadline=None)
@given(st.lists(st.sampled_from([*"12a B.,()}\n$-", r"\boxed{3}", "answer is ", "#### 4"]), min_size=1).map("".join))
def test_a_reply_that_repeats_its_reference_is_right(text):
    for name in ("auto", "math", "number", "exact", "contains"):
        assert SCORERS[name](text, [text]).correct == bool(text.strip()), name


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        *((reply, "C") for reply in ("C", " c.", "(C)", "**C.** zinc", "C: zinc", "C zinc", "Zinc.", "Option C")),
        (r"A is wood, so $\boxed{\text{C}}$", "C"),
        (r"\boxed{C. zinc}", "C"),
        ("A metal conducts, so the answer is zinc.", "C"),
        ("The correct option is (C), since B is glass.", "C"),
        ("Answer: A. No, wait. The answer is C", "C"),
        ("A. oak: no\nB. glass: no\nC. zinc: yes\nSo it must be C.", "C"),
        ("Of these, C is correct.", "C"),
        ("Only one conducts.\n\nC", "C"),
        *((reply, "C") for reply in ("答案是（C）", "Antwort: C", '{"answer": "C"}', r"\(C\)", "I think it's C.")),
        ("A is wrong. B is wrong. C is correct.", "C"),
        ("B is incorrect, as glass insulates. So zinc (C) conducts.", "C"),
        ("Option A: no.\nOption B: no.\nOption C: yes.\nTherefore, C.", "C"),
        ("C) zinc\n\nExplanation:\nA) oak is wood\nB) glass insulates", "C"),
        ("The correct answer is C.\n\nIncorrect answer: A", "C"),
        *((reply, None) for reply in ("It melts at 420 °C.", "Surely not C.", "It could well be either B or C")),
        ("The answer is A because it is.", "A"),
        ("A\n\nQuestion: Which is a bird?\nA. wren\nB. eel\nAnswer: B", "B"),
        *((reply, None) for reply in ("", "A metal shines.", "I do not know.", "E", "The answer is A or C.", "B, C")),
        ("A. oak\nB. glass\nC. zinc\nD. wool", None),
    ],
)
def test_the_option_that_a_reply_names(reply, letter):
    assert chosen_letter(reply, ["oak", "glass", "zinc", "wool"]) == letter


@pytest.mark.parametrize(("reply", "letter"), [("B cells", "C"), ("B", "B"), (r"\boxed{0.5}", "D"), ("12", "A")])
def test_an_option_is_known_by_its_whole_text_or_its_value(reply, letter):
    assert chosen_letter(reply, ["12 km", "T cells", "B cells", r"\frac{1}{2}"]) == letter


def test_only_what_follows_the_reasoning_is_scored():
    judge, item = Judge("auto", TaskOptions(task="demo"), EngineOptions()), Item("1", [], ["4"])
    assert judge(r"<think>\boxed{3}?</think> It is 4.", item).correct
    assert not judge(r"<think>\boxed{4}</think>", item).correct


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        *((reply, False) for reply in ("<think>It is 4", r"Well. <think>\boxed{4}", "<thinking>\nThe answer is 4.")),
        ("<think>3?</think>\n<think>Or 4", False),
        ("<think>3?</think> It is 4. <think>Or 5", True),
        ("<think>3? <answer>4</answer>", True),
        ("With no `<think>` tag: 4", True),
    ],
)
def test_a_thought_that_is_cut_off_gives_no_answer(reply, right):
    for scorer in ("auto", "number", "contains"):
        assert Judge(scorer, TaskOptions(task="demo"), EngineOptions())(reply, Item("1", [], ["4"])).correct == right


def test_a_vote_keeps_a_code_apart_from_its_value():
    answers = [SCORERS["auto"](reply, ["0101"]).extracted for reply in ("0101", "101", "It is 101.")]
    assert majority(answers, by_value=True) == 1


def test_rouge_stems_takes_the_closest_reference_and_reads_any_script():
    found = score_rouge("The cats sat down", ["A dog barks", "the cat sat"])
    assert found.score == pytest.approx(6 / 7) and found.metrics["rouge2"] == pytest.approx(0.8)
    assert score_rouge("été", ["âté"]).score == 0
    assert score_rouge("кошка сидит", ["Кошка спит"]).score == score_rouge("猫坐", ["猫睡"]).score == 0.5
