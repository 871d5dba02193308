"""Replaces a loaded model's weights in place, so that CUDA graphs and attached adapters stay valid.

New weights are first staged: built in host memory by the usual loader, in the served format, and checked. Only then
are they copied, which no bad input can interrupt.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.block import Block
from ..models.base import Model
from ..models.masked_lm import MaskedLMActor
from ..models.transformer import Transformer
from ..parking import module_tensors
from ..tensor_names import stored_tensors
from .checkpoint import CheckpointError, check_tensors, first_few
from .placement import Placement, Share
from .transformer_store import build_transformer, load_transformer

_HOST = torch.device("cpu")
_SOURCE = "The update"
_NAMING_REMEDY = "Name and shape the tensors as the model's checkpoint does."

Staged = list[tuple[Tensor, Tensor]]  # Pairs of a served tensor, or a view of one, and its new value.


def network_of(actor: Model) -> Any:
    """Return the module that holds an actor's weights. Another backend shares those of its `base`."""
    return actor.model if isinstance(actor, MaskedLMActor) else getattr(actor, "base", actor)


def checkpoint_tensors(network: nn.Module) -> list[Tensor]:
    """Return served tensors that a whole update overwrites. Scales and other small tensors may be missing."""
    if not isinstance(network, Transformer):
        return list(network.parameters())
    names = {stored.parameter for stored in stored_tensors(network.config)}
    return [tensor for name, tensor in network.named_parameters() if name in names]


@contextmanager
def writable(network: nn.Module) -> Iterator[None]:
    """Make the tensors of offloaded layers refer to their copies in host memory. Stage and copy inside this block."""
    with ExitStack() as stack:
        for stage in network.stages if isinstance(network, Transformer) else ():
            if stage.weight_stream:
                stack.enter_context(stage.weight_stream.on_host())
        yield


def stage_folder(network: Any, folder: Path, dtype: torch.dtype, calibrates: bool) -> Staged:
    if isinstance(network, Transformer):
        placement = _Staging(network, calibrates)
        return _paired(network, load_transformer(folder, _HOST, dtype, placement=placement))
    from .masked_lm_store import load_masked_lm  # It imports transformers.

    return _in_place(network.state_dict(), load_masked_lm(folder, _HOST, dtype).state_dict(), needed=())


def stage_tensors(
    network: Any, tensors: Mapping[str, Tensor], dtype: torch.dtype, calibrates: bool, needs_all: bool
) -> Staged:
    """Stage tensors that are named as in a checkpoint. Unless the model is quantised, some of them suffice."""
    if not isinstance(network, Transformer):
        return _in_place(network.state_dict(), tensors, dict(network.named_parameters()) if needs_all else ())
    config = network.config
    tensors = _with_one_table(network, {name: each for name, each in tensors.items() if config.reads_tensor(name)})
    if not (_is_quantized(network) or config.stored_in_fp8):
        places = network.disk_tensors()
        return _in_place(places, tensors, places if needs_all else ())
    remedy = f"A quantised model is converted as a whole, so give all its tensors. {_NAMING_REMEDY}"
    check_tensors(_shapes(tensors), config.tensor_shapes(), _SOURCE, remedy)

    def fill(places: dict[str, Tensor]) -> None:
        for name, place in places.items():
            place.copy_(tensors[name])

    return _paired(network, build_transformer(config, _HOST, dtype, fill, _Staging(network, calibrates)))


class _Staging(Placement):
    """Converts each layer on the device that converted the served ones, and leaves it in host memory."""

    def __init__(self, served: Transformer, calibrates: bool) -> None:
        layers = {stage: range(stage.blocks[0].layer, stage.blocks[-1].layer + 1) for stage in served.stages}
        super().__init__([Share(_HOST, stage.kernels, own) for stage, own in layers.items()], calibrates)
        self.home = served.stages[0].device if _is_quantized(served) else _HOST

    def place_tables(self, model: Transformer) -> None:
        _check_finite(model.disk_tensors(model.config.table_tensors()))
        if self._calibrates:
            super().place_tables(model)
            model.to(_HOST)

    def place_block(self, block: Block) -> None:
        _check_finite({f"layer {block.layer}'s {name}": tensor for name, tensor in block.named_parameters()})
        super().place_block(block)


def _is_quantized(model: Transformer) -> bool:
    return bool(model.kernels.linear_method.name)


def _with_one_table(model: Transformer, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with a tied head under the embedding's name. A trainer's state dict has both."""
    names = model.config.tensor_names
    if not model.config.tied_head or (head := tensors.pop(f"{names.head}.weight", None)) is None:
        return tensors
    if not torch.equal(head.bfloat16(), tensors.setdefault(f"{names.embedding}.weight", head).bfloat16()):
        raise CheckpointError("The model ties its head to the embedding, and the update's differ. Give one.")
    return tensors


def _in_place(places: Mapping[str, Tensor], tensors: Mapping[str, Tensor], needed: Iterable[str]) -> Staged:
    expected = _shapes({name: places[name] for name in (*needed, *tensors) if name in places})
    remedy = (
        f"Sleep at level 2 dropped the weights, so give all of them. {_NAMING_REMEDY}" if needed else _NAMING_REMEDY
    )
    check_tensors(_shapes(tensors), expected, _SOURCE, remedy)
    values = {name: tensor.to(places[name].dtype) for name, tensor in tensors.items()}
    _check_finite(values)
    return [(places[name], value) for name, value in values.items()]


def _paired(served: nn.Module, staged: nn.Module) -> Staged:
    """Pair all staged tensors with the served ones, whatever the weight format has made of them."""
    places, values = module_tensors(served), module_tensors(staged)
    check_tensors(_shapes(values), _shapes({name: places[name] for name in values.keys() & places.keys()}), _SOURCE)
    return [(places[name], value) for name, value in values.items()]


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _check_finite(tensors: Mapping[str, Tensor]) -> None:
    """The extremes show NaN and infinity without a temporary of the tensor's size."""
    floats = {name: each.detach() for name, each in tensors.items() if each.is_floating_point() and each.numel()}
    if broken := [name for name, tensor in floats.items() if not torch.stack(tensor.aminmax()).isfinite().all()]:
        raise CheckpointError(
            f"The new weights have NaN or infinite values in {first_few(broken)}. Use an earlier checkpoint."
        )
