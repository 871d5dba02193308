"""A loadable checkpoint around the stored Nemotron weights and drafter, and its golden cases as requests."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.golden.checkpoints import FOLDER

MASK, END, VOCAB_SIZE = 100, 11, 768
ALGORITHMS = {"ar": "autoregressive", "dlm": "diffusion", "linear_spec": "self_speculation"}
CONFIG = {
    "architectures": ["NemotronLabsDiffusionModel"],
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 768,
    "mask_token_id": MASK,
    "eos_token_id": END,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1000,
        "factor": 16,
        "original_max_position_embeddings": 48,
        "beta_fast": 4,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.4,
    },
}


def write_checkpoint(folder):
    """The tokenizer has the markers, the 256 bytes from id 101 on, and `[n]` for any other id n."""
    drafter = folder / "linear_spec_lora"
    drafter.mkdir(parents=True)
    shutil.copyfile(FOLDER / "tiny-nemotron.safetensors", folder / "model.safetensors")
    shutil.copyfile(FOLDER / "tiny-nemotron-lora.safetensors", drafter / "adapter_model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (drafter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 8, "lora_alpha": 32}))
    special, tags = {END: "<|im_end|>", MASK: "<mask>"}, {12: "<think>", 13: "</think>"}
    named = dict(enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()), 101)) | special | tags
    tokenizer = Tokenizer(models.BPE({named.get(token, f"[{token}]"): token for token in range(VOCAB_SIZE)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.add_tokens(list(tags.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message['content'] }}<|im_end|>{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def fields_of(case):
    """Return the request fields for the official settings."""
    given = case["settings"]
    fields = {"algorithm": ALGORITHMS[given["mode"]], "max_tokens": given["max_new_tokens"], "trace": True}
    fields |= {"block_length": given["block_length"], "thinking_token_budget": given["max_thinking_tokens"]}
    if given["threshold"]:
        fields |= {"unmask_policy": "threshold", "confidence_threshold": given["threshold"]}
    return fields | {"causal_context": given["causal_context"]}


def cases_for(cases, has_drafter):
    """Only self-speculation may notice the drafter."""
    return [case for case in cases if case["accepted_lengths"] is None or case["settings"]["lora"] == has_drafter]


def job_of(engine, case, **extra):
    return engine.planner.jobs([Raw(case["prompt_ids"])], RequestSettings(**fields_of(case) | extra))[0]


def check_cycles(case, trace, stats):
    accepted = case["accepted_lengths"] or []
    assert [record["accepted"] for record in trace if "accepted" in record] == accepted, case["name"]
    assert stats["tokens_per_cycle"] == (pytest.approx(sum(accepted) / len(accepted)) if accepted else None)


def check_result(result, case):
    reply = case["output_ids"][: case["settings"]["max_new_tokens"]]
    stop = reply.index(END) if END in reply else None
    assert (result.token_ids, result.finish_reason) == (reply[:stop], "length" if stop is None else "stop"), case[
        "name"
    ]
    check_cycles(case, result.trace, result.stats)
    # Here a forced marker takes no pass, and a bidirectional block is stored by the next block's first pass.
    if case["settings"]["max_thinking_tokens"] is None and case["settings"]["causal_context"]:
        passes = {commit["position"]: record["pass"] for record in result.trace for commit in record["commits"]}
        assert [passes[at] for at in range(len(reply))] == case["commit_pass"][: len(reply)], case["name"]


def check_together(engine, cases, **extra):
    results = engine.run([job_of(engine, case, **extra) for case in cases])
    for result, case in zip(results, cases, strict=True):
        check_result(result, case)
    return results
