"""What holds for every family, on checkpoints that need no outside file."""

import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from acdir_server.networks.forward_batch import AttentionLayout, ForwardBatch, Span
from acdir_server.networks.kernels.onednn import OneDnnKernels
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.kv_cache import KVCache
from acdir_server.networks.loader.placement import on_one_device
from acdir_server.networks.loader.transformer_store import load_transformer
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from acdir_server import Engine
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import CheckpointError, UsageError
from acdir_server.networks import families
from acdir_server.options import EngineOptions
from acdir_server.planner import Raw
from tests import tiny
from tests.backends.adapters import edit_json, edit_tensors, write_adapter
from tests.backends.test_lora import merge, served_weights
from tests.engine.test_quantization import format_error
from tests.padded import padded_forward

CPU = torch.device("cpu")
IDS = torch.randint(264, (1, 41), generator=torch.Generator().manual_seed(0))


def qwen(folder, version):
    import transformers

    sizes = {
        key: value for key, value in json.loads((folder / "config.json").read_text()).items() if key != "architectures"
    }
    model = getattr(transformers, f"Qwen{version}ForCausalLM")(getattr(transformers, f"Qwen{version}Config")(**sizes))
    weights = load_file(folder / "model.safetensors")
    model.load_state_dict({"lm_head.weight": weights["model.embed_tokens.weight"]} | weights)
    return model.eval()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("family", "version", "block"), [("dream", 2, None), ("sdar", 3, 4), ("sdar", 3, 7)])
@torch.no_grad()
def test_logits_match_qwen_under_the_familys_mask(tmp_path, family, version, block, tied):
    folder = tiny.write_family(tmp_path, family, tie_word_embeddings=tied)
    model, blocks = load_transformer(folder, CPU, torch.float32), torch.arange(41) // (block or 41)
    mask = torch.where(blocks[None, :] <= blocks[:, None], 0.0, -torch.inf)[None, None]
    logits = model.head(padded_forward(model, IDS, block_length=block).features)
    torch.testing.assert_close(logits, qwen(folder, version)(IDS, attention_mask=mask).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_packed_passes_over_a_copied_cache_equal_one_padded_pass(family_checkpoint, family):
    model = load_transformer(family_checkpoint(family), CPU, torch.float32)
    actor = on_one_device(model, PlainKernels(), 64)
    actor.allocate_cache(64, 128)

    def features(start, stop, first_slot):
        positions = torch.arange(start, stop, dtype=torch.int32)
        layout = AttentionLayout.of([Span(0, stop - start, 0, stop, [first_slot])], CPU, (positions // 4 + 1) * 4)
        states = actor.forward(ForwardBatch(IDS[0, start:stop], positions, positions + first_slot, layout))
        return actor.finish(states, layout, with_hidden=False).features

    first = features(0, 24, 64)
    actor.copy_cache(64, 128, 24)
    expected = padded_forward(model, IDS, block_length=4).features[0]
    torch.testing.assert_close(torch.cat((first, features(24, 41, 128))), expected, atol=1e-4, rtol=1e-4)


@given(source=st.integers(0, 4), target=st.integers(8, 12), length=st.integers(0, 4))
def test_a_cache_copy_moves_its_range_in_every_layer_and_nothing_else(source, target, length):
    cache = KVCache(4, 16, 3, 2, 2, torch.zeros(()))
    expected = [
        buffer.copy_(torch.arange(buffer.numel()).view_as(buffer)).clone() for buffer in (cache.keys, cache.values)
    ]
    for buffer in expected:
        for start in (4, 20, 36):
            buffer.narrow(1, start + target, length).copy_(buffer.narrow(1, start + source, length).clone())
    cache.copy(4 + source, 4 + target, length)
    assert torch.equal(cache.keys, expected[0])
    assert torch.equal(cache.values, expected[1])


@pytest.mark.parametrize("kernels", [PlainKernels, OneDnnKernels])
@torch.no_grad()
def test_linear_keeps_its_bias(kernels):
    if kernels is OneDnnKernels and not kernels.available():
        pytest.skip("needs oneDNN on x86")
    layer, rows = torch.nn.Linear(256, 256), torch.randn(300, 256)
    torch.testing.assert_close(kernels().linear(rows, layer), layer(rows))


def test_the_routers_bias_is_not_rounded_to_the_models_dtype(family_checkpoint):
    folder, name = family_checkpoint("llada2"), "model.layers.1.mlp.gate.expert_bias"
    served = load_transformer(folder, CPU, torch.bfloat16).disk_tensors()
    assert torch.equal(served[name], load_file(folder / "model.safetensors")[name])
    assert served["model.layers.1.mlp.gate.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(("family", "version"), [("dream", 2), ("sdar", 3)])
def test_an_adapter_merges_as_peft_merges_it_into_qwen(family_checkpoint, tmp_path, family, version):
    base, options = family_checkpoint(family), {"bias": "lora_only", "modules_to_save": ["embed_tokens"]}
    merged = write_adapter(qwen(base, version), tmp_path / "adapter", target_modules="all-linear", **options)
    assert merge(base, tmp_path / "adapter", tmp_path / "merged") == 0
    for weights in (served_weights(base, tmp_path / "adapter"), served_weights(tmp_path / "merged")):
        torch.testing.assert_close(weights, dict(merged.state_dict()), atol=1e-5, rtol=1e-5)


def test_an_adapter_reaches_fused_heads_and_single_experts(family_checkpoint, tmp_path):
    base, tensors = family_checkpoint("llada2"), {}
    expected = load_file(base / "model.safetensors")
    for module in ("0.attention.query_key_value", "1.mlp.experts.3.up_proj", "2.mlp.shared_experts.down_proj"):
        weight = expected[f"model.layers.{module}.weight"]
        down, up = torch.randn(2, weight.shape[1]), torch.randn(weight.shape[0], 2)
        tensors |= {
            f"base_model.model.model.layers.{module}.lora_{half}.weight": each
            for half, each in zip("AB", (down, up), strict=True)
        }
        expected[f"model.layers.{module}.weight"] = weight + 3 * up @ down
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6}))
    assert merge(base, tmp_path, tmp_path / "merged") == 0
    for weights in (served_weights(base, tmp_path), served_weights(tmp_path / "merged")):
        torch.testing.assert_close(weights, expected)


@pytest.mark.parametrize(
    ("family", "changes", "options", "message"),
    [
        ("dream", {}, {"actor_forward_backend": "lmdeploy"}, "it runs only LLaDA, and this actor is Dream"),
        ("sdar", {"rope_scaling": {"rope_type": "yarn"}}, {}, "sets rope_scaling"),
        ("sdar", {"rope_parameters": {"rope_type": "yarn"}}, {}, "sets rope_type to 'yarn'"),
        ("sdar", {"num_key_value_heads": 3}, {}, "key heads must divide"),
        ("dream", {"hidden_size": "64"}, {}, "hidden_size must be a whole number"),
        ("llada2", {"n_group": 3}, {}, "do not fit together"),
        ("llada2", {"score_function": "softmax"}, {}, "Only 'sigmoid' is supported"),
        ("sdar", {"architectures": ["SDARMoeForCausalLM"], "model_type": "sdar_moe"}, {}, r"SDARMoe.*SDAR \(SDARFor"),
        ("sdar", {"architectures": ["LLaDAMoEModel"], "model_type": "llada"}, {}, r"LLaDAMoEModel, a family.*Dream \("),
    ],
)
def test_what_a_family_cannot_do_is_refused_with_the_reason(
    family_checkpoint, tmp_path, family, changes, options, message
):
    folder = shutil.copytree(family_checkpoint(family), tmp_path / "copy")
    edit_json(folder / "config.json", **changes)
    with pytest.raises((UsageError, CheckpointError), match=message):
        EngineConfig(EngineOptions(ckpt_path=folder, **options))


def test_a_fine_tune_as_trainers_save_it_loads(tmp_path):
    """Under a class name of its own, with transformers 5's keys, a list of end ids and a copy of its tied head."""
    folder = tiny.write_family(tmp_path, "sdar", tie_word_embeddings=True)
    expected = served_weights(folder)
    rope = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
    edit_json(
        folder / "config.json", architectures=["Mine"], model_type="sdar", eos_token_id=[7, 9], block_size=32, **rope
    )
    edit_tensors(folder / "model.safetensors", {"lm_head.weight": expected["model.embed_tokens.weight"]})
    config = EngineConfig(EngineOptions(ckpt_path=folder))
    assert (config.actor_config.rope_theta, config.card.defaults["block_length"]) == (100, 32)
    assert set(config.special.ends) == {7, 9, tiny.EOS, tiny.EOT}
    torch.testing.assert_close(served_weights(folder), expected)


def test_dream_reserves_its_long_context_only_when_asked(tmp_path):
    folder = tiny.write_family(tmp_path, "dream", max_position_embeddings=131072)
    with Engine(folder, device="cpu", max_batch_size=2) as engine:
        assert len(engine.models.actor.stages[0].table) == engine.config.context == 2048
        assert engine.models.actor.stages[0].kv_cache.keys.shape[1] < 32768
    assert EngineConfig(EngineOptions(ckpt_path=folder, max_model_len=131072)).context == 131072


def test_the_manuals_family_works_from_its_one_file(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "guides" / "plugins.md").read_text().split("## Adding a family")[1]
    (tmp_path / "block_qwen.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    folder = tiny.write_family(tmp_path / "model", "dream", architectures=["BlockQwenForMaskedLM"])
    with Engine(folder, device="cpu") as engine:
        result = engine.generate("1234567", gen_length=8, block_steps=1, ignore_eos=True)
    ids = torch.tensor([[*result.job.prompt.ids, *[tiny.MASK] * 8]])
    mask = torch.zeros(1, 1, 16, 16)
    mask[..., :8, 8:] = -torch.inf
    logits = (
        qwen(folder, 2)(ids, attention_mask=mask).logits[0, 8:].index_fill(1, torch.tensor([tiny.MASK]), -torch.inf)
    )
    assert result.canvas_ids == logits.argmax(-1).tolist()
    assert (engine.config.family_name, result.job.settings.block_length) == ("BlockQwen", 8)


@pytest.mark.parametrize(("spare_tokens", "starts"), [(9000, True), (8192, False)])
def test_a_block_causal_context_sets_aside_no_pass_of_its_length(tmp_path, monkeypatch, spare_tokens, starts):
    def spare(config, models, device):
        own = models.footprints[device]
        return 2**29 + 2048 * own.activation_per_token + (spare_tokens - 2048) * own.state_per_token + 57344 * 512

    monkeypatch.setattr("acdir_server.engine.loading.memory._spare_bytes", spare)
    folder = tiny.write_family(tmp_path, "sdar", max_position_embeddings=32768)
    refusal = nullcontext() if starts else pytest.raises(UsageError, match="only 0 tokens, so the server refuses")
    with refusal, Engine(folder, device="cpu") as engine:
        assert len(engine.generate("hello", gen_length=4, ignore_eos=True).token_ids) == 4


def test_a_chat_stops_at_an_end_marker_that_is_plain_text(checkpoint, tmp_path):
    """As in fine-tunes of LLaDA-8B-Base. The actor is made to spell the marker."""
    folder, text = shutil.copytree(checkpoint, tmp_path / "copy"), "ok<|eot_id|>more"
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace("<|eot_id|>", "<|spare|>"))
    with Engine(folder, device="cpu", kernels="torch") as engine:
        spelt = torch.nn.functional.one_hot(torch.tensor(engine.config.tokenizer.encode(text)), 264) * 9.0
        engine.models.actor.compute_logits = lambda features: spelt.clone()
        replies = [engine.generate(each, gen_length=16, steps=1) for each in ("hi", Raw("hi"))]
    assert [(each.text, each.finish_reason) for each in replies] == [("ok", "stop"), (text, "length")]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["dream", "sdar"])
def test_a_dense_family_serves_in_fp8_close_to_bfloat16(family_checkpoint, family):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    options = {"ckpt_path": family_checkpoint(family), "max_batch_tokens": 64, "max_batch_size": 4}
    assert 0 < format_error(EngineOptions(**options, random_weights=True), "fp8") < 0.1
    with Engine(**options, quantization="fp8") as engine:
        assert engine.models.kernels.name == "triton fp8"
        assert len(engine.generate("hello", gen_length=8, ignore_eos=True).token_ids) == 8
