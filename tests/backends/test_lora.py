"""Adapters that PEFT wrote, merged by us and by PEFT. .ci/checks/lmdeploy.sh repeats this on the oldest PEFT."""

import json
import shutil
import signal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server import Engine
from acdir_server.commands import main
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.loading.models import load_models
from acdir_server.errors import CheckpointError
from acdir_server.options import EngineOptions
from tests.backends.adapters import OfficialLLaDA, edit_json, edit_tensors, write_adapter
from tests.backends.hub import hub
from tests.test_golden import job_of

BLOCK_LINEARS = ["q_proj", "k_proj", "v_proj", "attn_out", "ff_proj", "up_proj", "ff_out"]
QUERY = "base_model.model.model.transformer.blocks.0.q_proj"
VARIANTS = {
    "plain": {"target_modules": BLOCK_LINEARS},
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "patterns": {
        "rank_pattern": {"blocks.1.q_proj": 2, "ff_out": 8},
        "alpha_pattern": {"transformer.ff_out": 1, r"blocks\.[02]\.q_proj": 20},
    },
    "modules_to_save": {"target_modules": ["v_proj"], "modules_to_save": ["wte", "ln_f", "transformer.ff_out"]},
    "head-alone": {"target_modules": r"model\.transformer\.ff_out"},
    "embedding": {"target_modules": ["wte", "ff_out"]},
    "embedding-saved-whole": {"target_modules": ["wte", "ff_out"], "save_embedding_layers": True},
    "names-of-llama": {"target_modules": ["q_proj", "o_proj", "up_proj", "down_proj", "gate_proj"]},
    "one-layer": {"layers_to_transform": [1], "layers_pattern": "blocks"},
    "excluded": {"exclude_modules": ["transformer.ff_out"]},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
}


def served_weights(checkpoint, adapter=None, **options):
    config = EngineConfig(EngineOptions(ckpt_path=checkpoint, adapter_path=adapter, device="cpu", **options))
    return load_models(config).actor.disk_tensors()


def assert_same_weights(weights, merged):
    torch.testing.assert_close(weights, dict(merged.state_dict()), atol=1e-5, rtol=1e-5)


@pytest.fixture
def adapter(checkpoint, tmp_path):
    write_adapter(OfficialLLaDA(checkpoint), tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_merges_as_in_peft(checkpoint, tmp_path, variant):
    merged = write_adapter(OfficialLLaDA(checkpoint), tmp_path, **VARIANTS[variant])
    assert_same_weights(served_weights(checkpoint, tmp_path), merged)
    with pytest.raises(AssertionError):
        assert_same_weights(served_weights(checkpoint), merged)


patterns = st.dictionaries(st.sampled_from(BLOCK_LINEARS), st.integers(1, 9))


@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")
@settings(max_examples=15)
@given(
    options=st.fixed_dictionaries(
        {
            "target_modules": st.lists(st.sampled_from(BLOCK_LINEARS), min_size=1, unique=True),
            "use_rslora": st.booleans(),
            "use_dora": st.booleans(),
            "rank_pattern": patterns,
            "alpha_pattern": patterns,
            "modules_to_save": st.sampled_from([None, ["wte"], ["attn_norm"]]),
        }
    )
)
@pytest.mark.slow
def test_variants_combine(checkpoint, tmp_path_factory, options):
    folder = tmp_path_factory.mktemp("adapter")
    merged = write_adapter(OfficialLLaDA(checkpoint), folder, **options)
    assert_same_weights(served_weights(checkpoint, folder), merged)


@pytest.mark.parametrize("use_dora", [False, True])
def test_in_bfloat16_the_merge_is_off_by_rounding_only(checkpoint, tmp_path, use_dora):
    merged = write_adapter(OfficialLLaDA(checkpoint), tmp_path, use_dora=use_dora).state_dict()
    for name, tensor in served_weights(checkpoint, tmp_path, actor_forward_dtype="bfloat16").items():
        assert tensor.dtype == torch.bfloat16
        assert (tensor - merged[name]).norm() < 0.005 * merged[name].norm(), name


def test_of_a_trainers_checkpoints_the_latest_whole_one_is_taken(checkpoint, tmp_path):
    merged = {
        step: write_adapter(OfficialLLaDA(checkpoint), tmp_path / f"checkpoint-{step}", seed=step)
        for step in (90, 100, 110)
    }
    (tmp_path / "checkpoint-110" / "adapter_config.json").unlink()
    assert_same_weights(served_weights(checkpoint, tmp_path), merged[100])
    assert_same_weights(served_weights(checkpoint, tmp_path / "checkpoint-90/adapter_model.safetensors"), merged[90])
    final = write_adapter(OfficialLLaDA(checkpoint), tmp_path)
    assert_same_weights(served_weights(checkpoint, tmp_path), final)


def test_a_hub_id_fetches_one_adapters_weights_and_no_pickle(checkpoint, tmp_path):
    merged = [write_adapter(OfficialLLaDA(checkpoint), tmp_path / f"repo/checkpoint-{n}", seed=n) for n in (1, 2)]
    (tmp_path / "repo/checkpoint-2/optimizer.pt").write_text("a pickle")
    with hub("someone/lora", tmp_path / "repo", tmp_path / "cache") as fetched:
        assert_same_weights(served_weights(checkpoint, "someone/lora"), merged[1])
        with pytest.raises(CheckpointError, match="someone/else is no local path, and the hub did not supply it"):
            served_weights(checkpoint, "someone/else")
    assert [name for name in fetched if not name.endswith(".json")] == ["checkpoint-2/adapter_model.safetensors"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({QUERY.replace("q_proj", "o_proj.lora_A.weight"): torch.ones(4, 64)}, "unknown tensors: .*o_proj"),
        ({QUERY.replace("0.q_proj", "9.q_proj.lora_A.weight"): torch.ones(4, 64)}, "unknown tensors: .*blocks.9"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(64)}, "unknown tensors: .*magnitude"),
        ({"base_model.model.lm_head.weight": torch.ones(264, 64)}, "unknown tensors: .*lm_head"),
        ({f"{QUERY}.lora_B.weight": None}, "lacks .*q_proj.lora_B"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 32)}, r"is \[4, 32\], not \[4, 64\]"),
        ({f"{QUERY}.lora_A.weight": torch.full((4, 64), torch.nan)}, "NaN"),
    ],
)
def test_a_tensor_that_does_not_fit_is_an_error(checkpoint, adapter, changes, message):
    edit_tensors(adapter / "adapter_model.safetensors", changes)
    with pytest.raises(CheckpointError, match=message):
        served_weights(checkpoint, adapter)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "not LORA"),
        ({"r": 8}, "wrong shapes"),
        ({"r": "four"}, "cannot merge"),
        ({"use_dora": True}, "lacks .*magnitude"),
        ({"modules_to_save": ["ln_f"]}, "ln_f"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"use_next_years_lora": True}, "use_next_years_lora"),
    ],
)
def test_a_config_that_does_not_fit_is_an_error(checkpoint, adapter, changes, message):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        served_weights(checkpoint, adapter)


def test_wrong_files_are_named_before_any_weights_load(checkpoint, adapter):
    def refusal(**paths):
        with pytest.raises(CheckpointError) as caught:
            EngineConfig(EngineOptions(**{"ckpt_path": checkpoint, "adapter_path": adapter, **paths}))
        return str(caught.value)

    assert "is an adapter" in refusal(ckpt_path=adapter)
    assert "a whole model goes in --ckpt_path" in refusal(adapter_path=checkpoint)
    weights = adapter / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "no whole safetensors file" in refusal()
    weights.rename(adapter / "adapter_model.bin")
    assert "Pickled weights" in refusal()


def merge(base, adapter, output):
    return main(["merge", "--ckpt_path", str(base), "--adapter_path", str(adapter), "--output", str(output)])


def test_merge_writes_a_checkpoint_that_gives_the_golden_answers(shared, tiny_llada, golden, tmp_path):
    before = {file.name: file.read_bytes() for file in tiny_llada.iterdir()}
    assert merge(tiny_llada, shared / "llada" / "tiny-llada-lora", tmp_path / "out") == 0
    assert {file.name: file.read_bytes() for file in tiny_llada.iterdir()} == before
    assert {file.name for file in (tmp_path / "out").iterdir()} == set(before)
    cases = [case for case in golden["cases"] if case["adapter"]]
    with Engine(tmp_path / "out", device="cpu") as engine:
        results = engine.run([job_of(engine, case, ignore_eos=True) for case in cases])
    assert cases and [result.canvas_ids for result in results] == [case["output_ids"] for case in cases]


def test_a_failed_merge_leaves_nothing_and_none_overwrites(checkpoint, adapter, tmp_path, capsys):
    assert merge(checkpoint, adapter, checkpoint) == 2
    assert "already exists" in capsys.readouterr().err
    edit_json(adapter / "adapter_config.json", r=8)
    assert merge(checkpoint, adapter, tmp_path / "out") == 2
    assert "wrong shapes" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [adapter]


@pytest.mark.parametrize("status", [2, 130], ids=["full-disk", "sigterm"])
def test_a_merge_that_is_cut_short_leaves_nothing(checkpoint, adapter, tmp_path, monkeypatch, status):
    def cut_short(tensors, path, **options):
        path.write_text("half")
        if status == 2:
            raise OSError("No space left on device")
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("safetensors.torch.save_file", cut_short)
    assert merge(checkpoint, adapter, tmp_path / "out") == status
    assert list(tmp_path.iterdir()) == [adapter]


def test_a_merged_hub_model_points_at_the_hubs_code(checkpoint, adapter, tmp_path, monkeypatch):
    base = shutil.copytree(checkpoint, tmp_path / "base")
    edit_json(base / "config.json", auto_map={"AutoModel": "modeling_llada.LLaDAModelLM"})
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **options: base)
    assert merge("owner/base", adapter, tmp_path / "out") == 0
    classes = json.loads((tmp_path / "out" / "config.json").read_text())["auto_map"]
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1  # Others can read the weights too.
    assert classes == {"AutoModel": "owner/base--modeling_llada.LLaDAModelLM"}
