"""Replies of reasoning models, whose chat template may open `<think>` in the prompt."""

import shutil
from dataclasses import replace

import pytest
from acdir_server.metrics.item import Item

from acdir_server.evaluation import local_source
from tests.evaluation.harness import predictions_of, reply, write_lines
from tests.evaluation.rows import is_right


@pytest.mark.parametrize(
    ("text", "right"),
    [
        *((text, False) for text in ("<think>It is 4</think>", "It is 4</think>\n\n", "[THINK]It is 4", "◁think▷4")),
        *((text, True) for text in ("3?</think>4", "[THINK]3?[/THINK]4", "◁think▷3?◁/think▷4")),
    ],
)
def test_a_thought_is_never_the_answer(text, right):
    assert is_right(text, Item("1", [], ["4"]), "contains") == right


@pytest.mark.parametrize(("prompt_end", "cut_is_right"), [("A:<think>\n", False), ("A:<think></think>", True)])
def test_a_reply_that_is_cut_off_in_the_templates_thought_is_wrong(acdir, endpoint, prompt_end, cut_is_right):
    parsed = reply("It is 4, since", "length")
    parsed[1]["choices"][0]["message"]["reasoning_content"] = "3?"
    replies = [reply("Maybe 4", "length"), reply("3?</think>4, since", "length"), reply("4", "stop"), parsed]

    def answer(body):
        if "temperature" in body:
            return replies[int(body["messages"][0]["content"])]
        return 200, {"tokens": [1]} if "messages" in body else {"prompt": prompt_end}, {}

    endpoint.answer, endpoint.cards = answer, [{"id": "other", "owned_by": "vllm"}]
    data = write_lines("data.jsonl", [{"question": str(index), "answer": 4} for index in range(len(replies))])
    acdir("eval", "--data", data, "--scorer", "contains", "--url", endpoint.url, "--output", "run")
    assert [each["correct"] for each in predictions_of("run")] == [cut_is_right, True, True, True]


def test_a_local_template_that_opens_a_thought_is_seen(acdir, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}<think>\n")
    flags = ["--ckpt_path", model, "--device", "cpu", "--gen_length", 4, "--scorer", "exact"]
    acdir("eval", "--data", write_lines("a.jsonl", [{"question": "a", "answer": "b"}]), *flags, "--output", "first")
    [first] = predictions_of("first")
    assert first["finish_reason"] == "length"
    data = write_lines("b.jsonl", [{"question": "a", "answer": first["text"]}])
    acdir("eval", "--data", data, *flags, "--output", "second")
    [second] = predictions_of("second")
    assert second["text"] == first["text"] and second["starts_in_thought"] and not second["correct"]


def test_a_cut_off_answer_counts_once_a_parser_has_taken_the_thought_out(acdir, checkpoint, tmp_path, monkeypatch):
    model = shutil.copytree(checkpoint, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}<think>\n")
    texts, real_results = iter(["3?</think>4, since", "Maybe 4"]), local_source._results

    async def scripted(service, jobs):
        [result] = await real_results(service, jobs)
        return [replace(result, text=next(texts), finish_reason="length")]

    monkeypatch.setattr(local_source, "_results", scripted)
    data = write_lines("data.jsonl", [{"question": text, "answer": 4} for text in "ab"])
    flags = ["--ckpt_path", model, "--device", "cpu", "--gen_length", 4, "--reasoning_parser", "qwen3"]
    acdir("eval", "--data", data, "--scorer", "contains", *flags, "--concurrency", 1, "--output", "run")
    assert [(each["text"], each["correct"]) for each in predictions_of("run")] == [("4, since", True), ("", False)]
