"""Launch options for the Triton kernels."""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Tile(NamedTuple):
    """One program's part of a matrix product."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    parts: int = 1  # How many programs share each sum. Only integer sums allow more than one.

    def launch(self, inputs: torch.Tensor, is_ragged: bool = False) -> dict[str, int]:
        """Unless the kernel takes a ragged last depth, the depth shrinks to a divisor of the width."""
        depth = self.depth if is_ragged else math.gcd(self.depth, inputs.shape[1])
        fitting = shared_memory_bytes(inputs.device) // ((self.rows + self.columns) * depth * inputs.element_size())
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": depth}
        stages = max(min(self.stages * min(self.depth // depth, 2), fitting), 2)
        return sizes | {"num_warps": self.warps, "num_stages": stages, **overlapped(inputs.device)}


def row_launch(width: int, device: torch.device) -> dict[str, int]:
    """Return the launch options for a kernel whose programs each process a whole row."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16), **overlapped(device)}


def pipeline_stages(device: torch.device, wanted: int) -> int:
    """Return `num_stages`, limited by shared memory. A100 and Hopper fit all stages; RTX and AMD cards fit two."""
    return wanted if shared_memory_bytes(device) >= 160 * 1024 else min(wanted, 2)


@functools.cache
def shared_memory_bytes(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter.
        return 0
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


@functools.cache
def overlapped(device: torch.device) -> dict[str, bool]:
    """Return the launch options of a kernel that takes `SM90`. See triton_overlap.py."""
    # Triton has the option since 3.4.
    if is_nvidia(device) and hasattr(tl.extra.cuda, "gdc_wait") and torch.cuda.get_device_capability(device)[0] == 9:
        return {"SM90": True, "launch_pdl": True}
    return {"SM90": False}


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None
