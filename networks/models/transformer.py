"""The default model: a pre-norm transformer whose config chooses its parts. It implements `Model`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..forward_batch import AttentionLayout, ForwardBatch, single_sequence
from ..kernels.plain import PlainKernels
from ..layers.block import Block
from ..layers.experts import Experts
from ..layers.fp8 import stored_scales
from ..loader.footprint import pass_footprint
from ..tensor_names import StoredTensor, stored_tensors
from ..transformer_config import TransformerConfig
from .base import ModelOutput
from .pipeline_stage import PipelineStage


class Transformer(nn.Module):
    """Call `set_stages` before running. Inputs and outputs are on the first stage's device."""

    block_class: ClassVar[Any] = Block

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config, self.card = config, config.card
        self.extra_layers: tuple[int, ...] = ()  # Kept besides `card.hidden_layers`. Set before `set_stages`.
        self.switches_adapters = False  # Whether layers have a `LoraByMode`. The last state is then the tokens' modes.
        self.wte = nn.Embedding.from_pretrained(torch.randn(config.embedding_size, config.d_model), freeze=False)
        self.blocks: Any = nn.ModuleList(self.block_class(config.of_layer(at), at) for at in range(config.n_layers))
        self.ln_f = nn.Parameter(torch.ones(config.d_model))
        self.head = nn.Linear(config.d_model, config.embedding_size, bias=False)
        self._tie_head()

    def forward(self, batch: ForwardBatch, stages: Sequence[PipelineStage] = ()) -> tuple[Tensor, ...]:
        """Run every layer, but stop the last after its keys and values. `stages` replace the model's own."""
        stages = stages or self.stages
        residual, update = self.wte(batch.ids), None
        kept: dict[int, Tensor | None] = dict.fromkeys((self.config.n_layers // 2, *self.extra_layers))
        for stage in stages:
            with stage.running(batch) as inputs:
                for block in stage.layers():
                    residual, queries = stage.before_attention(block, inputs, residual, update)
                    update = None  # Free each activation early: in a long pass they take most of the memory.
                    if block.layer in kept:
                        kept[block.layer] = residual
                    if block is not stages[-1].last_block:
                        mixed = stage.attend(block, queries, inputs.layout)
                        del queries
                        residual, update = stage.after_attention(block, residual, mixed, inputs.modes)
                        del mixed
        # An abridged pass skips layers, so the last residual stands in for their states.
        states = (residual, queries, *(residual if state is None else state for state in kept.values()))
        if self.switches_adapters:
            states += (torch.zeros_like(batch.ids) if batch.modes is None else batch.modes,)
        return batch.ids, *(state.to(batch.ids.device) for state in states)

    def finish(
        self, states: Sequence[Tensor], layout: AttentionLayout, with_hidden: bool, stages: Sequence[PipelineStage] = ()
    ) -> ModelOutput:
        (ids, residual, queries, middle, *extra), stages = states, stages or self.stages
        last = stages[-1]
        modes = extra.pop().to(last.device) if self.switches_adapters else None
        with last.on_device():
            mixed = last.attend(last.last_block, queries.to(last.device), layout.to(last.device))
            residual, update = last.last_block.end(residual.to(last.device), mixed, last.kernels, modes)
        residual, update = residual.to(ids.device), update.to(ids.device)
        _, features = stages[0].kernels.add_norm_rows(residual, update, self.ln_f, self.config.rms_norm_eps)
        hidden = self.hidden(ids, middle, features, *extra) if with_hidden else None
        if modes is not None and hasattr(self.head, "adapter"):  # The head's adapters get the mode as a last feature.
            features = torch.cat((features, modes.to(features)[:, None]), dim=1)
        return ModelOutput(features, hidden)

    def compute_logits(self, features: Tensor) -> Tensor:
        modes = None
        if features.shape[-1] > self.config.d_model:
            features, modes = features[:, :-1].clone(memory_format=torch.contiguous_format), features[:, -1].int()
        return self.kernels.add_lora(features, self.kernels.head(features, self.head), self.head, modes)

    def embed(self, ids: Tensor) -> Tensor:
        return self.wte(ids)

    def hidden(self, ids: Tensor, middle: Tensor, features: Tensor, *extra: Tensor) -> Tensor:
        """Return the states that critics read, [..., 3 + extra layers, width]."""
        return torch.stack((self.embed(ids), middle, features, *extra), dim=-2)

    def trial_batch(self, ids: Tensor) -> ForwardBatch:
        """Return a batch of one sequence in scratch slots, which runs the kernels of a real pass."""
        return single_sequence(ids, block_length=int(self.card.block_causal))

    def load_weights(self, device: torch.device, fill: Callable[[dict[str, Tensor]], None]) -> Iterator[Block | None]:
        """Move a model from the meta device to `device` part by part, and have `fill` write each part's tensors.

        Yields None after the embedding and head, and then each block, so that the caller can quantise or move a part
        before the next takes memory.
        """
        blocks, self.blocks = self.blocks, nn.ModuleList()
        self.to_empty(device=device)._tie_head()
        fill(self.disk_tensors(self.config.table_tensors()))
        yield None
        for block in blocks:
            biases = [block.experts.bias] if isinstance(block.experts, Experts) else []
            for exact in (*biases, *(scales for _, scales in stored_scales(block))):
                exact.data = exact.float()
            self.blocks.append(block.to_empty(device=device))
            fill(self.disk_tensors(self.config.layer_tensors(block.layer)))
            for matrix, scales in stored_scales(block):
                matrix.detach().mul_(scales)
            yield block

    def disk_tensors(self, stored: Iterable[StoredTensor] | None = None) -> dict[str, Tensor]:
        """Return views of these weights, or of all, under their names in a checkpoint."""
        parameters = {name: parameter.detach() for name, parameter in self.named_parameters()}
        return {each.name: parameters[each.parameter][each.part] for each in stored or stored_tensors(self.config)}

    def set_stages(self, stages: list[PipelineStage]) -> None:
        one_pass = pass_footprint(self.config, self.ln_f.dtype, len(self.extra_layers))
        self.stages = stages
        self.capturable = stages[0].kernels.capturable and len(stages) == 1 and not stages[0].streams
        self.cache_bytes_per_token = self.config.n_layers * one_pass.scratch_per_token
        self.activation_bytes_per_token = one_pass.activation_per_token

    @property
    def kernels(self) -> PlainKernels:
        return self.stages[0].kernels

    def allocate_cache(self, scratch_slots: int, cache_slots: int) -> None:
        for stage in self.stages:
            stage.allocate_cache(scratch_slots, cache_slots)

    def copy_cache(self, source: int, target: int, length: int) -> None:
        for stage in self.stages:
            stage.kv_cache.copy(source, target, length)

    def allocate_window_cache(self, scratch_slots: int, cache_slots: int) -> None:
        for stage in self.stages:
            stage.allocate_window_cache(scratch_slots, cache_slots)

    def copy_window_cache(self, source: int, target: int, length: int) -> None:
        for stage in self.stages:
            stage.window_cache.copy(source, target, length)

    @contextmanager
    def abridged(self) -> Iterator[None]:
        """Run only two layers on each GPU, so that warm-up compiles every kernel without CPU stages or transfers."""
        stages = self.stages
        self.stages = [stage for stage in stages if stage.device.type == "cuda"] or stages
        for stage in stages:
            stage.depth = min(stage.depth, 2)
        try:
            yield
        finally:
            self.stages = stages
            for stage in stages:
                stage.depth = len(stage.blocks)

    def _tie_head(self) -> None:
        if self.config.tied_head:
            self.head.weight = self.wte.weight
