"""What all algorithms that write a reply share: a canvas, its text, and the tokens that end it."""

import functools
from abc import abstractmethod
from collections.abc import Collection
from typing import Any

import numpy as np

from acdir_server.decoding.algorithms.base import DecodingAlgorithm, DecodingContext, LogitsRequest
from acdir_server.decoding.canvas import Canvas
from acdir_server.jobs import Job, JudgedAnswer
from acdir_server.text.detokenizer import Detokenizer


class GenerationAlgorithm(DecodingAlgorithm):
    def __init__(self, job: Job, context: DecodingContext, length: int, filler: int) -> None:
        super().__init__(job, context)
        self.canvas = Canvas(job.prompt, length, filler)
        self.max_length = len(self.canvas.sequence)
        self.detokenizer = self._new_detokenizer()

    @property
    @abstractmethod
    def final_tokens(self) -> int:
        """How many of the first tokens can no longer change, and so may be streamed."""

    @property
    def canvas_ids(self) -> list[int]:
        return self.canvas.tokens.tolist()

    @property
    def rank_score(self) -> float:
        """The judge's score of the returned answer, which orders the candidates of `best_of`."""
        return 0.0

    def fills(self) -> list[str] | None:
        """Return the text of each hole of a job's given `canvas`."""
        return None

    def judged_answer(self) -> JudgedAnswer | None:
        """Return the scores of a job's given `answer`, once it has been judged."""
        return None

    def stats(self) -> dict[str, Any]:
        """Return the algorithm's own keys of the stats row."""
        return {"generated_tokens": len(self.canvas.commits), "tries": int(self.passes > 0)}

    def trace_layout(self) -> dict[str, int]:
        """Return what a client needs to draw the canvas. Unless an algorithm has blocks, each token is one."""
        return {"length": len(self.canvas), "block_length": 1}

    def _new_detokenizer(self) -> Detokenizer:
        """A special token has no text, so as a stop string it counts by its id."""
        job, settings, tokenizer = self.job, self.job.settings, self.context.tokenizer
        has_free_text = not (settings.structured_outputs or job.reply_format.must_call)
        asked = settings.stop if has_free_text else ()
        named = [token for token in map(tokenizer.token_id, asked) if token in tokenizer.special_ids]
        ends = (*(() if settings.ignore_eos else self.context.special.ends), *settings.stop_token_ids, *named)
        end_ids = tuple(token for token in dict.fromkeys(ends) if token is not None)
        stops = (*asked, *job.prompt.stops) if has_free_text else ()
        limit = min(settings.max_tokens or settings.gen_length, settings.gen_length, len(self.canvas))
        return Detokenizer(
            tokenizer, end_ids, stops, limit, job.prompt.ids, settings.min_tokens, job.reply_format.markers
        )

    def _with_min_tokens(self, request: LogitsRequest) -> LogitsRequest:
        """Return the request with end tokens ruled out before `min_tokens`."""
        if not (self.settings.min_tokens and self.detokenizer.end_ids):
            return request
        allowed = _all_tokens_but(tuple(self.detokenizer.end_ids), self.context.card.vocab_size)
        return request._replace(restricted=range(self.settings.min_tokens), allowed=allowed)


def without_tokens(allowed: np.ndarray | None, excluded: Collection[int], vocab_size: int) -> np.ndarray:
    """Return a `LogitsRequest`'s `allowed` bits without these tokens. None allows every token."""
    rest = _all_tokens_but(tuple(excluded), vocab_size)
    return rest if allowed is None else allowed[: len(rest)] & rest


@functools.lru_cache(maxsize=64)
def _all_tokens_but(excluded: tuple[int, ...], vocab_size: int) -> np.ndarray:
    bits = np.ones(vocab_size + -vocab_size % 32, bool)
    bits[list(excluded)] = False
    return np.packbits(bits, bitorder="little").view(np.int32)
