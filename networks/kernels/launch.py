"""Launch options for the Triton kernels."""

import functools

import torch
import triton


def row_launch(width: int) -> dict[str, int]:
    """For a kernel that holds a whole row."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


def pipeline_stages(device: torch.device, wanted: int) -> int:
    """Each stage holds its tiles in shared memory. A100 and Hopper have room for all; RTX cards and AMD's for two."""
    return wanted if shared_memory_bytes(device) >= 160 * 1024 else min(wanted, 2)


@functools.cache
def shared_memory_bytes(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter.
        return 0
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
