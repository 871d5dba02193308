"""The probe for an actor that denoises canvases. It reads whole replies as the engine's judging pass does."""

from collections.abc import Iterator

import numpy as np

from acdir_server.decoding.algorithms.renoise import judged_filler
from acdir_server.decoding.cache import Segment
from acdir_server.training.probe import Canvases, Probe


class CanvasProbe(Probe):
    """Each canvas's wanted positions must be its reply, from the first token on."""

    def _passes(self, ids: np.ndarray, picked: np.ndarray) -> Iterator[Canvases]:
        segments: list[Segment] = []
        asked: list[tuple[int, int, int]] = []
        size, filler, used = self.block_length, judged_filler(self.special.ends), 0
        for own, wanted in zip(ids, picked, strict=True):
            prompt, reply = own[: wanted.argmax()], own[wanted]
            tokens = np.concatenate((prompt[prompt >= 0], reply, np.full(-len(reply) % size, filler, np.int32)))
            offset, stop = np.count_nonzero(prompt >= 0), len(tokens)
            if segments and used + stop > self.max_tokens:
                yield Canvases(self._job, self._context, segments, np.array(asked))
                segments, asked, used = [], [], 0
            encoding = Segment(0, int(offset), int(offset), tokens, block_length=1)
            segments += [encoding, Segment(encoding.stop, stop, stop, tokens, block_length=size, denoising=True)]
            asked += [(len(segments) - 1, encoding.stop + position, 0) for position in range(len(reply))]
            used += stop
        yield Canvases(self._job, self._context, segments, np.array(asked))
