"""Reading and writing masked language models, through transformers."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from .checkpoint import CheckpointError, first_few, first_line
from .masked_lm_config import MaskedLMConfig


def load_masked_lm(folder: Path, device: torch.device, dtype: torch.dtype | str) -> Any:
    """Load the model, ignoring other heads such as BERT's pooler. A missing tensor or an extra layer is an error."""
    try:
        with _quiet():
            model, report = AutoModelForMaskedLM.from_pretrained(
                folder,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # Mismatches are then listed by name in the report.
            )
    except (OSError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"{folder} does not load ({first_line(error)}). Copy or download it again.") from error
    if wrong := sorted(key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]):
        raise CheckpointError(
            f"The checkpoint {folder} has wrong shapes: {first_few(wrong)}. "
            "Check that its config and weights belong together."
        )
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(
            f"The checkpoint {folder} lacks {first_few(missing)}. Give one that was saved with its masked-LM head, "
            "not a classifier or an embedding model."
        )
    known = set(map(_without_numbers, model.state_dict()))
    if surplus := sorted(name for name in report["unexpected_keys"] if _without_numbers(name) in known):
        raise CheckpointError(
            f"The checkpoint {folder} has unknown tensors: {first_few(surplus)}. "
            "Check that its config and weights belong together."
        )
    return model.to(device).eval()


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)


def random_masked_lm(config: MaskedLMConfig, device: torch.device, dtype: torch.dtype, seed: int = 0) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return AutoModelForMaskedLM.from_config(copy.deepcopy(config.pretrained), dtype=dtype).to(device).eval()


def save_masked_lm(model: Any, folder: Path) -> None:
    """Write config.json and the weights. The caller adds the tokenizer's files."""
    head = model.get_output_embeddings()
    if head is not None and head.weight.data_ptr() != model.get_input_embeddings().weight.data_ptr():
        model.config.tie_word_embeddings = False  # An adapter replaced the head or the embedding; do not tie on load.
    with _quiet():
        model.save_pretrained(folder)


def convert_tokenizer(source: Path, folder: Path) -> None:
    """Write a tokenizer that is stored in an older form, such as vocab.txt, as tokenizer.json."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # With no files, transformers builds an empty tokenizer.
            raise ValueError("no vocabulary")
        tokenizer.save_pretrained(folder)
        if not (folder / "tokenizer.json").exists():
            raise ValueError(f"{type(tokenizer).__name__} exists only as Python code")
    except Exception as error:  # Converters import their own libraries, and raise those libraries' errors.
        raise CheckpointError(
            f"{source} has no tokenizer.json, and transformers could not make one ({first_line(error)}). "
            "Point --tokenizer_path at a folder that has one."
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers' progress bars and its loading report, which `load_masked_lm` checks itself."""
    level, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(level)
        if bars:
            transformers_logging.enable_progress_bar()
