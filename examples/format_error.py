"""What the integer formats do to the logits of a trained model from the hub, with their Hadamard mixing and without.

    python examples/format_error.py HuggingFaceTB/SmolLM2-135M-Instruct gsm8k/test.jsonl

Random weights have no huge activations, so they cannot show this. Any causal model with Llama's modules will do.
"""

import copy
import json
import sys
from pathlib import Path
from unittest import mock

import torch
from acdir_server.networks.layers import integer
from transformers import AutoModelForCausalLM, AutoTokenizer


def quantized(model, bits):
    model, method = copy.deepcopy(model), integer.IntegerLinear(bits)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            method.prepare(layer)
            layer.forward = lambda rows, layer=layer: method.multiply(rows[0], layer)[None]
    return model


@torch.no_grad()
def main(name, data):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).float()
    problems = map(json.loads, Path(data).read_text(encoding="utf-8-sig").splitlines()[:8])
    texts = [tokenizer(f"{each['question']}\n{each['answer']}", return_tensors="pt").input_ids for each in problems]
    expected = torch.cat([model(ids).logits[0] for ids in texts])
    for bits in (8, 4):
        for label, mixing in (("", integer.hadamard), (", unmixed", lambda *_: torch.eye(integer.GROUP))):
            with mock.patch.object(integer, "hadamard", mixing):
                changed = quantized(model, bits)
                got = torch.cat([changed(ids).logits[0] for ids in texts])
            error = (got - expected).norm() / expected.norm()
            same = (got.argmax(-1) == expected.argmax(-1)).float().mean()
            print(f"int{bits}{label}: relative error {error:.1%}, same first choice {same:.0%} of {len(got)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
