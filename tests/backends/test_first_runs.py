"""Checkpoints as trainers and the hub really leave them, and machines as users have them."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from acdir_server import Engine
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.loading.devices import choose_device
from acdir_server.engine.loading.host_memory import free_host_bytes
from acdir_server.errors import CheckpointError, UsageError
from acdir_server.options import EngineOptions
from acdir_server.settings import DecodingSettings
from acdir_server.text.prompts import chat_prompt
from acdir_server.training.files import new_folder
from tests.backends.hub import hub
from tests.backends.test_lora import merge, served_weights

CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
MIB = 2**20


def setup_of(checkpoint, **options):
    return EngineConfig(EngineOptions(ckpt_path=checkpoint, **options))


def prompt_of(config):
    return config.tokenizer.decode(chat_prompt(config.tokenizer, CHAT, DecodingSettings()).ids, skip_special=False)


@pytest.fixture
def cases(shared):
    return shared / "cases" / "checkpoints"


@pytest.fixture
def repository(checkpoint, tmp_path):
    """With a trainer's folders and state beside the model."""
    folder = shutil.copytree(checkpoint, tmp_path / "repository")
    shutil.copytree(checkpoint, folder / "checkpoint-500")
    (folder / "trainer_state.json").write_text("{}")
    return folder


def test_no_subfolder_is_fetched_and_a_partial_copy_loads_offline(repository, tmp_path, monkeypatch):
    with hub("owner/model", repository, tmp_path / "cache") as fetched:
        folder = setup_of("owner/model").fetch_weights()
        assert "model.safetensors" in fetched
        assert not [name for name in fetched if "/" in name]
        (folder / "trainer_state.json").unlink()
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert setup_of("owner/model").fetch_weights() == folder
        with pytest.raises(CheckpointError, match="the hub did not supply it"):
            setup_of("owner/other")


def test_a_gated_repository_gives_the_hubs_advice(repository, tmp_path):
    with hub("owner/model", repository, tmp_path / "cache", gated=True), pytest.raises(CheckpointError) as caught:
        setup_of("owner/model")
    assert "Ask its owner for access" in str(caught.value)


def test_revision_pins_a_hub_checkpoint(repository, tmp_path):
    with hub("owner/model", repository, tmp_path / "cache"):
        setup_of("owner/model", revision="v1").fetch_weights()
        assert [file.name for file in (tmp_path / "cache").glob("*/refs/*")] == ["v1"]
        with pytest.raises(CheckpointError, match="Revision Not Found"):
            setup_of("owner/model", revision="v2")
    with pytest.raises(CheckpointError, match="--revision is for a hub id"):
        setup_of(repository, revision="v1")


def test_checkpoint_final_is_the_latest(tiny_llada, cases):
    assert setup_of(tiny_llada, adapter_path=cases / "final_checkpoint").adapter_folder.name == "checkpoint-final"


def test_an_adapters_own_template_is_served_and_merged(tiny_llada, cases, tmp_path):
    expected = "user: the cat\nassistant: a\nuser: b\nassistant:"
    assert prompt_of(setup_of(tiny_llada, adapter_path=cases / "adapter_template")) == expected
    assert merge(tiny_llada, cases / "adapter_template", tmp_path / "merged") == 0
    assert prompt_of(setup_of(tmp_path / "merged")) == expected
    overridden = setup_of(tiny_llada, adapter_path=cases / "adapter_template", tokenizer_path=tiny_llada)
    assert prompt_of(overridden) == prompt_of(setup_of(tiny_llada))


def test_the_generation_tag_renders_as_in_transformers(tiny_llada, cases):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(cases / "generation_tag")
    expected = theirs.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    assert prompt_of(setup_of(tiny_llada, tokenizer_path=cases / "generation_tag")) == expected


def test_an_adapter_grows_the_vocabulary_when_served_and_merged(tiny_llada, cases, tmp_path):
    adapter, embedding = cases / "grown_vocabulary", "model.transformer.wte.weight"
    weights = served_weights(tiny_llada, adapter)
    brought = load_file(adapter / "adapter_model.safetensors")[f"base_model.model.{embedding}"]
    assert torch.equal(weights[embedding], brought)
    assert weights["model.transformer.ff_out.weight"].shape == (648, 128)
    assert merge(tiny_llada, adapter, tmp_path / "merged") == 0
    torch.testing.assert_close(served_weights(tmp_path / "merged"), weights)
    with Engine(tiny_llada, adapter_path=adapter, device="cpu") as engine:
        assert len(engine.generate("the cat", gen_length=4, ignore_eos=True).token_ids) == 4


def test_the_next_run_removes_what_a_killed_one_left_but_not_what_a_live_one_has(tmp_path):
    script = (
        "import os, sys, pathlib; from acdir_server.training.files import new_folder\n"
        "with new_folder(pathlib.Path(sys.argv[1])) as staged: (staged / 'half').touch(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "out"]).returncode == -9
    assert len(list(tmp_path.rglob("half"))) == 1
    with new_folder(tmp_path / "out") as live:
        assert not list(tmp_path.rglob("half"))
        with pytest.raises(KeyError), new_folder(tmp_path / "out"):
            raise KeyError
        assert live.exists()
    assert [each.name for each in tmp_path.iterdir()] == ["out"]


def test_a_quantized_checkpoint_is_refused_with_the_remedy(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "gptq")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "gptq"}}
    (folder / "config.json").write_text(json.dumps(config))
    Engine(folder).close()  # The weights are still whole.
    tensors = load_file(checkpoint / "model.safetensors")
    packed = {name.replace("_proj.weight", "_proj.qweight"): tensor for name, tensor in tensors.items()}
    save_file(packed, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match="original checkpoint, with --quantization"):
        Engine(folder)


def test_native_windows_is_refused_at_once(checkpoint, monkeypatch):
    monkeypatch.setattr("acdir_server.config.engine_config.sys", type("sys", (), {"platform": "win32"}))
    with pytest.raises(UsageError, match="WSL 2"):
        setup_of(checkpoint)


def test_a_driver_that_torch_cannot_use_is_named(monkeypatch, caplog):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    for name, stand_in in {"is_available": lambda: False, "device_count": lambda: 0, "init": too_old}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    assert choose_device(None).type == "cpu"
    assert "built for CUDA 13.0" in caplog.text
    with pytest.raises(UsageError, match=r"too old .* Update the driver"):
        choose_device("cuda")


@pytest.mark.parametrize(
    ("groups", "files", "room"),
    [
        ("0::/", {"memory.max": 100, "memory.current": 70, "memory.stat": f"anon 5\ninactive_file {9 * MIB}"}, 39),
        ("0::/a/b", {"a/b/memory.max": "max", "a/b/memory.current": 1, "a/memory.max": 50, "a/memory.current": 8}, 42),
        ("3:cpu:/x\n4:memory:/docker/id", {"memory/memory.limit_in_bytes": 64, "memory/memory.usage_in_bytes": 4}, 60),
        ("0::/", {"memory.max": 10, "memory.current": 11}, 0),
    ],
)
def test_a_containers_memory_limit_counts(tmp_path, groups, files, room):
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()} | {"proc/self/cgroup": groups}
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value * MIB if isinstance(value, int) else value}\n")
    assert free_host_bytes(tmp_path) == room * MIB


def test_weights_beyond_a_containers_limit_are_refused(checkpoint, monkeypatch):
    monkeypatch.setattr("acdir_server.engine.loading.host_memory._room_in_cgroups", lambda root: [1000])
    with pytest.raises(UsageError, match="On the CPU the weights take"):
        Engine(checkpoint, device="cpu")
