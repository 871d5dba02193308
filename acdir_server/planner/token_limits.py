"""Turns `allowed_token_ids` and `bad_words` into `TokenLimits`, or refuses them if they could leave no token."""

import numpy as np

from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import RequestError
from acdir_server.jobs import TokenLimits
from acdir_server.settings import RequestSettings
from acdir_server.text.banned_words import BannedWords

_SAFE_TOKENS_KEPT = 1024  # More than all tries together can ban at one position.


def token_limits(config: EngineConfig, settings: RequestSettings, has_canvas: bool) -> TokenLimits | None:
    listed = settings.allowed_token_ids
    if not (listed or settings.bad_words):
        return None
    size, in_order = config.card.vocab_size, settings.in_order
    ends = set(() if settings.ignore_eos else config.special.ends)
    allowed = np.full(size + -size % 32, False)
    allowed[list(listed) if listed else slice(size)] = True
    if not in_order and allowed[list(ends)].any():  # A model may end its turn with one, and pad with another.
        allowed[list(ends)] = True
    words = BannedWords(settings.bad_words, config.tokenizer, size) if settings.bad_words else None
    if words:
        allowed[list(words.always)] = False

    unsafe = {config.special.mask, *([config.special.eos] if settings.logits_eos_inf else [])}
    if words:
        unsafe |= words.at_risk(in_order) - ends
    if settings.min_tokens or has_canvas:  # A hole before given text holds no end token.
        named = config.tokenizer.special_ids & set(map(config.tokenizer.token_id, settings.stop))
        unsafe |= {*ends, *settings.stop_token_ids, *named}
    safe = np.setdiff1d(np.flatnonzero(allowed), [token for token in unsafe if token is not None])
    if not len(safe):
        raise RequestError(
            "A position could be left without any token: each allowed one is the mask, may complete one of bad_words, "
            "or is ruled out by min_tokens, logits_eos_inf or a canvas. Allow another token, or ban fewer words.",
            "allowed_token_ids" if listed else "bad_words",
        )
    bits = np.packbits(allowed, bitorder="little").view(np.int32)
    return TokenLimits(bits, frozenset(safe[:_SAFE_TOKENS_KEPT].tolist()), words)
