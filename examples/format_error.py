"""What the integer formats do to a trained model's logits, as they are served and with one of their measures left out.

    python examples/format_error.py HuggingFaceTB/SmolLM2-135M-Instruct gsm8k/test.jsonl

Random weights have no huge activations, so they cannot show this. Any Llama, Qwen2 or Qwen3 checkpoint will do.
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from acdir_server.networks.forward_batch import single_sequence
from acdir_server.networks.layers import integer
from acdir_server.networks.loader.calibration import Calibration

from acdir_server.bench.baselines import logit_error
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.loading.models import load_models
from acdir_server.options import EngineOptions

UNMIXED = mock.patch.object(integer, "hadamard", lambda *_: torch.eye(integer.GROUP))
UNCALIBRATED = mock.patch.object(Calibration, "suits", lambda model: False)


@torch.no_grad()
def logits(name, quantization, texts):
    config = EngineConfig(EngineOptions(ckpt_path=name, device="cpu", quantization=quantization))
    actor, rows = load_models(config).actor, []
    actor.allocate_cache(config.context, 0)
    for text in texts:
        batch = single_sequence(torch.tensor(config.tokenizer.encode_plain(text)), block_length=1)
        rows.append(actor.compute_logits(actor.finish(actor.forward(batch), batch.layout, with_hidden=False).features))
    return torch.cat(rows)


def main(name, data):
    problems = map(json.loads, Path(data).read_text(encoding="utf-8-sig").splitlines()[:8])
    texts = [f"{each['question']}\n{each['answer']}" for each in problems]
    expected = logits(name, "none", texts)
    for quantization, label, change in (
        ("int8", "", nullcontext()),
        ("int8", ", unmixed", UNMIXED),
        ("int4", "", nullcontext()),
        ("int4", ", uncalibrated", UNCALIBRATED),
    ):
        with change:
            error, same = logit_error(expected, logits(name, quantization, texts)).values()
        print(f"{quantization}{label}: relative error {error:.1%}, same first choice {same:.0%} of {len(expected)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
