"""Groups a pass's checks, judgements and gates, so that each rule runs once for each kind and width."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from torch import Tensor

from acdir_server.decoding.algorithms.base import Method
from acdir_server.decoding.algorithms.masked_diffusion import MaskedDiffusion
from acdir_server.decoding.checks import DEVICE_PICKS, CheckGroup, JudgeGroup
from acdir_server.decoding.gate import GateGroup
from acdir_server.decoding.remask import Rule
from acdir_server.decoding.rows import LogitRows

_WIDE = 128


def group_checks(
    rows: LogitRows, rules: Mapping[str, Rule], widths: Sequence[int], embed: Callable[[Tensor], Tensor]
) -> list[CheckGroup]:
    """Padding changes rounding, so `widths` fixes each window's padded width.

    Without `widths`, a group is padded to its widest window, and only very wide windows are grouped apart.
    """

    def size_class(width: int) -> int:
        if not widths:
            return (width // _WIDE).bit_length()
        return next((each for each in widths if each >= width), width + -width % _WIDE)

    members: dict[tuple[type[CheckGroup], Method, int], dict[int, int]] = defaultdict(dict)

    def add(kind: type[CheckGroup], method: Method, index: int, width: int) -> None:
        members[kind, method, size_class(width)][index] = width

    for index, (sequence, request) in enumerate(zip(rows.sequences, rows.requests, strict=True)):
        context = sequence.context
        if request.visible:
            add(CheckGroup, context.rule, index, len(request.visible))
        if request.judged and context.judge:
            add(JudgeGroup, context.judge, index, len(request.judged))
        if request.open and context.gate:
            block = cast(MaskedDiffusion, sequence).block
            add(GateGroup, context.gate, index, block.stop - block.start)
    return [
        kind(method, rules[method.name], rows, list(own), size if widths else max(DEVICE_PICKS, *own.values()), embed)
        for (kind, method, size), own in members.items()
    ]
