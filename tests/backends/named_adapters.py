"""Random LoRA adapters for any family, in PEFT's format."""

import json

import torch
from acdir_server.networks.families import read_family_config
from acdir_server.networks.lora.targets import targets
from safetensors.torch import save_file


def write_lora(checkpoint, folder, seed, rank=4, only=("",), size=0.15, **config):
    """Adapt every matrix whose name ends with one of `only`."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, target in targets(read_family_config(checkpoint)).items():
        if name.endswith(only):
            outputs, inputs = target.matrix.shape
            for letter, shape in {"A": (rank, inputs), "B": (outputs, rank)}.items():
                tensors[f"base_model.model.{name}.lora_{letter}.weight"] = size * torch.randn(
                    shape, generator=generator
                )
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 6, "target_modules": "all-linear"} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
