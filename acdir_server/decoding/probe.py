"""Recovers the actor's own probability of a token that was chosen under a restriction: a grammar or a ban.

A restricted row is normalised among the allowed tokens. So the pass gets two more rows at that position, one with the
restriction and one without. Both give the probability of the same allowed token, and the ratio is the allowed mass.
Under a bias, a penalty or a token limit, the judge instead gets a second softmax of the unedited logits.
"""

import math

import numpy as np

from acdir_server.decoding.algorithms.base import Commit, LogitsRequest, Probe

PROBE_ROWS = 2
# A token is the actor's own choice if a restriction left at least this share of the probability at its position.
MIN_ALLOWED_MASS = 0.9
_UNDERFLOW = 1e-36  # A smaller probability loses its digits in float32.
_LEAST_REMAINDER = 1e-6  # Float32 cannot tell a smaller `1 - probability` from 0.


def restrict(request: LogitsRequest, position: int, allowed: np.ndarray, probed: bool = True) -> LogitsRequest:
    """Return the request with `allowed` as its only restriction, at this position."""
    request = request._replace(restricted=range(position, position + 1), allowed=allowed)
    if not probed:
        return request
    word = int(np.argmax(allowed != 0))
    token = 32 * word + int(np.unpackbits(allowed[word : word + 1].view(np.uint8), bitorder="little").argmax())
    return request._replace(asked=np.vstack((request.asked, [(0, position, token)] * PROBE_ROWS)), is_probed=True)


def read_probe(free: Commit, restricted_probability: float, free_probability: float) -> Probe:
    """After an underflow the allowed mass is only bounded, by what the unrestricted choice leaves."""
    if free_probability > _UNDERFLOW:
        return Probe(free, min(math.log(free_probability / max(restricted_probability, _UNDERFLOW)), 0.0))
    return Probe(free, math.log(max(1 - math.exp(free.logprob), _LEAST_REMAINDER)))


def allowed_logprob(commit: Commit, probe: Probe) -> float:
    """Return the log of the allowed mass. A token that both rows chose gives it without any underflow."""
    return probe.free.logprob - commit.logprob if commit.token == probe.free.token else probe.allowed_logprob


def with_own_probability(commit: Commit, probe: Probe) -> Commit:
    """Return the commit with the probabilities that the actor gave before the restriction."""
    shift = allowed_logprob(commit, probe)
    top = [(token, logprob + shift) for token, logprob in commit.top]
    # Processed log-probabilities describe the draw under its restriction, so they are not shifted.
    top = top if commit.processed_logprob is None else commit.top
    return commit._replace(confidence=commit.confidence * math.exp(shift), logprob=commit.logprob + shift, top=top)
