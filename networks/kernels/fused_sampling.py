"""Sampling with Triton kernels, which can be captured in a CUDA graph."""

import torch
import triton
from torch import Tensor

from .sampling import DISTRIBUTION_SIZE, Draw, PlainSampling
from .triton_choose import choose_kernel, distribution_kernel, restrict_kernel, sampling_floor_kernel
from .triton_tempered import cap_kernel, draw_tempered_kernel, tempered_softmax_kernel


def _logits_launch(vocabulary: int, per_thread: int = 8) -> dict[str, int]:
    block = min(triton.next_power_of_2(vocabulary), 512 * per_thread)
    return {"VOCABULARY": vocabulary, "BLOCK": block, "num_warps": max(block // (32 * per_thread), 1)}


class FusedSampling(PlainSampling):
    logits_at_once = 2**27

    def restrict(self, logits: Tensor, places: Tensor, allowed: Tensor) -> None:
        restrict_kernel[(len(logits),)](logits, places, allowed, allowed.shape[1], **_logits_launch(logits.shape[1]))

    def sampling_floor(self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, mask_id: int) -> Tensor:
        rows, vocabulary = logits.shape
        floors = torch.empty_like(temperature)
        bits = 16 if logits.dtype == torch.bfloat16 else 32
        launch = _logits_launch(vocabulary)
        sampling_floor_kernel[(rows,)](logits, temperature, top_k, top_p, floors, mask_id, BITS=bits, **launch)
        return floors

    def choose(self, logits: Tensor, draw: Draw) -> Tensor:
        rows, vocabulary = logits.shape
        out = logits.new_empty(rows, 4, dtype=torch.float32)
        end_ids = [*set(draw.deferred_ids), -1, -1, -1, -1][:4]
        choose_kernel[(rows,)](
            *(logits, draw.temperature, draw.key, draw.floor, draw.ends_last, draw.current, out),
            *(draw.mask_id, *end_ids),
            **_logits_launch(vocabulary),
        )
        return out

    def distribution(self, logits: Tensor, draw: Draw, chosen: Tensor) -> Tensor:
        rows, vocabulary = logits.shape
        out = logits.new_empty(rows, DISTRIBUTION_SIZE, dtype=torch.float32)
        inputs = (logits, draw.temperature, draw.floor, chosen, draw.current)
        distribution_kernel[(rows,)](*inputs, out, draw.mask_id, **_logits_launch(vocabulary))
        return out

    def cap_logits(self, logits: Tensor, cap: float) -> Tensor:
        out, launch = torch.empty_like(logits, dtype=torch.float32), _logits_launch(logits.shape[1])
        cap_kernel[triton.cdiv(logits.shape[1], launch["BLOCK"]), len(logits)](logits, out, float(cap), **launch)
        return out

    def draw_tempered(self, logits: Tensor, temperature: Tensor, key: Tensor) -> Tensor:
        out = logits.new_empty(len(logits), 5)
        draw_tempered_kernel[(len(logits),)](logits, temperature, key, out, **_logits_launch(logits.shape[1], 4))
        return out

    def tempered_softmax(self, logits: Tensor, temperature: Tensor, drawn: Tensor, dtype: torch.dtype) -> Tensor:
        out, launch = torch.empty_like(logits, dtype=dtype), _logits_launch(logits.shape[1])
        grid = triton.cdiv(logits.shape[1], launch["BLOCK"]), len(logits)
        tempered_softmax_kernel[grid](logits, temperature, drawn, out, **launch)
        return out
