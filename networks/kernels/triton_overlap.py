"""Lets a kernel start while the one before it ends, by Hopper's programmatic dependent launch.

A small pass is hundreds of kernels of a few microseconds each, so their launches and first reads add up. A kernel that
is launched with `launch.overlapped` must call `await_inputs` before it writes anything, or reads what a kernel of the
same pass wrote. Until then it may prefetch, and read the batch's tables.
"""

import triton
import triton.language as tl


@triton.jit
def await_inputs(SM90: tl.constexpr):
    """Wait until all earlier kernels have finished, and let the next one start."""
    if SM90:
        asm: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0"
        tl.inline_asm_elementwise(asm, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch(start, count, LINES: tl.constexpr, SM90: tl.constexpr):
    """Bring at most `LINES` cache lines of the `count` elements from `start` into L2. `start` may be a column."""
    if SM90:
        places = tl.arange(0, LINES) * (1024 // start.dtype.element_ty.primitive_bitwidth)
        lines = start + tl.minimum(places, count - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_once(start, count, LINES: tl.constexpr, SM90: tl.constexpr):
    """`prefetch` what all programs along the grid's first axis read. If each did, they would queue for the lines."""
    if SM90 and tl.program_id(0) == 0:
        prefetch(start, count, LINES, SM90)
