"""Where the public benchmarks lie on the Hugging Face hub. Only their data files are fetched."""

from dataclasses import dataclass
from pathlib import Path

from .records import DataError

_MATH_SUBJECTS = (
    *("algebra", "counting_and_probability", "geometry", "intermediate_algebra"),
    *("number_theory", "prealgebra", "precalculus"),
)


@dataclass(frozen=True)
class PublicSet:
    repository: str
    files: tuple[str, ...]

    def fetch(self) -> list[Path]:
        """The files, from the hub's local cache where the hub cannot be reached."""
        from huggingface_hub import hf_hub_download  # Slow to import.

        try:
            return [Path(hf_hub_download(self.repository, name, repo_type="dataset")) for name in self.files]
        except Exception as error:  # The hub client raises its HTTP library's errors too.
            cause = next(iter(str(error).splitlines()), type(error).__name__)
            raise DataError(
                f"The hub did not supply the data set {self.repository} ({cause}). "
                "Check the network and HF_ENDPOINT, or give a copy with --data."
            ) from error


PUBLIC_SETS = {
    "gsm8k": PublicSet("openai/gsm8k", ("main/test-00000-of-00001.parquet",)),
    "math500": PublicSet("HuggingFaceH4/MATH-500", ("test.jsonl",)),
    "math": PublicSet(
        "EleutherAI/hendrycks_math", tuple(f"{subject}/test-00000-of-00001.parquet" for subject in _MATH_SUBJECTS)
    ),
    "aime2025": PublicSet("math-ai/aime25", ("test.jsonl",)),
}
