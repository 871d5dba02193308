"""Reading and writing LLaDA's weights in the Hugging Face layout."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from .checkpoint import WEIGHTS_FILE, weight_files
from .llada import LLaDA
from .llada_config import LLaDAConfig


def load_llada(folder: Path, device: torch.device, dtype: torch.dtype) -> LLaDA:
    """Check the checkpoint, then copy it tensor by tensor into its place on the device."""
    config = LLaDAConfig.read(folder)
    config.check_weights(folder)
    model = _empty(config, device, dtype)
    places = model.disk_tensors()
    for file in weight_files(folder):
        with safe_open(file, framework="pt") as tensors:
            names = tensors.keys()
            for name in names:
                places[name].copy_(tensors.get_tensor(name))
    return model


def random_llada(config: LLaDAConfig, device: torch.device, dtype: torch.dtype, seed: int = 0) -> LLaDA:
    model = _empty(config, device, dtype)
    generator = torch.Generator(device).manual_seed(seed)
    for tensor in model.disk_tensors().values():
        if tensor.dim() == 1:
            tensor.fill_(1)
        else:
            tensor.normal_(std=0.02, generator=generator)
    return model


def save_llada(model: LLaDA, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Write config.json and the weights. The tokenizer's files are the caller's to add."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.to("cpu", dtype, copy=True) for name, tensor in model.disk_tensors().items()}
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(model.config.as_json(), indent=2) + "\n")


def _empty(config: LLaDAConfig, device: torch.device, dtype: torch.dtype) -> LLaDA:
    with torch.device("meta"):
        model = LLaDA(config)
    return model.to(dtype).to_empty(device=device)
