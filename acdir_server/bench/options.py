"""The flags of `acdir bench`, beside those of the model."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from acdir_server.settings import Length

SHAPES = Path(__file__).parent / "shapes"
Shape = Literal[
    "llada-8b",
    "dream-7b",
    "sdar-8b",
    "llada2-mini",
    "diffusiongemma-26b",
    "diffusiongemma-26b-all-experts",
    "nemotron-8b",
]


class BenchOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    shape: Shape | None = Field(
        None, description="A model's shape, with random weights. Default: `llada-8b` on a GPU, without `ckpt_path`."
    )
    cases: list[str] | None = Field(
        None, description="Names or patterns such as `dual*`. Default: the main cases on a GPU, `demo` on a CPU."
    )
    data: Path | None = Field(None, description="Questions for the `gsm8k` and `traffic` cases. Default: GSM8K's.")
    prompt_tokens: Length = Field(256, description="The prompt of the standard workload; `gen_length` is its canvas.")
    output: Path | None = Field(None, description="The JSON file to write. Default: bench.json, and none for `ab`.")
    plot: Path | None = Field(None, description="An image to draw throughput against latency in.")
    ab: list[str] | None = Field(
        None,
        min_length=2,
        max_length=2,
        description="Compare two server URLs, or two settings such as 'llada_fast_mode=dual_cache steps=128'.",
    )
    clients: Length = Field(1, description="For `ab`: requests at once.")
    pairs: int = Field(5, ge=2, description="For `ab`: how often each side runs.")
