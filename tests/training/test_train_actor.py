"""`acdir train-actor` on tiny models. What it teaches must show when the engine serves the result."""

import json
import shutil
import subprocess
import sys
import time

import pytest
import torch
from acdir_server.networks.families import read_family_config
from acdir_server.networks.loader.transformer_store import load_transformer
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from acdir_server import Engine
from acdir_server.commands import main
from acdir_server.planner import Raw
from acdir_server.training.actor import diffusion
from acdir_server.training.actor.diffusion import BlockObjective, CanvasObjective
from acdir_server.training.actor.examples import Batches, Examples
from acdir_server.training.actor.network import Network
from acdir_server.training.actor.writing import continued
from acdir_server.training.optimizer import Optimizer
from acdir_server.training.workspace import Workspace
from tests.api.harness import environment
from tests.golden import nemotron
from tests.tiny import EOS, FAMILIES, MASK, write_tokenizer, write_weights

ANSWERS = {"a?": "cat", "bb?": "horse", "which?": "sheep dog"}
AUTOREGRESSIVE = {
    "llama": {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"]},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "head_dim": 32},
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def base(family_checkpoint, tmp_path_factory):
    def folder_of(name):
        if name == "nemotron":
            return nemotron.write_checkpoint(tmp_path_factory.mktemp(name))
        if name not in AUTOREGRESSIVE:
            return family_checkpoint(name)
        folder = tmp_path_factory.mktemp(name)
        (folder / "config.json").write_text(json.dumps(FAMILIES["dream"][0] | AUTOREGRESSIVE[name]))
        write_weights(read_family_config(folder), folder)
        write_tokenizer(folder)
        return folder

    return folder_of


@pytest.fixture
def command(tmp_path):
    """Validation has the training questions in capitals."""
    rows = [{"question": question, "answer": answer} for question, answer in ANSWERS.items()]
    files = ["--data", write_rows(tmp_path / "train.jsonl", rows), "--validation_data"]
    files.append(write_rows(tmp_path / "other.jsonl", [row | {"question": row["question"].upper()} for row in rows]))

    def arguments(actor, objective, *flags, output=tmp_path / "out"):
        usual = ["--device", "cpu", "--lora_rank", 16, "--steps", 4, "--gen_length", 12, "--block_length", 4]
        paths = ["--ckpt_path", actor, "--output", output, *files]
        return list(map(str, ["train-actor", "--objective", objective, *paths, *usual, *flags]))

    return arguments


def record(folder):
    return json.loads((folder / "training.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_converted_model_serves_the_answers_that_it_learnt(base, command, tmp_path, device):
    flags = ["--steps", 120 if device == "cpu" else 400, "--batch_size", 6, "--learning_rate", 0.01, "--device", device]
    assert main(command(base("qwen3"), "diffusion", *flags)) == 0
    with Engine(tmp_path / "out", device=device) as engine:
        results = engine.generate_many(list(ANSWERS))
    assert [result.text for result in results] == list(ANSWERS.values())
    assert (results[0].stats["gen_length"], results[0].stats["block_length"]) == (12, 4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llada", "dream", "sdar", "llada2", "nemotron", *AUTOREGRESSIVE])
def test_each_family_is_trained_on_the_passes_that_serve_it(base, command, tmp_path, monkeypatch, family, device):
    """The engine fills each block in one step. With all of a block masked, training must predict those tokens."""
    assert main(command(base(family), "diffusion", "--steps", 1, "--device", device)) == 0
    options = {"algorithm": "diffusion", "unmask_policy": "confidence", "block_steps": 1}
    options |= {"edit_threshold": 1} if family == "llada2" else {}
    with Engine(tmp_path / "out", device="cpu", **options) as engine:
        card, mask = engine.config.card, engine.config.special.mask
        sizes = {"gen_length": 12, "block_length": 4 if card.block_causal else 12}
        prompts = [list(range(110, 110 + length)) for length in (1, 6, 11)]
        replies = [each.canvas_ids for each in engine.generate_many(list(map(Raw, prompts)), ignore_eos=True, **sizes)]
    if card.block_causal:
        objective = BlockObjective(mask, EOS, **sizes, is_seeded=card.seeded_blocks)
    else:
        objective = CanvasObjective(mask, EOS, **sizes, logit_shift=card.logit_shift)
    if card.block_causal and not card.seeded_blocks:  # Blocks count from the prompt's start. Keep the whole ones.
        replies = [reply[: 12 - len(prompt) % 4] for prompt, reply in zip(prompts, replies, strict=True)]
    monkeypatch.setattr(diffusion, "_draw_masks", lambda is_open, _: is_open.float())
    network = Network(load_transformer(tmp_path / "out", torch.device(device), torch.float32), 64)
    features = objective.predict(network, {}, Examples.of(prompts, replies), torch.Generator()).features
    predicted = network.logits(features).index_fill(1, torch.tensor([mask], device=device), -torch.inf).argmax(1)
    written = [token for reply in replies for token in reply]
    if card.seeded_blocks:  # The next-token rows come last, and give each block's first token.
        assert predicted[-len(written) :: 4].tolist() == written[::4]
        predicted, written = predicted[: -len(written)], [token for at, token in enumerate(written) if at % 4]
    assert predicted.tolist() == written


@pytest.mark.slow
def test_the_adapter_beside_a_result_gives_the_same_answers(base, command, tmp_path):
    actor = base("llada")
    assert main(command(actor, "diffusion", "--learning_rate", 0.05)) == 0
    shared = {"device": "cpu", "gen_length": 12, "block_length": 4}
    texts = []
    for options in ({"ckpt_path": tmp_path / "out"}, {"adapter_path": tmp_path / "out" / "adapter"}, {}):
        with Engine(**{"ckpt_path": actor} | options, **shared) as engine:
            texts.append(engine.generate("a?").canvas_ids)
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen2", "nemotron"])
def test_a_drafter_speeds_up_the_same_text_as_validation_says(base, command, tmp_path, family, device):
    steps = 50 if device == "cpu" else 300
    flags = ["--steps", steps, "--batch_size", 4, "--learning_rate", 0.01, "--device", device]
    actor = base(family)
    assert main(command(actor, "drafter", *flags)) == 0
    questions = [question.upper() for question in ANSWERS]
    with Engine(actor, drafter_path=tmp_path / "out", device=device, actor_forward_dtype="float32") as engine:
        plain = engine.generate_many(questions, algorithm="autoregressive", max_tokens=12)
        drafted = engine.generate_many(questions, block_length=4, max_tokens=12)
        assert family == "nemotron" or engine.planner.defaults.block_length == 4
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    tokens = sum(len(each.token_ids) + (each.finish_reason == "stop") - 1 for each in drafted)
    served = tokens / sum(each.stats["cycles"] for each in drafted)
    assert record(tmp_path / "out")["examples"] == steps * 4 // 3 and served > 1.1
    if device == "cpu":  # A GPU trains in bfloat16, where a random model writes other replies.
        assert record(tmp_path / "out")["tokens_per_cycle"] == pytest.approx(served, abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_replies_written_for_training_are_the_engines(base, device):
    prompts, actor = [[5], list(range(10, 40)), [7, 9, 11]], base("qwen3")
    with Engine(actor, device="cpu") as engine:
        replies = [
            each.token_ids for each in engine.generate_many(list(map(Raw, prompts)), max_tokens=20, ignore_eos=True)
        ]
    end = replies[0][5]
    network = Network(load_transformer(actor, torch.device(device), torch.float32), 64)
    written = continued(network, Examples.of(prompts), 20, [end])
    expected = Examples.of(prompts, [each[: each.index(end) + 1] if end in each else each for each in replies])
    assert written.fingerprint() == expected.fingerprint()


class Recorder:
    """Stands in for a `Network`. A position's features are its column."""

    def upload(self, tensor):
        return tensor

    def bidirectional(self, ids, lengths, updates):
        self.ids = ids
        return torch.arange(ids.numel()).view(*ids.shape, 1)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 12)), min_size=1, max_size=4), st.integers(0, 99))
def test_only_masks_in_the_canvas_have_a_loss_and_each_example_has_one(sizes, seed):
    batch = Examples.of([[1] * prompt for prompt, _ in sizes], [[2] * reply for _, reply in sizes])
    network, generator = Recorder(), torch.Generator().manual_seed(seed)
    places = CanvasObjective(MASK, EOS, 12, 4, 1).predict(network, {}, batch, generator).features[:, 0] + 1
    assert (network.ids.flatten()[places] == MASK).all()
    assert set((places // network.ids.shape[1]).tolist()) == set(range(len(sizes)))
    for row, (prompt, _) in zip(network.ids, sizes, strict=True):
        assert MASK not in row[:prompt] and MASK not in row[prompt + 12 :]


@settings(max_examples=20)
@given(st.integers(1, 20), st.integers(1, 5))
def test_each_example_is_trained_on_equally_often(count, size):
    batches = Batches(Examples.of([[number] * (1 + number % 7) for number in range(count)]), size, seed=0)
    firsts = torch.cat([batches.of_step(step).padded(0)[:, 0] for step in range(4 * count)])
    assert firsts.bincount().tolist() == [4 * size] * count


def interrupt(patch, at):
    steps, real = iter(range(at + 1)), Optimizer.step

    def step(self, rate):
        if next(steps) == at:
            raise KeyboardInterrupt
        real(self, rate)

    patch.setattr(Optimizer, "step", step)


def assert_same_weights(first, second):
    (name,) = (file.name for file in first.glob("*.safetensors"))
    torch.testing.assert_close(load_file(first / name), load_file(second / name), rtol=0, atol=0)


@pytest.mark.parametrize("objective", ["diffusion", "drafter"])
def test_a_run_resumes_to_the_same_weights_but_not_with_other_flags(
    base, command, tmp_path, monkeypatch, refusal, caplog, objective
):
    actor = base("llama")
    assert main(command(actor, objective, output=tmp_path / "whole")) == 0
    with monkeypatch.context() as patch:
        interrupt(patch, 2)
        assert main(command(actor, objective, "--save_seconds", 0)) == 130
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["training-state"]
    assert "lora_rank was 16" in refusal(*command(actor, objective, "--lora_rank", 8))
    caplog.clear()
    assert main(command(actor, objective)) == 0
    assert "training: 2/4, resuming" in caplog.text and "writing replies" not in caplog.text
    assert_same_weights(tmp_path / "out", tmp_path / "whole")
    assert "Give a new --output" in refusal(*command(actor, objective))


@pytest.mark.slow
def test_a_killed_run_resumes_with_the_time_that_is_left(base, command, tmp_path, caplog):
    arguments = command(base("llama"), "drafter", "--steps", 10**6, "--max_minutes", 0.05, "--save_seconds", 1)
    process, workspace = subprocess.Popen([sys.executable, "-m", "acdir_server", *arguments], env=environment()), None
    try:
        while process.poll() is None and not (workspace := Workspace(tmp_path / "out")).has("training"):
            time.sleep(0.01)
    finally:
        process.kill()
        process.wait()
    saved = workspace.read("training")[1]
    assert main(arguments) == 0
    assert f"training: {saved['steps']}/1000000, resuming" in caplog.text
    assert saved["steps"] < record(tmp_path / "out")["steps_taken"] < 10**6
    assert record(tmp_path / "out")["seconds"] >= 3


@pytest.mark.parametrize(
    ("family", "objective", "flags", "message"),
    [
        ("llada", "drafter", [], "decodes autoregressively"),
        ("llama", "drafter", ["--block_length", 2048], "Lower --block_length"),
        ("sdar", "diffusion", ["--block_length", 2048], "Lower --block_length"),
        ("llada", "diffusion", ["--mask_id", 3], "Leave --mask_id out"),
        ("llama", "diffusion", ["--mask_id", EOS], "no end token"),
        ("llama", "diffusion", ["--mask_id", 64], "is in the data"),
        ("llada", "diffusion", ["--answer_field", "none"], "has no answer"),
        ("llada", "diffusion", ["--gen_length", 2], "3 answers need more than --gen_length 2"),
        ("llada", "diffusion", ["--max_model_len", 12], "3 prompts leave no room"),
        ("llada", "diffusion", ["--max_memory_gib", 0.001], "Training needs about"),
        ("llada", "diffusion", ["--data", "absent.jsonl"], "absent.jsonl"),
        ("llada", "diffusion", ["--max_minutes", 0], "--max_minutes"),
        ("llada", "diffusion", ["--quantization", "int8"], "not an option"),
    ],
)
def test_bad_input_is_refused_before_training(base, command, refusal, tmp_path, family, objective, flags, message):
    assert message in refusal(*command(base(family), objective, *flags))
    assert not (tmp_path / "out").exists()


def test_a_diverged_run_writes_no_model(base, command, tmp_path, capsys):
    assert main(command(base("llama"), "diffusion", "--learning_rate", 1e9, "--steps", 2)) == 1
    assert "diverged" in capsys.readouterr().err and not (tmp_path / "out" / "config.json").exists()


@pytest.mark.parametrize(
    ("family", "objective"),
    [("qwen2", "diffusion"), ("llada2", "diffusion"), ("nemotron", "diffusion"), ("llama", "drafter")],
)
def test_a_gpus_bfloat16_gives_the_loss_of_float32(base, command, tmp_path, monkeypatch, family, objective):
    actor, flags = base(family), ["--gen_length", 2, "--steps", 7] if objective == "drafter" else ["--steps", 2]
    assert main(command(actor, objective, *flags, output=tmp_path / "exact")) == 0
    monkeypatch.setattr("acdir_server.training.actor.run.choose_dtype", lambda *_: torch.bfloat16)
    assert main(command(actor, objective, *flags)) == 0
    exact, rounded = (record(tmp_path / name)["validation_loss"] for name in ("exact", "out"))
    assert rounded == pytest.approx(exact, rel=0.05)


def test_a_full_disk_and_a_used_folder_are_refused(base, command, refusal, tmp_path, monkeypatch):
    assert "is not empty" in refusal(*command(base("llada"), "diffusion", output=tmp_path))
    full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    assert "Make room" in refusal(*command(base("llada"), "diffusion"))


def test_special_tokens_in_an_answer_stay_text_and_a_long_answer_is_left_out(base, command, tmp_path, caplog):
    rows = [{"question": "a?", "answer": "<|mdm_mask|>"}, {"question": "b?", "answer": "long " * 9}]
    data = write_rows(tmp_path / "odd.jsonl", rows)
    assert main(command(base("llama"), "diffusion", "--data", data, "--gen_length", 16, "--steps", 1)) == 0
    assert "Leaving out 1 of the 2" in caplog.text and record(tmp_path / "out")["mask_id"] == MASK
