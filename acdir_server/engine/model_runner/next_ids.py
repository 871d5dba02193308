"""Writes the next pass's ids on the device, from this pass's decisions. Nothing here waits for the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.checks import CheckGroup
from acdir_server.decoding.gate import GateGroup
from acdir_server.decoding.rows import LogitRows
from acdir_server.decoding.unmask import COMMITTED, PRIORITY, TOKEN
from acdir_server.engine.model_runner.upload import upload


class Decisions(NamedTuple):
    choices: Tensor  # From `unmask`.
    groups: list[CheckGroup]
    answers: list[Tensor]  # From each group's `judge`.


def write_commits(ids: Tensor, places: np.ndarray, rows: LogitRows, decisions: Decisions) -> None:
    """`places` has the index in `ids` of each logit row."""
    is_committed, tokens, _ = _by_place(ids, places, rows, decisions)
    torch.where(is_committed, tokens, ids, out=ids)


def write_drafts(ids: Tensor, places: np.ndarray, rows: LogitRows, decisions: Decisions, share: int) -> None:
    """Do what `Draft.is_accepted` and `propose_drafts` will. `ids` has the request's row, then each draft's."""
    committed, tokens, priority = (each.view_as(ids) for each in _by_place(ids.flatten(), places, rows, decisions))
    stepped = torch.where(committed, tokens, ids)
    last = (stepped[:-1] == ids[1:]).all(1).cumprod(0).sum(0, keepdim=True)
    priority = priority.masked_fill(committed, -torch.inf)[last]
    ranks = priority.argsort(descending=True, stable=True).argsort().masked_fill_(priority.isneginf(), ids.numel())
    shares = torch.arange(0, len(ids) * share, share, device=ids.device)[:, None]
    torch.where(ranks < shares, tokens[last], stepped[last], out=ids)


def write_draws(ids: Tensor, tokens: Tensor, entropy: Tensor, bound: float) -> None:
    """Do what `Renoise` will: `ids` has the next step's noise, and keeps the samples within the entropy bound."""
    rising, order = entropy.double().sort(stable=True)
    is_accepted = torch.empty_like(ids, dtype=torch.bool).scatter_(0, order, rising.cumsum(0) - rising <= bound)
    torch.where(is_accepted, tokens.int(), ids, out=ids)


def _by_place(ids: Tensor, places: np.ndarray, rows: LogitRows, decisions: Decisions) -> tuple[Tensor, Tensor, Tensor]:
    """Return, for each of `ids`, whether it is committed, its candidate, and its priority (-inf without one)."""
    # `most` is an upper bound on each value. It is -inf, so no commit, for the ids that no row writes.
    source, most = np.zeros(len(ids), np.int64), np.full((len(ids), PRIORITY + 1), np.inf)
    writing = np.flatnonzero(rows.is_open | rows.is_refill)
    most[:, [COMMITTED, PRIORITY]] = -np.inf
    source[places[writing]], most[places[writing]] = writing, np.inf
    most[:, TOKEN] = rows.sequences[0].context.card.vocab_size - 1
    given, choices = upload(ids.device, source=source, most=most), decisions.choices[:, : PRIORITY + 1]
    for group, answers in zip(decisions.groups, decisions.answers, strict=True):
        if isinstance(group, GateGroup):
            choices = _after_gate(choices, group, answers)
    # A row with NaN logits fails later, and needs a valid id until then.
    own = choices.index_select(0, given["source"]).fmin(given["most"])
    return own[:, COMMITTED] > 0, own[:, TOKEN].int(), own[:, PRIORITY]


def _after_gate(choices: Tensor, group: GateGroup, scores: Tensor) -> Tensor:
    """Return `choices` with the usual commits of `GateGroup.deliver`: the best, and all above the threshold."""
    thresholds = np.array([[sequence.settings.confidence_threshold] for sequence in group.sequences])
    cells = np.flatnonzero(group.is_open)
    given = upload(scores.device, is_open=group.is_open, thresholds=thresholds, cells=cells, rows=group.row.flat[cells])
    scores = scores * given["is_open"]
    committed = scores >= scores.amax(1, keepdim=True).minimum(given["thresholds"])
    choices = choices.clone()
    choices[:, COMMITTED].index_copy_(0, given["rows"], committed.take(given["cells"]).float())
    return choices
