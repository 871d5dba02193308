"""Launch options for the Triton kernels."""

import functools
import math
from typing import NamedTuple

import torch
import triton


class Tile(NamedTuple):
    """One program's part of a matrix product."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def launch(self, inputs: torch.Tensor) -> dict[str, int]:
        depth = math.gcd(self.depth, inputs.shape[1])
        fitting = shared_memory_bytes(inputs.device) // ((self.rows + self.columns) * depth * inputs.element_size())
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": depth}
        return sizes | {"num_warps": self.warps, "num_stages": max(min(self.stages, fitting), 2)}


def row_launch(width: int) -> dict[str, int]:
    """Return the launch options for a kernel whose programs each process a whole row."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


def pipeline_stages(device: torch.device, wanted: int) -> int:
    """Return `num_stages`, limited by shared memory. A100 and Hopper fit all stages; RTX and AMD cards fit two."""
    return wanted if shared_memory_bytes(device) >= 160 * 1024 else min(wanted, 2)


@functools.cache
def shared_memory_bytes(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter.
        return 0
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
