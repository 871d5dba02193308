"""Tools, templates and a small model that calls tools, for the tests of tool calls."""

import itertools
import json

import torch
from acdir_server.networks.families import read_family_config
from acdir_server.networks.loader.transformer_store import random_transformer, save_transformer
from tokenizers import AddedToken, Tokenizer

from tests.tiny import EOT, write_tokenizer

MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
TAGGED_TEMPLATE = (
    "{% if tools %}<tools>{{ tools | tojson }}</tools><|eot_id|>{% endif %}"
    "{% for turn in messages %}"
    "{% if turn.role == 'tool' %}<tool_response>{{ turn.content }}</tool_response>"
    "{% else %}{{ turn.reasoning_content }}{{ turn.content }}{% endif %}"
    "{% for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|eot_id|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '!' if messages[-1].role == 'tool' else ':' }}"
    "{% if enable_thinking is defined %}<think>{{ '' if enable_thinking else '</think>' }}{% endif %}{% endif %}"
)
BARE_TEMPLATE = (
    "{{ tools | tojson }}{% for turn in messages %}{{ turn.role }}:{% for call in turn.tool_calls %}"
    "{{ {'name': call.function.name, 'parameters': call.function.arguments} | tojson }}{% endfor %}"
    "{{ turn.content }}<|eot_id|>{% endfor %}assistant:"
)


def tool(name, properties=None, **more):
    schema = {"type": "object", "properties": properties or {}, "required": list(properties or ())}
    return {"type": "function", "function": {"name": name, **more, "parameters": schema}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def call(name, arguments, id="call_1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def exchange(result="42", question="Add them.", arguments=None):
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": None, "tool_calls": [call("add", arguments or {"a": 12, "b": 30})]},
        {"role": "tool", "tool_call_id": "call_1", "content": result},
    ]


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
ADD = tool("add", {"a": {"type": "integer"}, "b": {"type": "integer"}}, description="Add two numbers.")
PICK = tool("pick", {"n": DIGIT})

# Each token has one successor. The second call's markers are cut across ordinary tokens.
_AFTER_QUESTION = (
    *(":", "<think>", "\nTwo sums.\n", "</think>", "\n\nLet me add.\n"),
    *("<tool_call>", '\n{"name": "add", "argu', 'ments": {"a": 12, "b": 30}}\n', "</tool_call>"),
    *("\n<tool_ca", 'll>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</to', "ol_call>\n"),
)
_AFTER_RESULT = ("!", "It is", " forty-two.")
CALLING_TEXT = "".join(_AFTER_QUESTION[1:])


def write_tool_tokenizer(folder, template=TAGGED_TEMPLATE, markers="added", pieces=()):
    """A byte tokenizer in which the markers are `added` tokens, `special` ones or plain `text`."""
    folder.mkdir(exist_ok=True)
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if markers != "text":
        tokenizer.add_tokens([AddedToken(each, special=markers == "special", normalized=False) for each in MARKERS])
    tokenizer.add_tokens([each for each in pieces if tokenizer.token_to_id(each) is None])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return tokenizer


def write_calling_model(folder, markers="added"):
    """A Llama that thinks and makes two calls after a question, and answers after a result."""
    tokenizer = write_tool_tokenizer(folder, markers=markers, pieces=_AFTER_QUESTION + _AFTER_RESULT)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"num_key_value_heads": 1, "vocab_size": 288, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6}
    config = {"architectures": ["LlamaForCausalLM"], "rope_theta": 100.0, "tie_word_embeddings": False, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    model = random_transformer(read_family_config(folder), torch.device("cpu"), torch.float32)
    tensors = model.disk_tensors()
    for tensor in tensors.values():
        tensor.fill_(1.0 if tensor.dim() == 1 else 0.0)
    chains = ([*map(tokenizer.token_to_id, chain), EOT] for chain in (_AFTER_QUESTION, _AFTER_RESULT))
    for axis, (token, successor) in enumerate(pair for chain in chains for pair in itertools.pairwise(chain)):
        tensors["model.embed_tokens.weight"][token, axis] = 1.0
        tensors["lm_head.weight"][successor, axis] = 10.0
    save_transformer(model, folder)
    return folder
