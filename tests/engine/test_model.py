"""Our LLaDA against transformers' Llama, and the loader's checks."""

import json
import shutil

import pytest
import torch
from acdir_server.networks.loader.transformer_store import load_transformer
from safetensors.torch import load_file, save_file

from acdir_server import Engine
from acdir_server.errors import CheckpointError, UsageError
from acdir_server.planner import Raw
from tests.padded import padded_forward
from tests.tiny import CONFIG, MASK

LLAMA_NAMES = {
    "model.transformer.ff_out": "lm_head",
    "transformer.wte": "embed_tokens",
    "transformer.ln_f": "norm",
    "transformer.blocks": "layers",
    "attn_norm": "input_layernorm",
    "ff_norm": "post_attention_layernorm",
    "attn_out": "self_attn.o_proj",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
    **{f"{part}_proj": f"self_attn.{part}_proj" for part in "qkv"},
}


def llama_logits(checkpoint, ids, theta):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=264, rms_norm_eps=1e-5, rope_theta=theta, **sizes))
    weights = load_file(checkpoint / "model.safetensors")
    for ours, theirs in LLAMA_NAMES.items():
        weights = {name.replace(ours, theirs): tensor for name, tensor in weights.items()}
    llama.load_state_dict(weights)
    return llama(ids[None], attention_mask=torch.zeros(1, 1, len(ids), len(ids))).logits[0].detach()


def test_padded_batches_match_llama_with_all_tokens_visible(checkpoint):
    model = load_transformer(checkpoint, torch.device("cpu"), torch.float32)
    ids = torch.randint(264, (2, 40), generator=torch.Generator().manual_seed(0))
    logits = model.head(padded_forward(model, ids, torch.arange(40) < torch.tensor([[40], [23]])).features)
    for row, length in enumerate((40, 23)):
        expected = llama_logits(checkpoint, ids[row, :length], CONFIG.rope_theta)
        torch.testing.assert_close(logits[row, :length], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("scaling", "length"), [(1, 30), (8, 700)])
def test_the_engines_logprobs_match_llama_also_with_stretched_positions(checkpoint, scaling, length):
    prompt = torch.randint(256, (length,), generator=torch.Generator().manual_seed(0)).tolist()
    with Engine(checkpoint, rope_scaling=scaling, max_model_len=length + 4, device="cpu") as engine:
        result = engine.generate(Raw(prompt), gen_length=4, steps=1, top_logprobs=3, ignore_eos=True)
    expected = llama_logits(checkpoint, torch.tensor(prompt + [MASK] * 4), scaling * CONFIG.rope_theta).log_softmax(-1)
    for row, entry in zip(expected[length:], result.logprobs, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-3)
        row[MASK] = -torch.inf
        assert [token for token, _ in entry.top] == row.topk(3).indices.tolist()


def rewrite_weights(change):
    def damage(folder):
        weights = load_file(folder / "model.safetensors")
        change(weights)
        save_file(weights, folder / "model.safetensors")

    return damage


def rewrite_config(**changes):
    return lambda folder: (folder / "config.json").write_text(json.dumps(CONFIG.as_json() | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rewrite_weights(lambda weights: weights.pop("model.transformer.ln_f.weight")), "lacks .*ln_f"),
        (rewrite_weights(lambda weights: weights.update(extra=torch.zeros(1))), "unknown tensors: extra"),
        (rewrite_config(mlp_hidden_size=128), r"ff_proj.weight is \[96, 64\], not \[128, 64\]"),
        (rewrite_config(alibi=True), "alibi"),
        (rewrite_config(n_heads="two", n_kv_heads="two"), "n_heads"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "no whole safetensors file"),
        (lambda folder: (folder / "model.safetensors").unlink(), "--random_weights"),
        (lambda folder: (folder / "config.json").write_text("{"), "not readable JSON"),
    ],
)
def test_a_damaged_checkpoint_is_named(checkpoint, tmp_path, damage, message):
    damage(shutil.copytree(checkpoint, tmp_path / "copy"))
    with pytest.raises(CheckpointError, match=message):
        Engine(tmp_path / "copy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "fp8", "device": "cpu"}, "a CPU has no FP8"),
        ({"kernels": "triton", "device": "cpu"}, "the device is a CPU"),
        ({"device": "cuda:99"}, "is not there"),
        ({"device": "abacus"}, "no device"),
        ({"max_model_len": 513}, "--rope_scaling"),
        ({"max_memory_gib": 0.001}, "--max_memory_gib"),
        ({"preset": "original"}, "needs a critic"),
    ],
)
def test_what_cannot_run_is_refused(checkpoint, options, message):
    with pytest.raises(UsageError, match=message):
        Engine(checkpoint, **options)


def test_random_weights_need_only_configs(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    with Engine(folder, critic_ckpt_path=folder / "critic", random_weights=True) as engine:
        stats = engine.generate("hello", gen_length=8, ignore_eos=True).stats
    assert (stats["completion_tokens"], stats["remask_method"]) == (8, "count_set")


def test_the_cpus_tuned_products_answer_as_the_plain_ones():
    request = {"gen_length": 16, "top_logprobs": 0, "remask_method": "actor_only"}
    with Engine(device="cpu") as tuned, Engine(device="cpu", kernels="torch") as plain:
        if tuned.models.kernels.name == "torch":
            pytest.skip("needs oneDNN on x86")
        got, expected = (
            each.generate("Tom has 3 pens and buys 4 more. How many?", **request) for each in (tuned, plain)
        )
    assert got.canvas_ids == expected.canvas_ids
    logprobs = [[token.logprob for token in result.logprobs] for result in (got, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


def test_weights_too_large_for_the_machine_are_refused_before_they_are_looked_for(checkpoint, tmp_path):
    config = json.loads((checkpoint / "config.json").read_text()) | {"n_layers": 64, "mlp_hidden_size": 2**30}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match=r"On the CPU the weights take 49152\.0 GiB"):
        Engine(tmp_path, tokenizer_path=checkpoint, device="cpu")
