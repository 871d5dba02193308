"""All files of a hub repository come from one commit, though its branch moves during the download."""

import re
import shutil

import pytest
from acdir_server.metrics.public_sets import PUBLIC_SETS
from acdir_server.networks.lora.adapter_files import find_adapter

from acdir_server.config.engine_config import EngineConfig
from acdir_server.options import EngineOptions
from tests.backends.adapters import OfficialLLaDA, edit_tensors, write_adapter
from tests.backends.hub import hub
from tests.backends.test_lora import merge

WEIGHTS = "model.safetensors"


@pytest.fixture
def moving_hub(checkpoint, tmp_path):
    """The second commit's weights are of no use."""
    pushed = shutil.copytree(checkpoint, tmp_path / "pushed")
    edit_tensors(pushed / WEIGHTS, {"model.transformer.ln_f.weight": None})
    with hub("owner/model", checkpoint, tmp_path / "cache", pushed=pushed):
        yield


def test_config_tokenizer_and_weights_are_of_one_commit_also_in_a_replica(checkpoint, moving_hub, tmp_path):
    options = EngineOptions(ckpt_path="owner/model", tokenizer_path="owner/model")
    config = EngineConfig(options)
    assert config.fetch_weights() == config.actor_folder == EngineConfig(options, config.commits).fetch_weights()
    assert (config.actor_folder / WEIGHTS).read_bytes() == (checkpoint / WEIGHTS).read_bytes()
    assert len(list((tmp_path / "cache").glob("*/snapshots/*"))) == 1
    assert EngineConfig(options).actor_folder != config.actor_folder  # A new engine gets the new commit.


def test_merge_reads_one_commit(checkpoint, moving_hub, tmp_path):
    write_adapter(OfficialLLaDA(checkpoint), tmp_path / "adapter")
    assert merge("owner/model", tmp_path / "adapter", tmp_path / "out") == 0


def test_an_adapters_config_and_weights_are_of_one_commit(checkpoint, tmp_path):
    for name, rank in (("first", 2), ("second", 4)):
        write_adapter(OfficialLLaDA(checkpoint), tmp_path / name, r=rank)
    with hub("owner/lora", tmp_path / "first", tmp_path / "cache", pushed=tmp_path / "second"):
        folder = find_adapter("owner/lora")
    for file in ("adapter_config.json", "adapter_model.safetensors"):
        assert (folder / file).read_bytes() == (tmp_path / "first" / file).read_bytes()


@pytest.mark.parametrize("name", PUBLIC_SETS)
def test_a_public_set_and_its_examples_are_fetched_at_one_pinned_commit(monkeypatch, name):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, repo_type, revision: revision)
    (revision,) = {*PUBLIC_SETS[name].fetch(), *PUBLIC_SETS[name].fetch(examples=True)}
    assert re.fullmatch("[0-9a-f]{40}", str(revision))
