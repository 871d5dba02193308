"""What `acdir train-actor` takes from a user's file."""

import json

import pytest
import torch
from acdir_server.metrics.datafile import Item, ask, read_items
from acdir_server.metrics.verdicts import score_reply

from acdir_server.config.engine_config import EngineConfig
from acdir_server.evaluation.prompts import Wording
from acdir_server.options import EngineOptions
from acdir_server.training.actor.plan import Plan
from acdir_server.training.problem_sets import reference_text
from acdir_server.training.recipes import ActorData, ActorRecipe
from tests.golden import nemotron

MARKDOWN = "Do this:\n#### Steps\nx = a << 2 >> b"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = nemotron.write_checkpoint(tmp_path_factory.mktemp("nemotron"))
    return EngineConfig(EngineOptions(ckpt_path=str(folder), gen_length=1))


@pytest.fixture
def planned(config, tmp_path):
    def plan(rows, objective="diffusion", **flags):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = ActorData(**{"data": str(path)} | flags)
        return Plan(config, data, ActorRecipe(objective=objective), torch.device("cpu"))

    return plan


@pytest.mark.parametrize(
    ("fields", "flags", "learnt"),
    [
        ({"answer": "1.10"}, {}, "1.10"),
        ({"answer": "$1,200.00"}, {}, "$1,200.00"),
        ({"answer": "+4930123"}, {}, "+4930123"),
        ({"answer": '="007"'}, {}, "007"),
        ({"answer": "2 + 2 = <<2+2=4>>4\n#### 4"}, {}, "2 + 2 = 4\nThe answer is 4."),
        ({"answer": "4", "solution": MARKDOWN}, {}, MARKDOWN),
        ({"short": "4", "solution": "Add them."}, {"answer_field": "short"}, "4"),
    ],
)
def test_the_reply_is_learnt_as_typed(config, planned, fields, flags, learnt):
    examples = planned([{"question": question, **fields} for question in "ab"], **flags).training
    assert config.tokenizer.decode(examples.tokens[int(examples.prompt_lengths[0]) : -1].tolist()) == learnt


@pytest.mark.parametrize("scorer", ["auto", "exact"])
@pytest.mark.parametrize("answer", ["1.10", "$1,200.00", "+4930123"])
def test_the_learnt_reply_is_a_critics_reference_and_scores_right(tmp_path, answer, scorer):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"question": "a", "answer": answer}))
    (item,) = read_items(path)
    assert reference_text(item) == answer
    assert score_reply(scorer, answer, item).correct and not score_reply(scorer, "1.11", item).correct


def test_a_few_shot_example_keeps_its_markdown():
    posed = Wording("file", None, True).pose(Item("0", ask("a"), ["1"]), [Item("1", ask("b"), ["4"], MARKDOWN)])
    assert posed.messages[1]["content"] == MARKDOWN


def test_chats_that_end_alike_are_distinct_examples(planned):
    def chat(number):
        turns = [("user", f"Count to {number}"), ("assistant", "1"), ("user", "Go on"), ("assistant", "2")]
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    plan = planned(map(chat, range(20)))
    assert (len(plan.training), len(plan.validation)) == (18, 2)


def test_a_drafter_takes_few_shot_examples(config, planned, tmp_path):
    (shots := tmp_path / "shots.jsonl").write_text('{"question": "Why?", "answer": "Because."}\n')
    plan = planned([{"question": question} for question in "ab"], "drafter", num_fewshot=1, fewshot_data=str(shots))
    assert "Because." in config.tokenizer.decode(plan.training.tokens.tolist())


def test_a_drafter_takes_the_demo_task(planned, monkeypatch):
    monkeypatch.setattr("acdir_server.training.problems._DEMO_EPOCH", (0, 5))
    assert len(planned([], "drafter", data="demo").training) == 5


def test_a_canvas_that_one_answer_sets_is_pointed_out(checkpoint, tmp_path, caplog):
    config, path = EngineConfig(EngineOptions(ckpt_path=str(checkpoint), gen_length=1)), tmp_path / "rows.csv"
    path.write_text("question,answer\n" + "".join(f"{n}?,{'x' * (1 if n else 200)}\n" for n in range(150)))
    for gen_length, warnings in ((None, 1), (224, 1)):
        recipe = ActorRecipe(objective="diffusion", gen_length=gen_length, block_length=32)
        Plan(config, ActorData(data=str(path)), recipe, torch.device("cpu"))
        assert caplog.text.count("With --gen_length 32") == warnings
