"""Launch options for the Triton kernels."""

import functools

import torch
import triton


def row_launch(width: int) -> dict[str, int]:
    """For a kernel that holds a whole row."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


@functools.cache
def pipeline_stages(device: torch.device, wanted: int) -> int:
    """Each stage holds its tiles in shared memory. A100 and Hopper have room for all; RTX cards and AMD's for two."""
    if device.type != "cuda":  # Triton's interpreter.
        return wanted
    shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return wanted if shared_bytes >= 160 * 1024 else min(wanted, 2)
