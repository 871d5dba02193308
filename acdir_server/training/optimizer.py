"""The optimiser of a critic or a LoRA, whose state is plain tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from acdir_server.errors import GenerationError
from acdir_server.training.muon import Muon


class Optimizer:
    """Muon for `matrices`, and AdamW for the module's other parameters."""

    def __init__(self, module: nn.Module, matrices: Sequence[Tensor] = (), weight_decay: float = 0.0) -> None:
        self.module, self.muon = module, Muon(matrices, momentum=0.9)
        self.rest = [param for param in module.parameters() if not any(param is matrix for matrix in matrices)]
        self.adam = torch.optim.AdamW(
            self.rest, betas=(0.9, 0.98), weight_decay=weight_decay, fused=self.rest[0].is_cuda
        )
        for parameter in self.rest:  # Adam creates its state at the first step, too late to load a checkpoint into.
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.adam.state[parameter] = {"step": parameter.new_zeros(()), **moments}

    def step(self, learning_rate: float) -> None:
        """Clip, apply and clear the gradients."""
        nn.utils.clip_grad_norm_(self.module.parameters(), 1.0)
        self.adam.param_groups[0]["lr"] = learning_rate
        self.adam.step()
        self.muon.step(learning_rate)
        self.module.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """Return the live tensors of the module and the optimiser. Copying a checkpoint into them restores both."""
        state = {f"velocity.{index}": velocity for index, (_, velocity) in enumerate(self.muon.groups)}
        for index, parameter in enumerate(self.rest):
            state |= {f"{name}.{index}": tensor for name, tensor in self.adam.state[parameter].items()}
        weights = {f"network.{name}": tensor for name, tensor in self.module.state_dict().items()}
        return weights | {f"optimizer.{name}": tensor for name, tensor in state.items()}

    def check_finite(self) -> None:
        if not all(torch.isfinite(weight).all() for weight in self.module.parameters()):
            raise GenerationError("The trained weights are no longer finite. Start anew with a lower learning rate.")
