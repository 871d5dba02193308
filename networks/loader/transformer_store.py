"""Reading and writing the transformer's weights in the Hugging Face layout."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..families import family_list, read_family_config
from ..models.transformer import Transformer
from ..transformer_config import TransformerConfig
from .checkpoint import WEIGHTS_FILE, CheckpointError, tensor_shapes, weight_files
from .placement import Placement

_SHARP_ATTENTION = 32


def load_transformer(
    folder: Path, device: torch.device, dtype: torch.dtype, vocab_size: int = 0, placement: Placement | None = None
) -> Transformer:
    """Check the checkpoint, then copy it tensor by tensor into its place on the device, grown to `vocab_size`."""
    config = read_family_config(folder)
    if config is None:
        raise CheckpointError(f"{folder} holds no model of these families: {family_list()}.")
    config.check_weights(folder)
    files = {name: file for file in weight_files(folder) for name in tensor_shapes(file)}
    tables = [f"{name}.weight" for name in (config.tensor_names.embedding, config.tensor_names.head)]
    if config.tied_head and tables[1] in files and not torch.equal(*(_stored(files[name], name) for name in tables)):
        raise CheckpointError(
            f"{folder} ties its head to the embedding, but stores a different {tables[1]}. "
            "To use that head, set tie_word_embeddings to false in config.json."
        )

    def read(places: dict[str, Tensor]) -> None:
        for file in {files[name] for name in places}:
            with safe_open(file, framework="pt") as tensors:
                for name in (name for name in places if files[name] == file):
                    places[name].copy_(with_rows(tensors.get_tensor(name), len(places[name])))

    return build_transformer(
        replace(config, embedding_size=max(config.embedding_size, vocab_size)), device, dtype, read, placement
    )


def _stored(file: Path, name: str) -> Tensor:
    with safe_open(file, framework="pt") as tensors:
        return tensors.get_tensor(name).bfloat16()  # A trainer may have saved the two copies in different types.


def with_rows(table: Tensor, rows: int) -> Tensor:
    """New tokens get the mean row, so that a head which was not trained on them never prefers them."""
    if rows == len(table):
        return table
    return torch.cat((table, table.mean(0, keepdim=True).expand(rows - len(table), -1)))


def random_transformer(
    config: TransformerConfig,
    device: torch.device,
    dtype: torch.dtype,
    seed: int = 0,
    placement: Placement | None = None,
) -> Transformer:
    generator = torch.Generator(device).manual_seed(seed)

    def draw(places: dict[str, Tensor]) -> None:
        for name, tensor in places.items():
            # Under flat attention all tokens grow alike and choose the same few experts, which a benchmark runs fast.
            if config.experts and name.endswith(f"{config.tensor_names.qk_norms[0]}.weight"):
                tensor.fill_(_SHARP_ATTENTION)
            elif tensor.dim() == 1:
                tensor.fill_(0 if name.endswith("bias") else 1)
            else:
                tensor.normal_(std=0.02, generator=generator)
                if name.endswith("router.proj.weight"):  # A logit of 0 is never among the highest.
                    tensor[config.random_experts_in_use :] = 0

    return build_transformer(config, device, dtype, draw, placement)


def save_transformer(model: Transformer, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Write config.json and the weights. The tokenizer's files are the caller's to add."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.to("cpu", dtype, copy=True) for name, tensor in model.disk_tensors().items()}
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(model.config.as_json(), indent=2) + "\n")


def build_transformer(
    config: TransformerConfig,
    device: torch.device,
    dtype: torch.dtype,
    fill: Callable[[dict[str, Tensor]], None],
    placement: Placement | None,
) -> Transformer:
    """Build the model, and place each part as soon as `fill` has written its weights."""
    with torch.device("meta"):
        model = config.model_class()(config).to(dtype)
    for block in model.load_weights(device, fill):
        if placement:
            placement.place_block(block) if block else placement.place_tables(model)
    return model
