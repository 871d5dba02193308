"""The wording of the built-in tasks, from small files in their sources' layouts, and multiple choice by likelihood."""

import pytest
from acdir_server.metrics.public_sets import PUBLIC_SETS

from acdir_server import Engine
from acdir_server.errors import UsageError
from acdir_server.evaluation.judge import Judge
from acdir_server.evaluation.options import TaskOptions
from acdir_server.evaluation.tasks import build_task
from acdir_server.options import EngineOptions
from tests.evaluation.harness import parquet, predictions_of, refusal, summary_of, write_lines


def mmlu(question, subject, answer):
    return {"question": question, "subject": subject, "choices": ["w", "x", "y", "z"], "answer": answer}


def mbpp(number):
    tests = [f"assert f() == {number}"]
    return {"task_id": number, "text": f"Give {number}.", "code": f"def f(): return {number}", "test_list": tests}


ARC = {"id": "a", "question": "What melts?", "choices": {"text": ["ice", "a rock"], "label": ["1", "2"]}}
SWAG = {"activity_label": "Tea", "ctx_a": "[header] Brew [title] Boil it.", "ctx_b": "then", "label": "1"}
HUB = {
    "all/test": [mmlu("T1?", "old_art", 0), mmlu("T2?", "old_art", 3), mmlu("T3?", "law", 1)],
    "all/dev": [mmlu("D1?", "law", 0), mmlu("D2?", "old_art", 2)],
    "ARC-Challenge/test": [ARC | {"answerKey": "1"}],
    "ARC-Challenge/train": [ARC | {"question": "What sinks?", "answerKey": "2"}],
    "data/validation": [SWAG | {"endings": ["sing.", "pour [step] it."]}],
    "openai_humaneval/test": [{"prompt": "def f():\n", "entry_point": "f", "test": "def check(f):\n    assert f()"}],
    "full/test": [mbpp(11)],
    "full/prompt": [mbpp(1), mbpp(2)],
    "main/test": [{"question": "1 + 1?", "answer": "#### 2"}],
    "main/train": [{"question": "2 + 2?", "answer": "2 + 2 = <<2+2=4>>4\n#### 4"}],
}


@pytest.fixture
def task(tmp_path, monkeypatch):
    def download(repository, name, repo_type, revision):
        (tmp_path / "file").write_bytes(parquet(HUB[name.removesuffix("-00000-of-00001.parquet")]))
        return tmp_path / "file"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return lambda name, chat=True, **options: build_task(TaskOptions(task=name, **options), 0, use_chat_template=chat)


def test_mmlu_has_examples_of_each_questions_subject_and_mixes_the_subjects(task, caplog):
    first, second, _ = task("mmlu", num_fewshot=1).items
    options = "\nA. w\nB. x\nC. y\nD. z\nAnswer:"
    heading = "The following are multiple choice questions (with answers) about old art."
    assert first.question == f"{heading}\n\nD2?{options} C\n\nT1?{options}"
    assert (first.continuations, second.subject, second.references) == ((" A", " B", " C", " D"), "law", ["B"])
    assert "These are 3 problems, and published scores of mmlu are on 14042" in caplog.text
    with pytest.raises(UsageError, match="only 2 examples"):
        task("mmlu")


def test_arc_and_hellaswag_score_their_options_texts(task):
    (arc,), (swag,) = task("ARC-C", num_fewshot=1).items, task("hellaswag").items
    assert arc.question == "Question: What sinks?\nAnswer: a rock\n\nQuestion: What melts?\nAnswer:"
    assert (arc.continuations, arc.references) == ((" ice", " a rock"), ["A"])
    assert (swag.question, swag.continuations) == ("Tea: Brew. Boil it. Then", (" sing.", " pour it."))


def test_a_chat_model_gets_examples_as_turns(task):
    (arc,), (sums,) = task("arc_challenge", scorer="choice", shots=1).items, task("gsm8k", shots=1).items
    assert [turn["role"] for turn in arc.messages] == ["user", "assistant", "user"] and not arc.continuations
    assert arc.messages[1]["content"] == "B" and arc.question.startswith(
        "What melts?\nA. ice\nB. a rock\n\nAnswer with"
    )
    assert sums.messages[1]["content"] == "2 + 2 = 4\nThe answer is \\boxed{4}."


def test_a_base_model_gets_one_text_and_its_own_next_problem_is_not_scored(task):
    assert task("humaneval", chat=False).items[0].question == "def f():\n"
    code = task("mbpp", chat=False, num_fewshot=1).items[0].question
    assert "assert f() == 2\n[BEGIN]\ndef f(): return 2\n[DONE]\n\nYou are" in code and code.endswith("11\n[BEGIN]\n")
    (item,) = task("gsm8k", chat=False, num_fewshot=1).items
    assert item.question.startswith("Question: 2 + 2?\nAnswer: 2 + 2 = 4") and item.question.endswith("1 + 1?\nAnswer:")
    judge = Judge("math", TaskOptions(task="gsm8k"), EngineOptions())
    assert judge(" \\boxed{2}.\n\nQuestion: 3 + 3?\nAnswer: \\boxed{6}", item).correct


def test_a_problem_is_never_its_own_example(task, tmp_path):
    data = str(write_lines(tmp_path / "a.jsonl", [{"question": f"Q{n}?", "answer": n} for n in range(2)]))
    items = task("file", data=data, fewshot_data=data, num_fewshot=1).items
    assert [[turn["content"] for turn in item.messages] for item in items] == [["Q1?", "1", "Q0?"], ["Q0?", "0", "Q1?"]]
    with pytest.raises(UsageError, match="no examples of its own"):
        task("file", data=data, num_fewshot=1)


@pytest.mark.parametrize("name", [name for name, public in PUBLIC_SETS.items() if public.kind != "answer"])
def test_a_file_in_another_layout_is_refused(task, tmp_path, name):
    with pytest.raises(UsageError, match=r"has no (options|tests)|HellaSwag has the fields"):
        task(name, data=str(write_lines(tmp_path / "a.jsonl", [{"question": "Why?", "answer": "B"}])), num_fewshot=0)


def test_the_likeliest_option_is_the_answer(acdir, checkpoint, caplog):
    options = ["a", "bb", "cat"]
    write_lines("a.jsonl", [{"question": f"Q{n}?", "choices": options, "answer": n} for n in range(3)])
    flags = ["eval", "--data", "a.jsonl", "--scorer", "likelihood", "--ckpt_path", checkpoint, "--device", "cpu"]
    output = acdir(*flags, "--likelihood_of", "text", "--gen_length", 8, "--output", "run").out
    with Engine(checkpoint, device="cpu") as engine:
        pairs = [[(f"Question: Q{n}?\nAnswer:", f" {text}") for text in options] for n in range(3)]
        values = [[each.loglikelihood for each in engine.loglikelihood(items)] for items in pairs]
    predictions = predictions_of("run")
    assert [each["loglikelihoods"] for each in predictions] == [pytest.approx(each, abs=1e-3) for each in values]
    normed = [max(range(3), key=lambda index, row=row: row[index] / (index + 1)) for row in values]
    assert [each["extracted"] for each in predictions] == ["ABC"[each] for each in normed]
    acc = sum(row.index(max(row)) == n for n, row in enumerate(values)) / 3
    assert summary_of("run")["metrics"] == {"acc_norm": sum(map(int.__eq__, normed, range(3))) / 3, "acc": acc}
    assert "acc_norm, %" in output and "gen_length has no effect: options are scored by likelihood" in caplog.text
    again = [*flags, "--likelihood_of", "text", "--output", "run"]
    assert "samples was 128, now 4" in acdir(*again, "--likelihood_samples", 4, status=2).err


def test_a_server_without_likelihoods_is_told_to_write_the_letter(acdir, endpoint):
    write_lines("a.jsonl", HUB["all/test"])
    flags = ["eval", "--task", "mmlu", "--data", "a.jsonl", "--shots", 0, "--url", endpoint.url, "--output", "run"]
    endpoint.answer = lambda body: refusal(404, "No such path.") if "items" in body else "The answer is (B)."
    assert "--scorer choice" in acdir(*flags, "--scorer", "likelihood", status=2).err
    acdir(*flags)
    assert summary_of("run")["by_subject"] == {"law": 1, "old_art": 0}
