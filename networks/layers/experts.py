"""The routed experts of one layer. The kernels' `add_experts` runs them."""

import torch
from torch import nn

from ..transformer_config import ExpertsConfig


class ExpertMatrices(nn.Module):
    def __init__(self, config: ExpertsConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.gate_up = nn.Parameter(torch.randn(config.count, 2 * config.width, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(config.count, width, config.width) / config.width**0.5)


class Experts(ExpertMatrices):
    """The matrices with the router that `ExpertsConfig` describes."""

    def __init__(self, config: ExpertsConfig, width: int) -> None:
        router = torch.randn(config.count, width) / width**0.5
        super().__init__(config, width)
        self.router = nn.Parameter(router)
        # The router bias affects expert choice but not routing weights, and stays float32 in a model of any dtype.
        self.bias = nn.Parameter(torch.zeros(config.count), requires_grad=False)
