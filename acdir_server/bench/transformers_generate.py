"""transformers' own `generate` on DiffusionGemma, with its default cache and without compilation."""

import time

import torch

from acdir_server.bench.load import Run, Timing
from acdir_server.bench.workloads import Call
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import UsageError

_SAMPLER = ("max_denoising_steps", "stability_threshold")
_SMALLEST_VISION = {"model_type": "gemma4_vision", "num_hidden_layers": 0}


@torch.no_grad()
def run_generate(config: EngineConfig, device: torch.device, dtype: torch.dtype, calls: list[Call]) -> Run:
    try:
        from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion
    except ImportError as error:
        raise UsageError("This release of transformers has no DiffusionGemma. Upgrade it.") from error
    source = DiffusionGemmaConfig.get_config_dict(config.actor_folder)[0]
    with device:
        if config.options.random_weights:  # A shape's config leaves out what ACDiR assumes.
            source["text_config"]["use_bidirectional_attention"] = "vision"
            source["text_config"]["rope_parameters"]["sliding_attention"].setdefault("rope_type", "default")
            shape = DiffusionGemmaConfig(**{"vision_config": _SMALLEST_VISION} | source)
            model = DiffusionGemmaForBlockDiffusion._from_config(shape, dtype=dtype).eval()
        else:
            model = DiffusionGemmaForBlockDiffusion.from_pretrained(config.fetch_weights(), dtype=dtype).to(device)
    model.generation_config.eos_token_id = None

    def generate(call: Call, length: int) -> Timing:
        sampler, prompt = {name: call.settings[name] for name in _SAMPLER}, torch.tensor([call.prompt], device=device)
        began = time.perf_counter()
        tokens = len(model.generate(prompt, max_new_tokens=length, **sampler).sequences[0].tolist()) - prompt.shape[1]
        seconds = time.perf_counter() - began
        return Timing(seconds, seconds, prompt.shape[1], tokens)

    generate(calls[0], config.card.canvas_length)
    timings = [generate(call, call.settings["gen_length"]) for call in calls]
    return Run(sum(timing.latency_s for timing in timings), timings)
