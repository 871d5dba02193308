"""What ends a reply."""

import functools

import numpy as np

from acdir_server.jobs import Job
from acdir_server.text.special_ids import SpecialIds
from acdir_server.text.tokenizer import Tokenizer


def endings(job: Job, special: SpecialIds, tokenizer: Tokenizer) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The end tokens and the stop strings. A special token has no text, so as a stop it counts by its id."""
    settings = job.settings
    named = [token for token in map(tokenizer.token_id, settings.stop) if token in tokenizer.special_ids]
    ends = (*(() if settings.ignore_eos else special.ends), *settings.stop_token_ids, *named)
    stops = () if job.grammar else (*settings.stop, *job.prompt.stops)
    return tuple(token for token in dict.fromkeys(ends) if token is not None), stops


@functools.lru_cache(maxsize=64)
def all_tokens_but(excluded: tuple[int, ...], vocab_size: int) -> np.ndarray:
    """As `LogitsRequest.allowed` takes them."""
    bits = np.ones(vocab_size + -vocab_size % 32, bool)
    bits[list(excluded)] = False
    return np.packbits(bits, bitorder="little").view(np.int32)
