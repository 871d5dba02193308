"""The bundled actor and critic, and the command that makes such an actor."""

import json
import threading
from importlib import resources

import pytest
import torch
from acdir_server.metrics.demo_task import final_answer, problems
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from acdir_server import Engine
from acdir_server.commands import main
from acdir_server.config.engine_config import DEMO_ACTOR
from acdir_server.training.demo_data import Batches, BatchQueue, Masking
from acdir_server.training.demo_tokenizer import render_chat

QUESTION = "Tom has 12 apples. He buys 30 more and eats 5. How many apples does he have now?"
TOKENIZER = Tokenizer.from_file(str(DEMO_ACTOR / "tokenizer.json"))


def test_actor_and_critic_take_at_most_15_mb():
    assert sum(file.stat().st_size for file in DEMO_ACTOR.parent.glob("*/*")) <= 15e6


@given(st.text())
def test_any_text_tokenises_without_loss(text):
    assert TOKENIZER.decode(TOKENIZER.encode(text).ids, skip_special_tokens=False) == text


def test_training_and_serving_render_a_chat_alike(demo):
    turns = [("system", "Be brief. "), ("user", "Hi"), ("assistant", "Hello."), ("user", QUESTION)]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert list(demo.generate(messages, max_tokens=1).job.prompt.ids) == TOKENIZER.encode(render_chat(turns)).ids


def test_any_max_tokens_that_holds_the_answer_gets_it_in_few_passes(demo):
    for max_tokens in (40, 32768):
        result = demo.generate(QUESTION, max_tokens=max_tokens)
        assert (final_answer(result.text), result.finish_reason) == ("37", "stop")
        assert result.stats["forward_passes"] < 30


@pytest.mark.slow
def test_the_critic_rescues_more_than_it_breaks(demo):
    """A low threshold makes mistakes common and passes few, so that 30 problems show it."""
    unseen, right = problems(30, operations=(2, 4)), {}
    for method in ("actor_only", "count_set"):
        settings = {"unmask_policy": "threshold", "confidence_threshold": 0.6, "remask_method": method}
        results = demo.generate_many([each.question for each in unseen], **settings)
        right[method] = sum(final_answer(got.text) == each.answer for got, each in zip(results, unseen, strict=True))
    assert right["count_set"] >= right["actor_only"] + 3 >= 20


@pytest.mark.slow
def test_wording_from_outside_the_grammar_has_a_fair_chance(demo):
    lines = resources.files("acdir_server.metrics.demo_task").joinpath("free_wording.jsonl").read_text().splitlines()
    rows = list(map(json.loads, lines[::2]))
    results = demo.generate_many([row["question"] for row in rows], unmask_policy="threshold")
    assert sum(final_answer(got.text) == str(row["answer"]) for got, row in zip(results, rows, strict=True)) >= 14


def test_only_masked_tokens_of_the_canvas_carry_loss():
    masking, batches = Masking(TOKENIZER), iter(Batches(TOKENIZER, 2000, seed=0))
    torch.manual_seed(0)
    for _ in range(5):
        batch = torch.from_numpy(next(batches))
        masked, targets, weights = masking(batch)
        in_canvas = torch.arange(masked.shape[1]) >= batch[:, -2:-1]
        assert torch.equal(weights > 0, (masked != targets) & in_canvas)
        assert weights.any() and (masked[masked != targets] == masking.mask_id).all()


def test_a_closed_batch_queue_leaves_no_collecting_thread(monkeypatch):
    # No worker process: a fork of the tests' process, which has other threads, can deadlock.
    monkeypatch.setattr("acdir_server.training.demo_data.DataLoader", lambda batches, **options: batches)
    batches = BatchQueue(Batches(TOKENIZER, 400, 0), 1, torch.device("cpu"))
    (collector,) = [thread for thread in threading.enumerate() if thread.name == "acdir-batches"]
    assert next(batches).numel() > 0
    batches.close()
    assert not collector.is_alive()


@pytest.mark.slow
def test_train_demo_learns_and_writes_a_checkpoint_that_serves(tmp_path):
    small = "--steps 40 --batch_tokens 400 --layers 2 --heads 1 --vocab_size 512 --workers 0 --learning_rate 0.02"
    assert main(["train-demo", "--output", str(tmp_path / "actor"), "--device", "cpu", *small.split()]) == 0
    record = json.loads((tmp_path / "actor" / "training.json").read_text())
    assert record["steps_taken"] == 40 and record["final_loss"] < 5.5  # Guessing gives 6.2.
    with Engine(tmp_path / "actor", device="cpu") as engine:
        assert engine.generate(QUESTION, block_steps=1).stats["gen_length"] == 96


def test_train_demo_refuses_a_used_folder_and_a_wrong_device(tmp_path, refusal):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already exists" in refusal("train-demo", "--output", tmp_path)
    assert "is no device" in refusal("train-demo", "--output", tmp_path / "new", "--device", "gpu")
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
