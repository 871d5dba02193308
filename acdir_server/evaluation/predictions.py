"""Predictions: the JSON line stored for each problem. With several samples, the top level is the first sample."""

from collections.abc import Sequence
from typing import Any

from acdir_server.evaluation.judge import Judge, score_likelihoods
from acdir_server.evaluation.sources import Completion
from acdir_server.metrics.item import Item
from acdir_server.metrics.scorers import SCORERS
from acdir_server.metrics.voting import majority

Prediction = dict[str, Any]

UNSCORED = "unscored"  # The `scorer_version` of a reply that is kept although its scorer failed.
_QUESTION_CHARS = 4000


def samples_of(prediction: Prediction) -> list[dict[str, Any]]:
    return [prediction, *prediction.get("further_samples", ())]


def mean_of(prediction: Prediction, key: str) -> float:
    """Return the mean of `correct` or `score` over the samples."""
    samples = samples_of(prediction)
    return sum(each[key] for each in samples) / len(samples) if len(samples) > 1 else prediction[key]


def unscored(index: int, item: Item, reply: Completion, started: float, finished: float) -> Prediction:
    question = item.question
    further = [_sample(each) for each in reply.further_samples]
    return {
        "index": index,
        "id": item.id,
        "references": item.references,
        "question": question if len(question) <= _QUESTION_CHARS else f"...{question[-_QUESTION_CHARS:]}",
        "refusal": reply.refusal,
        **item.info,
        "started": started,
        "finished": finished,
        "scorer_version": UNSCORED,
        **_sample(reply),
        **({"further_samples": further} if further else {}),
    }


def _sample(reply: Completion) -> dict[str, Any]:
    optional = {"loglikelihoods": reply.loglikelihoods, "trace": reply.trace}
    flags = {"starts_in_thought": True} if reply.starts_in_thought else {}
    return {
        "correct": False,
        "score": 0.0,
        "extracted": None,
        "text": reply.text,
        "finish_reason": reply.finish_reason,
        "stats": reply.stats,
        **{name: value for name, value in optional.items() if value is not None},
        **flags,
    }


async def scored(prediction: Prediction, item: Item, judge: Judge) -> Prediction:
    """Return a scored copy, or raise a `ScorerError`. If a stored score changes, `earlier_score` keeps the old one."""
    samples = [dict(each) for each in samples_of(prediction)]
    for sample in samples if not prediction.get("refusal") else ():
        values, in_thought = sample.get("loglikelihoods"), "starts_in_thought" in sample
        found = score_likelihoods(values, item) if values else await judge.score(sample["text"], item, in_thought)
        if prediction.get("scorer_version") != UNSCORED and found.score != sample["score"]:
            sample["earlier_score"] = sample["score"]
        sample.pop("metrics", None)
        sample |= {"correct": found.correct, "score": found.score, "extracted": found.extracted}
        sample |= {"metrics": dict(found.metrics)} if found.metrics else {}
    first, *further = samples
    if further:
        first |= {"further_samples": further, **_vote(samples, judge.name)}
    first.pop("subject", None)
    return first | ({"subject": item.subject} if item.subject else {}) | {"scorer_version": judge.version}


def _vote(samples: Sequence[dict[str, Any]], scorer: str) -> dict[str, bool]:
    """Return the majority's verdict, if the scorer extracts comparable answers without reading the references."""
    if scorer in ("code", "rouge", "contains", "contains_all"):
        return {}
    answers = [each["extracted"] for each in samples]
    if scorer not in SCORERS and not any(answers):  # A plug-in that returns only numbers.
        answers = [each["text"] for each in samples]
    winner = majority(answers, by_value=scorer in ("math", "number", "auto"))
    return {"majority_correct": winner is not None and samples[winner]["correct"]}
