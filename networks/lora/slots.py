"""Fixed slots for the adapters that requests choose by name. Loading one moves no tensor, so graphs stay valid."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..layers.lora import LoraUpdate
from ..layers.lora_by_mode import SPLIT_WIDTH, LoraByMode, Selector, padded_rank
from ..loader.checkpoint import CheckpointError, check_tensors, first_few, first_line
from ..loader.footprint import Footprint
from ..loader.placement import Share
from ..models.transformer import Transformer
from ..transformer_config import TransformerConfig
from .adapter_files import ADAPTER_WEIGHTS
from .module_files import LoraFiles
from .targets import LayerShape, layer_shapes

Updates = Mapping[tuple[str, int | None], Mapping[int, LoraUpdate]]  # By layer and phase, then by first output row.


def adapter_of(model: Transformer, layer: str, shape: LayerShape, device: torch.device | None = None) -> LoraByMode:
    """Return the layer's adapters, which are at first none. Without `device`, the model's stages must be built."""
    module = model.get_submodule(layer)
    if not hasattr(module, "adapter"):
        if device is None:
            devices = {f"blocks.{block.layer}": stage.device for stage in model.stages for block in stage.blocks}
            device = devices.get(_block_of(layer), model.stages[0].device)
        module.adapter = LoraByMode(*shape, device, _dtype(model.config, model.ln_f.dtype))
        model.switches_adapters = True
    return module.get_submodule("adapter")  # type: ignore[return-value]


def reserve_slots(model: Transformer, count: int, rank: int) -> None:
    """Add the slots 1 to `count` to a model whose stages are built. Offloading leaves them on the stages' devices."""
    for slot in range(1, count + 1):
        for layer, shape in layer_shapes(model.config).items():
            for phase in _phases(model.config):
                adapter_of(model, layer, shape).reserve(Selector.of(slot, phase), rank)


def read_updates(files: LoraFiles, dtype: torch.dtype, has_weights: bool = True) -> Updates:
    """Read and check all of an adapter's tensors, so that `write_slot` cannot fail halfway."""
    shapes = {name: shape for matrix in files.matrices for name, shape in matrix.shapes.items()}
    try:
        stored = load_file(files.folder / ADAPTER_WEIGHTS) if has_weights else {}
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"The adapter {files.folder} cannot be read ({first_line(error)}). Save it again."
        ) from error
    tensors = {name: stored[name].float() for name in shapes.keys() & stored.keys()}
    tensors = tensors if has_weights else {name: torch.zeros(shape) for name, shape in shapes.items()}
    found = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    check_tensors(found, shapes, f"The adapter {files.folder}", "It changed while it was read. Load it again.")
    updates: dict[tuple[str, int | None], dict[int, LoraUpdate]] = defaultdict(dict)
    broken = []
    for matrix in files.matrices:
        down, up = (tensors[name] for name in matrix.shapes)
        update = LoraUpdate(down, up * matrix.scaling)
        updates[matrix.target.layer, matrix.target.phase][matrix.target.matrix.first_row] = update
        broken += [] if all(each.to(dtype).isfinite().all() for each in (down, update.up)) else [matrix.module]
    if broken:
        raise CheckpointError(
            f"The adapter {files.folder} has NaN or infinite values in {first_few(broken)}. Use an earlier checkpoint."
        )
    return updates


def write_slot(model: Transformer, slot: int, updates: Updates) -> None:
    for layer, shape in layer_shapes(model.config).items():
        for phase in _phases(model.config):
            adapter_of(model, layer, shape).write(Selector.of(slot, phase), updates.get((layer, phase), {}))


def with_slots(
    footprints: Mapping[torch.device, Footprint],
    config: TransformerConfig,
    shapes: Mapping[str, LayerShape],
    shares: list[Share],
    dtype: torch.dtype,
    count: int,
    rank: int,
) -> dict[torch.device, Footprint]:
    """Return the footprints with the slots' weights, and the float32 pieces of `A x` in a pass."""
    ranks, totals = count * padded_rank(rank) * len(_phases(config)), dict(footprints)
    devices = {f"blocks.{layer}": share.device for share in shares for layer in share.layers}
    by_device: dict[torch.device, list[LayerShape]] = defaultdict(list)
    for layer, shape in shapes.items():
        by_device[devices.get(_block_of(layer), shares[0].device)].append(shape)
    for device, own in by_device.items():
        weights = sum(len(rows) * inputs + rows[-1].stop for rows, inputs in own) * _dtype(config, dtype).itemsize
        pieces = max(len(rows) * -(-inputs // SPLIT_WIDTH) for rows, inputs in own) * torch.float32.itemsize
        totals[device] = replace(
            totals[device],
            weights=totals[device].weights + ranks * weights,
            activation_per_token=totals[device].activation_per_token + ranks * pieces,
        )
    return totals


def _block_of(layer: str) -> str:
    return ".".join(layer.split(".")[:2])


def _phases(config: TransformerConfig) -> tuple[int | None, ...]:
    return (None,) if config.merges_adapters else (0, 1)


def _dtype(config: TransformerConfig, dtype: torch.dtype) -> torch.dtype:
    """DiffusionGemma's routers are adapted too, and compute in float32."""
    return dtype if config.merges_adapters else torch.float32
