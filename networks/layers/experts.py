"""The routed experts of one layer. The kernels' `add_experts` runs them."""

import torch
from torch import nn

from ..transformer_config import ExpertsConfig


class Experts(nn.Module):
    def __init__(self, config: ExpertsConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.router = nn.Parameter(torch.randn(config.count, width) / width**0.5)
        # The router bias affects expert choice but not routing weights, and stays float32 in a model of any dtype.
        self.bias = nn.Parameter(torch.zeros(config.count), requires_grad=False)
        self.gate_up = nn.Parameter(torch.randn(config.count, 2 * config.width, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(config.count, width, config.width) / config.width**0.5)
