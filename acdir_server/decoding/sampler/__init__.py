"""What a sampler plug-in works with. A sampler is a generator, `decode(canvas)`, and each `yield` is one pass."""

from collections.abc import Generator, Sequence
from typing import Any

from acdir_server.decoding.sampler.canvas import SamplerCanvas
from acdir_server.decoding.sampler.queries import Predict, Predictions, Query, Shadow

Passes = Generator[Query | Sequence[Query], Any, None]  # Sent one `Predictions` for each query.

__all__ = ["Passes", "Predict", "Predictions", "SamplerCanvas", "Shadow"]
