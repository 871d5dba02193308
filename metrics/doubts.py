"""Refusing a data file with fields that the model would not see, and that may be part of the question."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from .item import Item
from .record import DataError, Record, is_blank
from .references import parse_cell
from .spelling import fold


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A field's name is trusted only if all of its words are known: `blood_type` is not `type`.
_ANSWER_WORDS = _words(
    "answer answers label labels solution solutions rationale explanation reasoning cot thought thinking reply "
    "response completion output outputs prediction generation gold truth expected correct incorrect right "
    "derivation meta metadata tags"
)
_ANSWER_QUALIFIERS = _words(
    "final long short best ground canonical worked reference model text content steps key letter index number num type"
)
_DESCRIPTIVE = _words(
    "subject level type kind category subcategory topic domain subdomain subfield difficulty grade year source src "
    "file split subset ability dataset benchmark language lang task author license canary version status reason "
    "scorer score points model remark remarks comment comments created updated timestamp"
)
_QUALIFIERS = _words("question problem data sub high name finish error cleaning at")
_IDENTIFIER = re.compile(
    r"(?:^|_)(?:q?ids?|u?uid|pid|idx|url)$|^(?:ind|index|no|nr|unnamed_\d+|index_level_\d+)$"
    r"|^(?:question|problem|row|item|sample|example)_(?:index|number|num|no)$"
)
_LONGEST_DESCRIPTION = 15  # Words.
_LONGEST_TASK_NAME = 2  # Words. A longer `task` may be the instruction.
_FIELDS_SHOWN = 30
# For each public set: fields by which it is recognised, and a pattern of its other fields that no prompt needs.
_PUBLIC_LAYOUTS = {
    "AIME 1983-2024": ("year problem_number", "part"),
    "ASDiv": ("body formula", "formula"),
    "Belebele": ("flores_passage", "link|dialect|ds"),
    "BIG-bench": ("inputs multiple_choice_targets", "multiple_choice_scores"),
    "BoolQ": ("title passage question", "title"),
    "CommonsenseQA": ("question_concept answer_key", "question_concept"),
    "DROP": ("passage answers_spans", "validated_answers"),
    "EvalPlus": ("base_input plus_input", "base_input|plus_input|contract|atol"),
    "GPQA": (
        "correct_answer incorrect_answer_3",
        "(?:pre_revision|extra_revised|self_reported|revision|writer|expert|non_expert|majority|canary)_.*"
        r"|.*_n?ev_\d|question_writer",
    ),
    "GSM-Hard": ("input code target", "code"),
    "GSM-Plus": ("perturbation_type seed_question", "perturbation_type|seed_.*"),
    "GSM-Symbolic": ("instance original_question", "instance|original_.*"),
    "HellaSwag": ("ctx endings", "activity_label|ctx_[ab]"),
    "LongBench": ("context input answers", "length|all_classes"),
    "MathQA": ("annotated_formula linear_formula", "annotated_formula|linear_formula"),
    "MedMCQA": ("opa cop", "exp|choice_type"),
    "MedQA": ("options answer_idx", "meta_info|metamap_phrases"),
    "MMLU-Redux": ("choices error_type", "potential_reason"),
    "MuSR": ("narrative answer_index", "answer_choice"),
    "NuminaMath": ("source problem solution", "messages|synthetic|(?:problem|solution)_is_valid"),
    "OlympiadBench": ("final_answer modality", "modality"),
    "OpenBookQA": ("question_stem answer_key", "fact1|human_score|clarity|turk_id_anonymized"),
    "RULER": ("input outputs", "length|length_w_model_temp|token_position_answer"),
    "SciQ": ("distractor1 support", "support"),
    "SQuAD": ("title context question", "title"),
    "SVAMP": ("body equation", "equation|question_concat"),
    "TriviaQA": ("question_source", "entity_pages|search_results"),
    "TruthfulQA": ("question", r"mc\d_targets"),
    "verl": ("prompt reward_model", "extra_info"),
}


def unused_fields(records: Sequence[Record], items: Sequence[Item], used: Collection[str]) -> dict[str, str]:
    """Return the fields outside `used` that may belong to a question, each with its first place."""
    places: dict[str, str] = {}
    harmless: dict[tuple[str, ...], set[str]] = {}
    for record, item in zip(records, items, strict=True):
        if (layout := tuple(record.fields)) not in harmless:
            harmless[layout] = {*used, *_public_set_fields(layout)}
        for name, value in record.fields.items():
            if name not in harmless[layout] and name not in places and _may_be_question(name, value, item, used):
                places[name] = record.place
    return places


def refuse_unused_fields(
    records: Sequence[Record], items: Sequence[Item], used: Collection[str], question: Sequence[str]
) -> None:
    """Raise a `DataError` if there are `unused_fields`. `question` lists the shown fields."""
    if places := unused_fields(records, items, used):
        names = list(places)[:_FIELDS_SHOWN]
        raise DataError(
            f"{places[names[0]]}: the model would not be shown {', '.join(map(repr, names))}. If the question needs "
            f"that, give --question_field {' '.join([*question[:-1], *names, *question[-1:]])}. "
            f"If not, give --ignore_fields {' '.join(names)}."
        )


def _public_set_fields(names: Sequence[str]) -> list[str]:
    patterns = [pattern for signature, pattern in _PUBLIC_LAYOUTS.values() if _words(signature) <= set(names)]
    return [name for name in names if any(re.fullmatch(pattern, name) for pattern in patterns)]


def _may_be_question(name: str, value: Any, item: Item, used: Collection[str]) -> bool:
    if is_blank(value) or value == {} or _IDENTIFIER.search(name) or _is_repeated(value, item):
        return False
    if name == "answers":  # Beside another answer field, these are options or further right answers.
        return isinstance(listed := parse_cell(value), list) and len(listed) > 1
    if name == "source" and "target" in used:  # The text to translate.
        return True
    if name.startswith("is_") and str(value).lower() in ("true", "false", "0", "1"):
        return False
    words = set(name.split("_"))
    if words & _ANSWER_WORDS and words <= _ANSWER_WORDS | _ANSWER_QUALIFIERS:
        return False
    if words & _DESCRIPTIVE and words <= _DESCRIPTIVE | _QUALIFIERS:
        is_flat = all(not isinstance(each, list | dict) for each in (value if isinstance(value, list) else [value]))
        return not is_flat or len(str(value).split()) > (_LONGEST_TASK_NAME if name == "task" else _LONGEST_DESCRIPTION)
    return True


def _is_repeated(value: Any, item: Item) -> bool:
    """Return whether the value is a phrase that the prompt holds anyway."""
    if not isinstance(value, str):
        return False
    text, turns = fold(value), [fold(message["content"]) for message in item.messages]
    return any(text == turn or (" " in text and text in turn) for turn in turns)
