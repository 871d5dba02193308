"""Where a transformer's layers go. Each is converted and moved as soon as it is loaded, so the whole is never there."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..kernels.plain import PlainKernels
from ..layers.block import Block
from ..layers.rotary import rotary_table
from ..models.pipeline_stage import PipelineStage
from ..models.transformer import Transformer
from ..offload import WeightStream, mapped, move_to_host
from .calibration import Calibration


@dataclass(frozen=True)
class Share:
    """Consecutive layers that one device runs."""

    device: torch.device
    kernels: PlainKernels
    layers: range
    offload: Collection[str] = ()  # Of "weights" and "cache".

    @property
    def maps_embedding(self) -> bool:
        """Whether, as the first share, it leaves the embedding on the host. That is a fifth of an 8B model in int4."""
        return self.device.type == "cuda" and ("weights" in self.offload or self.kernels.linear_method.name == "int4")


class Placement:
    """The first share's device is the home: it has the embedding and the head, and every layer passes through it."""

    def __init__(self, shares: Sequence[Share], calibrates: bool = True) -> None:
        self.shares, self.home = shares, shares[0].device
        self.merging_device = self.home  # Where the whole model lies while an adapter is merged.
        self._on_host: dict[int, Tensor] = {}
        self._calibrates = calibrates and shares[0].kernels.linear_method.calibrates
        self._calibration: Calibration | None = None

    @property
    def keeps_all_home(self) -> bool:
        """Whether the home holds all weights, as they are in the checkpoint."""
        first = self.shares[0]
        return len(self.shares) == 1 and "weights" not in first.offload and not first.kernels.linear_method.name

    def place_tables(self, model: Transformer) -> None:
        for table in (model.wte.weight, model.ln_f):
            table.data = table.data.to(self.home)
        for part in model.children():
            if part not in (model.wte, model.blocks):
                part.to(self.home)
        if self._calibrates and Calibration.suits(model):
            self._calibration = Calibration(model)
        if self.shares[0].maps_embedding and not model.config.tied_head:
            model.wte.weight.data = mapped(model.wte.weight.data)
        self._tidy()

    def place_block(self, block: Block) -> None:
        share = next(share for share in self.shares if block.layer in share.layers)
        parts: list[nn.Module] = list(block.to(self.home).requires_grad_(False).children())
        inputs = self._calibration.run(block) if self._calibration else {}
        for part in parts:
            if isinstance(part, nn.Linear) and part in inputs:
                share.kernels.linear_method.prepare_calibrated(part, inputs.pop(part))
            else:
                share.kernels.prepare(part)
            self._tidy()
        if "weights" in share.offload:
            self._on_host[block.layer] = move_to_host(block, share.device)
        else:
            block.to(share.device)
        self._tidy()

    def build_stages(self, model: Transformer, context: int, rope_scaling: float = 1.0) -> Transformer:
        """Make a model whose blocks are placed ready to run sequences of up to `context` tokens, and return it."""
        stages, self._calibration = [], None
        for share in self.shares:
            blocks, weights = [model.blocks[layer] for layer in share.layers], None
            if on_host := [self._on_host[layer] for layer in share.layers if layer in self._on_host]:
                weights = WeightStream(blocks, on_host, share.device)
            table = rotary_table(model.config, context, share.device, rope_scaling)
            sliding = next((block.config for block in blocks if block.config.sliding_window), None)
            window_table = rotary_table(sliding, context, share.device, rope_scaling) if sliding else None
            stages.append(PipelineStage(blocks, share.kernels, table, weights, "cache" in share.offload, window_table))
        model.set_stages(stages)
        return model

    def _tidy(self) -> None:
        """Or the next small tensor would settle in a large one's freed memory, and keep all of it."""
        if self.home.type == "cuda" and not self.keeps_all_home:
            torch.cuda.empty_cache()


def on_one_device(model: Transformer, kernels: PlainKernels, context: int) -> Transformer:
    """Make a model ready to run where it lies, and return it."""
    return Placement([Share(model.ln_f.device, kernels, range(model.config.n_layers))]).build_stages(model, context)
