"""Rounds weights so that their errors cancel on typical inputs, as in GPTQ (Frantar et al., 2022).

With the inputs' second moments `H = R R^T` and `R` lower triangular, a row's errors `e` cost `|R^T e|^2`. So columns
are rounded from last to first, each towards the value that cancels the errors of those already rounded. Errors are
passed on only within a span of columns, which keeps the moments small and lets all spans be rounded at once.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

SPAN = 256
_TILE = 32  # Columns that take the errors of all later ones in one product.
_DAMPING = 0.05  # Of the mean second moment. Damping prevents overfitting the sample.


def error_feedback(inputs: Tensor) -> Tensor:
    """Return [spans, SPAN, SPAN]: how much of each later column's error a column takes on, for these sample rows."""
    rows = _by_span(functional.normalize(inputs.nan_to_num(0, 0, 0), dim=1))  # So that outlier rows cannot dominate.
    moments = (rows @ rows.mT).to("cpu", torch.float64)  # A GPU's solver library would cost memory.
    diagonal = moments.diagonal(dim1=1, dim2=2)
    diagonal += _DAMPING * diagonal.sum() / inputs.shape[1] + 1e-12
    factor = torch.linalg.cholesky(moments).mT
    return (factor / factor.diagonal(dim1=1, dim2=2)[..., None]).triu(1).to(inputs.device, torch.float32)


def round_with_feedback(
    weights: Tensor, steps: Tensor, feedback: Tensor, to_digits: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return the digits of [rows, width] weights. `steps` has one value for each of a row's equal groups."""
    group = weights.shape[1] // steps.shape[1]
    errors = _by_span(weights)  # A column holds its weights until it is rounded.
    steps, digits = _by_span(steps, SPAN // group, fill=1.0), torch.zeros_like(errors, dtype=torch.int8)
    for start in reversed(range(0, min(SPAN, weights.shape[1]), _TILE)):
        stop = start + _TILE
        targets = errors[:, start:stop].baddbmm(feedback[:, start:stop, stop:], errors[:, stop:])
        for column in reversed(range(start, stop)):
            own, later, step = slice(column, column + 1), slice(column + 1, stop), steps[:, column // group, None]
            target = targets[:, column - start, None].baddbmm(feedback[:, own, later], errors[:, later])
            digits[:, own] = rounded = to_digits(target.div_(step))
            errors[:, own].addcmul_(rounded, step, value=-1)
    return digits.flatten(0, 1)[: weights.shape[1]].T


def _by_span(rows: Tensor, span: int = SPAN, fill: float = 0.0) -> Tensor:
    """Return a copy as [spans, span, rows], with the last span filled up."""
    columns = rows.new_full((rows.shape[1] + -rows.shape[1] % span, len(rows)), fill)
    columns[: rows.shape[1]] = rows.T
    return columns.unflatten(0, (-1, span))
