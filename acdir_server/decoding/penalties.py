"""Repetition, frequency and presence penalties, over the tokens that are committed when a pass begins.

All rows of a pass are penalised together, so the number of kernels does not grow with the batch.
"""

from typing import Generic, TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.algorithms.generation import GenerationAlgorithm
from acdir_server.decoding.rows import Array, LogitRows

_FACTORS = (1e-6, 1e6)  # A factor beyond these changes no more ranks, and could overflow.
_LARGEST_LOGIT = 60_000.0  # It fits in float16.


class PenaltyInputs(TypedDict, Generic[Array]):
    # [sequences, width]: the tokens that each penalised sequence has seen. Padding repeats a sequence's own entries.
    seen_ids: Array
    seen_counts: Array  # In the reply.
    seen_in_prompt: Array
    # [rows]. A row without penalties has neutral values.
    seen_by: Array  # An index into the three tables.
    own_token: Array  # The token that an edit would replace, which does not count against its position; else -1.
    repetition: Array
    frequency: Array
    presence: Array


def penalty_inputs(rows: LogitRows) -> PenaltyInputs[np.ndarray]:
    count, tables = len(rows.owner), list[tuple[np.ndarray, ...]]()
    seen_by, own_token = np.zeros(count, np.int64), np.full(count, -1, np.int64)
    repetition, frequency, presence = np.ones(count), np.zeros(count), np.zeros(count)
    for owner, sequence in enumerate(rows.sequences):
        if (settings := sequence.settings).has_penalties:
            algorithm, own = cast(GenerationAlgorithm, sequence), rows.writing_rows(owner)
            positions, seen_by[own] = rows.position[own], len(tables)
            tables.append(_seen_tokens(algorithm))
            own_token[own] = np.where(algorithm.canvas.decided[positions], algorithm.canvas.tokens[positions], -1)
            repetition[own] = np.clip(settings.repetition_penalty, *_FACTORS)
            frequency[own], presence[own] = settings.frequency_penalty, settings.presence_penalty
    width = max(len(ids) for ids, _, _ in tables)
    ids, counts, in_prompt = (np.stack([np.resize(each, width) for each in part]) for part in zip(*tables, strict=True))
    return PenaltyInputs[np.ndarray](
        seen_ids=ids,
        seen_counts=counts,
        seen_in_prompt=in_prompt,
        seen_by=seen_by,
        own_token=own_token,
        repetition=repetition,
        frequency=frequency,
        presence=presence,
    )


def penalize(logits: Tensor, given: PenaltyInputs[Tensor], part: slice) -> None:
    """Apply the penalties in place, in vLLM's order. `logits` holds the rows `part`."""
    table, factor = given["seen_by"][part], given["repetition"][part, None]
    ids = given["seen_ids"][table]
    counts = given["seen_counts"][table] - (ids == given["own_token"][part, None]).float()
    in_reply, before = counts > 0, logits.gather(1, ids).float()
    scaled = torch.where(before > 0, before / factor, before * factor).clamp_(-_LARGEST_LOGIT, _LARGEST_LOGIT)
    is_scaled = (in_reply | given["seen_in_prompt"][table]) & (factor != 1) & before.isfinite()
    lowered = given["frequency"][part, None] * counts + given["presence"][part, None]
    after = torch.where(is_scaled, scaled, before) - lowered * in_reply
    logits.scatter_(1, ids, after.to(logits.dtype))


def _seen_tokens(algorithm: GenerationAlgorithm) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the ids that may be penalised, their counts in the reply, and whether the prompt has each."""
    canvas, settings, special = algorithm.canvas, algorithm.settings, algorithm.context.special
    written, prompt = canvas.tokens[canvas.decided], canvas.sequence[:0]
    if settings.repetition_penalty != 1:
        prompt = np.delete(canvas.sequence, slice(algorithm.offset, algorithm.offset + len(canvas)))
    if settings.algorithm != "autoregressive":  # End tokens pad a canvas, so they must be free to repeat.
        written, prompt = (each[~np.isin(each, (special.mask, *special.ends))] for each in (written, prompt))
    # The id 0 is not counted. It keeps the table from being empty.
    ids, places = np.unique(np.concatenate((written, prompt, [0])), return_inverse=True)
    counts = np.bincount(places[: len(written)], minlength=len(ids))
    in_prompt = np.bincount(places[len(written) : -1], minlength=len(ids)) > 0
    return ids.astype(np.int64), counts.astype(np.float32), in_prompt
