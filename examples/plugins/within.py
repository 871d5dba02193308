"""A scorer: the reply's last number is right if it lies within a tolerance of a reference.

acdir eval --task demo --limit 20 --plugins examples/plugins/within.py --scorer within \
  --plugin_options '{"tolerance": 0.05}' --output results/within
"""

import math
import re

from acdir_server.metrics.scorers import Score
from pydantic import BaseModel, Field


class Options(BaseModel):
    tolerance: float = Field(0.01, ge=0, description="Relative to the larger of the two numbers.")


def score(reply: str, references: list[str], options: Options) -> Score:
    """A bool or a number from 0 to 1 would do too. `extracted` shows in reports, and majority votes count it."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", reply.replace(",", ""))
    if not numbers:
        return Score(0.0)
    is_close = any(math.isclose(float(numbers[-1]), float(text), rel_tol=options.tolerance) for text in references)
    return Score(float(is_close), extracted=numbers[-1])
