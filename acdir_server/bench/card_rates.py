"""Measures a GPU's memory bandwidth and its peak arithmetic, with torch's own kernels."""

import math
from collections.abc import Callable
from functools import partial

import torch

from acdir_server.metrics.physical_limit import CardRates

_READ_BYTES = 2**30  # Far more than any cache holds.
_SIDE = 8192
_CALLS, _ROUNDS = 5, 4


def measure_card(device: torch.device, dtype: torch.dtype) -> CardRates:
    with torch.cuda.device(device):
        memory = torch.randn(_READ_BYTES // 4, device=device)
        bandwidth = _READ_BYTES / _seconds(memory.sum)
        bandwidth = max(bandwidth, 2 * _READ_BYTES / _seconds(partial(torch.empty_like(memory).copy_, memory)))
        left, right = memory[: 2 * _SIDE**2].view(2, _SIDE, _SIDE)
        wide = _seconds(partial(torch.mm, left.to(dtype), right.to(dtype).T))
        narrow = _seconds(partial(torch._int_mm, (30 * left).to(torch.int8), (30 * right).to(torch.int8).T))
        if torch.cuda.get_device_capability() >= (8, 9):  # FP8 has int8's peak, and cuBLAS comes nearer to it.
            one, fp8 = memory.new_ones(()), torch.float8_e4m3fn
            factors = (left.to(fp8), right.to(fp8).T, one, one)
            in_fp8 = partial(torch._scaled_mm, *factors, out_dtype=torch.bfloat16, use_fast_accum=True)
            narrow = min(narrow, _seconds(in_fp8))
    return CardRates(bandwidth, 2 * _SIDE**3 / wide, 2 * _SIDE**3 / narrow)


def _seconds(work: Callable[[], object]) -> float:
    """Return the time of a call in the fastest round."""
    start, stop, best = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), math.inf
    for _ in range(_ROUNDS):
        work()  # This untimed call keeps the GPU busy while the timed calls are queued.
        start.record()
        for _ in range(_CALLS):
            work()
        stop.record()
        stop.synchronize()
        best = min(best, start.elapsed_time(stop) / 1000 / _CALLS)
    return best
