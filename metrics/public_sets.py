"""The locations of the public benchmarks on the Hugging Face hub. Only their data files are fetched."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase

from .choices import lettered
from .item import Item, Kind, ask, with_question
from .records import DataError, read_records

_MATH_SUBJECTS = (
    *("algebra", "counting_and_probability", "geometry", "intermediate_algebra"),
    *("number_theory", "prealgebra", "precalculus"),
)
# Each set is read at one commit, so that a score does not change when its repository does.
COMMITS = {
    "openai/gsm8k": "740312add88f781978c0658806c59bc2815b9866",
    "HuggingFaceH4/MATH-500": "6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be",
    "EleutherAI/hendrycks_math": "21a5633873b6a120296cce3e2df9d5550074f4a3",
    "math-ai/aime25": "563bb8404243c5f09de6ec262f2db674fe5bce9b",
    "cais/mmlu": "c30699e8356da336a370243923dbaf21066bb9fe",
    "allenai/ai2_arc": "210d026faf9955653af8916fad021475a3f00453",
    "Rowan/hellaswag": "218ec52e09a7e7462a5400043bb9a69a41d06b76",
    "openai/openai_humaneval": "7dce6050a7d6d172f3cc5c32aa97f52fa1a2e544",
    "google-research-datasets/mbpp": "4bb6404fdc6cacfda99d4ac4205087b89d32030c",
    "Idavidrein/gpqa": "633f5ee89ab8ad4522a9f850766b73f62147ffdd",
    "TIGER-Lab/MMLU-Pro": "b189ec765aa7ed75c8acfea42df31fdae71f97be",
    "evalplus/humanevalplus": "d32357cf319e50e9c8d8dab5ea876c72b0fd321b",
    "evalplus/mbppplus": "b2d74c91837c3f2a20c1299ae98133cbe7cfa077",
}


@dataclass(frozen=True)
class PublicSet:
    repository: str
    files: tuple[str, ...]
    size: int = 0  # Problems in the split that papers report on.
    kind: Kind = "answer"
    example_files: tuple[str, ...] = ()
    num_fewshot: int = 0  # As in the papers of LLaDA and Dream.
    first_example: int = 0
    subject_field: str | None = None
    solution_field: str | None = None
    is_gated: bool = False

    def fetch(self, examples: bool = False) -> list[Path]:
        """Return the files, from the hub's local cache where the hub cannot be reached."""
        from huggingface_hub import hf_hub_download  # Slow to import.

        names, commit = self.example_files if examples else self.files, COMMITS[self.repository]
        try:
            return [
                Path(hf_hub_download(self.repository, name, repo_type="dataset", revision=commit)) for name in names
            ]
        except Exception as error:  # The hub client raises its HTTP library's errors too.
            cause = next(iter(str(error).splitlines()), type(error).__name__)
            raise DataError(
                f"The hub did not supply the data set {self.repository} at commit {commit} ({cause}). "
                + "Accept its terms on the hub, and set HF_TOKEN. " * self.is_gated
                + "Check the network and HF_ENDPOINT, or give a copy with "
                + ("--fewshot_data, or --num_fewshot 0." if examples else "--data.")
            ) from error


EVALPLUS_TASKS = ("humaneval_plus", "mbpp_plus")
REASONING_TASKS = ("gpqa", "mmlu_pro")  # Multiple choice in which every model reasons before it names a letter.


def _split(*names: str) -> tuple[str, ...]:
    return tuple(f"{name}-00000-of-00001.parquet" for name in names)


PUBLIC_SETS = {
    "gsm8k": PublicSet("openai/gsm8k", _split("main/test"), 1319, example_files=_split("main/train")),
    "math500": PublicSet("HuggingFaceH4/MATH-500", ("test.jsonl",), 500),
    "math": PublicSet("EleutherAI/hendrycks_math", _split(*(f"{name}/test" for name in _MATH_SUBJECTS)), 5000),
    "aime2025": PublicSet("math-ai/aime25", ("test.jsonl",), 30),
    "mmlu": PublicSet("cais/mmlu", _split("all/test"), 14042, "choice", _split("all/dev"), num_fewshot=5),
    "arc_challenge": PublicSet(
        "allenai/ai2_arc", _split("ARC-Challenge/test"), 1172, "choice", _split("ARC-Challenge/train")
    ),
    # HellaSwag's test split has no labels.
    "hellaswag": PublicSet("Rowan/hellaswag", _split("data/validation"), 10042, "choice", _split("data/train")),
    "humaneval": PublicSet("openai/openai_humaneval", _split("openai_humaneval/test"), 164, "code"),
    # MBPP's authors use the tasks 2, 3 and 4 as examples.
    "mbpp": PublicSet(
        "google-research-datasets/mbpp", _split("full/test"), 500, "code", _split("full/prompt"), 3, first_example=1
    ),
    "gpqa": PublicSet(
        "Idavidrein/gpqa", ("gpqa_diamond.csv",), 198, "choice", subject_field="high_level_domain", is_gated=True
    ),
    "mmlu_pro": PublicSet(
        *("TIGER-Lab/MMLU-Pro", _split("data/test"), 12032, "choice", _split("data/validation")),
        num_fewshot=5,
        subject_field="category",
        solution_field="cot_content",
    ),
    "humaneval_plus": PublicSet("evalplus/humanevalplus", ("test.jsonl",), 164, "code"),
    "mbpp_plus": PublicSet("evalplus/mbppplus", ("data/test-00000-of-00001-d5781c9c51e02795.parquet",), 378, "code"),
}


def read_hellaswag(path: Path | str) -> list[Item]:
    """Read HellaSwag's contexts and endings with lm-eval's preprocessing, which the published scores use."""
    items = []
    for index, record in enumerate(read_records(path, ("ctx_a", "endings", "label"))):
        match record.fields:
            case {"activity_label": str(topic), "ctx_a": str(start), "ctx_b": str(rest), "endings": list(endings)}:
                label = str(record.require(["label"], "answer"))
            case _:
                raise DataError(
                    f"{record.place}: HellaSwag has the fields activity_label, ctx_a, ctx_b, endings and label. "
                    "For another layout, use --task file."
                )
        if label not in map(str, range(min(len(endings), 26))):
            raise DataError(f"{record.place}: the label {label[:80]!r} is no index of an ending. Count them from 0.")
        stem = _without_wikihow_tags(f"{topic}: {start} {rest.capitalize()}")
        options = tuple(_without_wikihow_tags(str(ending)) for ending in endings)
        letters = [ascii_uppercase[int(label)]]
        item = Item(str(index), ask(lettered(stem, options)), letters, kind="choice", stem=stem, options=options)
        items.append(replace(item, record=record.written))
    return items


def without_padding(item: Item) -> Item:
    """Return the item without the `N/A` that fill MMLU-Pro's options up to ten."""
    options = item.options
    while len(options) > 2 and options[-1] == "N/A" and ascii_uppercase[len(options) - 1] not in item.references:
        options = options[:-1]
    if options == item.options:
        return item
    return replace(item, messages=with_question(item.messages, lettered(item.stem, options)), options=options)


def _without_wikihow_tags(text: str) -> str:
    sentences = ". ".join(text.strip().split(" [title]"))
    return " ".join(re.sub(r"\[[^]\n]*]", "", sentences).split("  "))
