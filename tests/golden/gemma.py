"""A loadable checkpoint around the stored DiffusionGemma weights, and its golden cases as requests."""

import json
import shutil

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.golden.checkpoints import FOLDER, VOCAB_SIZE

ENDS = {1: "<eos>", 16: "<turn|>", 9: "<|tool_response>"}
CANVAS, WINDOW = 16, 24
TEXT_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")],
    "sliding_window": WINDOW,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_global_key_value_heads": 1,
    "global_head_dim": 64,
    "intermediate_size": 64,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
    "max_position_embeddings": 1024,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
CONFIG = {"architectures": ["DiffusionGemmaForBlockDiffusion"], "canvas_length": CANVAS, "eos_token_id": list(ENDS)}

_TEMPLATE = "<bos>{% for message in messages %}{{ message['content'] }}<turn|>{% endfor %}"
_MARKERS = {7: "<|tool_call>", 8: "<tool_call|>", 11: '<|"|>', 12: "<|think|>", 13: "<|channel>", 14: "<channel|>"}
_CALLING_TEMPLATE = """<bos>{{ '<|think|>' if enable_thinking }}
{%- for tool in tools or () %}{{ tool.function.description }}{% endfor %}
{%- for turn in messages %}{{ turn.content }}
{%- for call in turn.tool_calls or () %}<|tool_call>call:{{ call.function.name }}{
{%- for key, text in call.function.arguments.items() %}{{ key }}:<|"|>{{ text }}<|"|>{% endfor -%}
}<tool_call|>{% endfor %}<turn|>{% endfor %}"""


def write_tokenizer(folder, markers=None, template=_TEMPLATE):
    """Write a tokenizer with the special tokens, the 256 bytes from id 100 on, and `[n]` for any other id n."""
    special = ENDS | {2: "<bos>"} | (markers or {})
    named = dict(enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()), 100)) | special
    tokenizer = Tokenizer(models.BPE({named.get(token, f"[{token}]"): token for token in range(VOCAB_SIZE)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))


def write_checkpoint(folder, **text_changes):
    folder.mkdir(exist_ok=True)
    shutil.copyfile(FOLDER / "tiny-diffusion-gemma.safetensors", folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"text_config": TEXT_CONFIG | text_changes}))
    write_tokenizer(folder)
    return folder


def write_calling_checkpoint(folder):
    """The same weights, with the tokens and a short template for calls and thoughts."""
    write_tokenizer(write_checkpoint(folder), _MARKERS, _CALLING_TEMPLATE)
    return folder


def job_of(engine, case, **extra):
    settings = {"gen_length" if name == "max_new_tokens" else name: value for name, value in case["settings"].items()}
    request = RequestSettings(**settings, seed=case["seed"], trace=True, **extra)
    return engine.planner.jobs([Raw(case["prompt_ids"])], request)[0]


def check_result(result, case):
    reply = case["output_ids"][: case["settings"]["max_new_tokens"]]
    stop = next((position for position, token in enumerate(reply) if token in ENDS), None)
    assert result.canvas_ids == case["output_ids"], case["name"]
    assert (result.token_ids, result.finish_reason) == (reply[:stop], "length" if stop is None else "stop")
    steps = [(index, count) for index, counts in enumerate(case["accepted"]) for count in counts]
    assert [(record["block"], record["accepted"]) for record in result.trace] == steps, case["name"]
    assert result.stats["forward_passes"] == len(steps)
