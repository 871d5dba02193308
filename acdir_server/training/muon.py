"""Muon (Jordan et al., 2024): momentum, with each matrix's update made nearly orthogonal.

torch.optim.Muon is newer than the oldest supported PyTorch, and its loop over matrices takes longer than the backward
pass at the demo's size. This version batches all matrices of the same shape.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return [count, rows, columns] matrices with singular values near 1, by Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    wide = (matrices.mT if tall else matrices).to(torch.bfloat16 if matrices.is_cuda else torch.float32)
    wide = wide / (wide.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return (wide.mT if tall else wide).to(matrices.dtype)


class Muon:
    def __init__(self, matrices: Iterable[Tensor], momentum: float = 0.95, weight_decay: float = 0.1) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        self.groups = [(group, torch.zeros_like(torch.stack(group).detach())) for group in by_shape.values()]
        self.momentum, self.weight_decay = momentum, weight_decay

    @torch.no_grad()
    def step(self, learning_rate: float | Tensor) -> None:
        """Update the matrices. Under a CUDA graph, `learning_rate` must be a tensor."""
        for group, velocity in self.groups:
            gradient = torch.stack([matrix.grad for matrix in group if matrix.grad is not None])
            velocity.lerp_(gradient, 1 - self.momentum)
            update = orthogonalize(gradient.lerp_(velocity, self.momentum))
            scale = 0.2 * max(group[0].shape) ** 0.5  # Matches AdamW's update size, so both share a learning rate.
            change = torch.stack(group).mul_(self.weight_decay).add_(update, alpha=scale).mul_(learning_rate)
            torch._foreach_sub_(group, change.unbind())
