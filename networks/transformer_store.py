"""Reading and writing the transformer's weights in the Hugging Face layout."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from .checkpoint import WEIGHTS_FILE, CheckpointError, weight_files
from .families import family_list, read_family_config
from .layers.transformer import Transformer
from .transformer_config import TransformerConfig

_SHARP_ATTENTION = 32


def load_transformer(folder: Path, device: torch.device, dtype: torch.dtype, vocab_size: int = 0) -> Transformer:
    """Check the checkpoint, then copy it tensor by tensor into its place on the device, grown to `vocab_size`."""
    config = read_family_config(folder)
    if config is None:
        raise CheckpointError(f"{folder} holds no model of these families: {family_list()}.")
    config.check_weights(folder)
    model = _empty(replace(config, embedding_size=max(config.embedding_size, vocab_size)), device, dtype)
    places = model.disk_tensors()
    for file in weight_files(folder):
        with safe_open(file, framework="pt") as tensors:
            names = tensors.keys()
            for name in filter(places.__contains__, names):  # All but the saved copy of a tied head.
                places[name].copy_(with_rows(tensors.get_tensor(name), len(places[name])))
    return model


def with_rows(table: torch.Tensor, rows: int) -> torch.Tensor:
    """New tokens get the mean row, so that a head which was not trained on them never prefers them."""
    if rows == len(table):
        return table
    return torch.cat((table, table.mean(0, keepdim=True).expand(rows - len(table), -1)))


def random_transformer(
    config: TransformerConfig, device: torch.device, dtype: torch.dtype, seed: int = 0
) -> Transformer:
    model = _empty(config, device, dtype)
    generator = torch.Generator(device).manual_seed(seed)
    for name, tensor in model.disk_tensors().items():
        if tensor.dim() == 1:
            tensor.fill_(0 if name.endswith("bias") else 1)
        else:
            tensor.normal_(std=0.02, generator=generator)
    if config.experts and config.qk_norm:
        # Under flat attention all tokens grow alike and choose the same few experts, which a benchmark would run fast.
        for block in model.blocks:
            block.qk_norm.data[0] = _SHARP_ATTENTION
    return model


def save_transformer(model: Transformer, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Write config.json and the weights. The tokenizer's files are the caller's to add."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.to("cpu", dtype, copy=True) for name, tensor in model.disk_tensors().items()}
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(model.config.as_json(), indent=2) + "\n")


def _empty(config: TransformerConfig, device: torch.device, dtype: torch.dtype) -> Transformer:
    with torch.device("meta"):
        model = Transformer(config).to(dtype)
    for block in model.blocks:
        if block.experts:
            block.experts.bias.data = block.experts.bias.float()
    model.to_empty(device=device).tie_head()
    return model
