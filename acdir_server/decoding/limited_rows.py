"""The token masks of one pass for `allowed_token_ids` and `bad_words`, in the form that `kernels.restrict` takes."""

from typing import cast

import numpy as np

from acdir_server.decoding.algorithms.generation import GenerationAlgorithm, without_tokens
from acdir_server.decoding.rows import LogitRows
from acdir_server.decoding.word_bans import banned_at


def limit_masks(rows: LogitRows) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's index into the bitmasks, and the bitmasks. Index 0 leaves a row unrestricted."""
    indices, vocab_size = np.zeros(len(rows.owner), np.int32), rows.sequences[0].context.card.vocab_size
    masks = [np.zeros(-(-vocab_size // 32), np.int32)]
    for owner, sequence in enumerate(rows.sequences):
        if not (limits := sequence.job.token_limits):
            continue
        own = rows.writing_rows(owner)
        indices[own] = len(masks)
        masks.append(limits.allowed)
        for row in own.tolist() if limits.words else ():
            if banned := banned_at(cast(GenerationAlgorithm, sequence), rows.position.item(row), {}):
                indices[row] = len(masks)
                masks.append(without_tokens(limits.allowed, banned, vocab_size))
    return indices, np.stack(masks)
