"""Checkpoints that differ from a given one only in their weights."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def write_retrained(source, folder, seed=1):
    """Copy a checkpoint, with every weight changed by about a third."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("critic"))
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: (tensor.float() * (1 + 0.3 * torch.randn(tensor.shape, generator=generator))).to(tensor.dtype)
        for name, tensor in sorted(weights_of(source).items())
    }
    write_weights(folder, tensors)
    return folder


def weights_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def write_weights(folder, tensors):
    (folder / "model.safetensors").unlink(missing_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
