"""Matrices over the adapters of `--lora_modules` and the critics of `--critics`."""

import shutil
from pathlib import Path

import pytest
from acdir_server.networks.critic.config import CriticConfig, actor_fit
from acdir_server.networks.critic.store import random_critic, save_critic
from acdir_server.networks.families import read_family_config

from acdir_server.evaluation.runner import Evaluation
from tests.evaluation.harness import predictions_of, summary_of, write_lines, write_sums
from tests.golden.checkpoints import write_adapter, write_checkpoint

DEFAULTS = """
[defaults]
ckpt_path = "actor"
device = "cpu"
lora_modules = {tuned = "adapter"}
critics = {first = "first", second = "second"}
use_chat_template = false
gen_length = 4
[tasks.sums]
data = "sums.jsonl"
"""


@pytest.fixture
def matrix(acdir):
    for name in ("actor", "adapter"):
        Path(name).mkdir()
    fit = actor_fit(read_family_config(write_checkpoint(Path("actor"), "llada")).card)
    write_adapter(Path("adapter"))
    for name, width in (("first", 16), ("second", 32)):
        save_critic(random_critic(CriticConfig(fit, width=width, layers=1)), Path(name))
    write_sums("sums.jsonl", 1)

    def run(settings, status=0):
        Path("m.toml").write_text(DEFAULTS + settings)
        return acdir("matrix", "m.toml", "--output", "out", status=status)

    return run


def stats_of(cell):
    return predictions_of(f"out/sums/{cell}")[0]["stats"]


def change_adapter():
    config = Path("adapter/adapter_config.json")
    config.write_text(config.read_text().replace('"lora_alpha": 12', '"lora_alpha": 24'))


def change_critic():
    shutil.copytree("first", "second", dirs_exist_ok=True)


def test_an_empty_name_selects_the_base_model_and_the_default_critic(matrix, caplog):
    matrix('[settings.a]\nsweep.model = ["", "tuned"]\nsweep.critic = ["", "second"]')
    assert [stats_of(f"a@{point}")["adapter"] for point in ("none,none", "tuned,none")] == [None, "adapter"]
    assert [stats_of(f"a@{point}")["critic"] for point in ("none,none", "none,second")] == ["first", "second"]
    assert "no effect" not in caplog.text


def test_likelihoods_use_the_adapter_and_warn_of_a_critic(matrix, caplog):
    write_lines("sums.jsonl", [{"question": "?", "choices": ["x", "y"], "answer": "B"}])
    matrix('[settings.a]\nscorer = "likelihood"\ncritic = "second"\nsweep.model = ["", "tuned"]')
    base, tuned = (predictions_of(f"out/sums/a@{name}")[0]["loglikelihoods"] for name in ("none", "tuned"))
    assert base != tuned and "critic has no effect: options are scored by likelihood" in caplog.text


@pytest.mark.parametrize("change", [change_adapter, change_critic])
def test_a_file_that_changes_during_a_matrix_never_answers_under_its_old_hash(matrix, monkeypatch, change):
    complete = Evaluation.complete

    async def complete_and_change(self, *arguments):
        summary = await complete(self, *arguments)
        change()
        return summary

    monkeypatch.setattr(Evaluation, "complete", complete_and_change)
    chosen = 'model = "tuned"\ncritic = "second"\n'
    settings = f"[settings.a]\n[settings.b]\n{chosen}[settings.reloaded]\n{chosen}max_batch_size = 2"
    told = matrix(settings, status=1).err
    assert "1 of 3 cells did not finish. The first: reloaded on sums: The model's files have changed" in told
    stored = summary_of("out/sums/b")["settings"]
    assert all(stats_of("b")[name] == stored[name] for name in ("adapter_hash", "critic_hash"))
    assert "_hash was" in matrix(settings, status=1).err
