"""Read the golden cases, and build loadable checkpoints around the stored weights."""

import functools
import json
import shutil
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FOLDER = Path(__file__).parent
ADAPTER = "tiny-llada-lora"
VOCAB_SIZE = 640


class Family(NamedTuple):
    config: dict
    mask: int
    eos: int
    turn_end: int
    turn_end_token: str  # The engine finds `turn_end` in the tokenizer by this name.


_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
}
_LLADA = {
    "architectures": ["LLaDAModelLM"],
    "vocab_size": VOCAB_SIZE,
    "n_layers": 3,
    "n_heads": 4,
    "d_model": 128,
    "mlp_hidden_size": 256,
    "max_sequence_length": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
}
_DREAM = {"architectures": ["DreamModel"], **_COMMON, "hidden_size": 128, "intermediate_size": 224, "rope_theta": 1e6}
_SDAR = {
    "architectures": ["SDARForCausalLM"],
    **_COMMON,
    "hidden_size": 96,
    "head_dim": 32,
    "intermediate_size": 192,
    "rope_theta": 1e6,
}
_LLADA2 = {
    "architectures": ["LLaDA2MoeModelLM"],
    **_COMMON,
    "hidden_size": 128,
    "intermediate_size": 192,
    "rope_theta": 6e5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "num_shared_experts": 1,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
FAMILIES = {
    "llada": Family(_LLADA, mask=608, eos=601, turn_end=620, turn_end_token="<|eot_id|>"),
    "dream": Family(_DREAM, mask=623, eos=600, turn_end=602, turn_end_token="<|im_end|>"),
    "sdar": Family(_SDAR, mask=606, eos=580, turn_end=582, turn_end_token="<|im_end|>"),
    "llada2": Family(_LLADA2, mask=594, eos=591, turn_end=599, turn_end_token="<|role_end|>"),
}


def read_cases(stem):
    return [json.loads(line) for line in (FOLDER / f"{stem}.jsonl").read_text().splitlines()]


def expected_reply(family, case):
    """Return the official output's ids before its first end token, and the finish reason."""
    ids, ends = case["output_ids"][: case["settings"]["gen_length"]], (FAMILIES[family].eos, FAMILIES[family].turn_end)
    stop = next((position for position, token in enumerate(ids) if token in ends), None)
    return ids[:stop], "length" if stop is None else "stop"


@functools.cache
def plain_tokenizer(family):
    """Return a tokenizer with the 256 bytes, the family's special tokens, and `[n]` for any other id n."""
    own = FAMILIES[family]
    special = {own.mask: "<mask>", own.eos: "<eos>", own.turn_end: own.turn_end_token}
    named = dict(enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))) | special
    tokenizer = Tokenizer(models.BPE({named.get(token, f"[{token}]"): token for token in range(VOCAB_SIZE)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special.values()))
    return tokenizer


def write_checkpoint(folder, family):
    own = FAMILIES[family]
    shutil.copyfile(FOLDER / f"tiny-{family}.safetensors", folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(own.config | {"mask_token_id": own.mask, "eos_token_id": own.eos}))
    plain_tokenizer(family).save(str(folder / "tokenizer.json"))
    return folder


def write_adapter(folder):
    """Write the LoRA adapter of the LLaDA checkpoint."""
    modules = ["attn_out", "ff_out", "ff_proj", "k_proj", "q_proj", "up_proj", "v_proj"]
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 12, "target_modules": modules}
    shutil.copyfile(FOLDER / f"{ADAPTER}.safetensors", folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
