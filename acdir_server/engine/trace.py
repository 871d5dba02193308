"""A pass as a record of the trace. `jobs.Step` lists the keys."""

from typing import Any

from acdir_server.decoding.algorithms.base import Change, Commit
from acdir_server.decoding.algorithms.generation import GenerationAlgorithm


def trace_record(number: int, change: Change, algorithm: GenerationAlgorithm) -> dict[str, Any]:
    settings, tokenizer = algorithm.job.settings, algorithm.context.tokenizer

    def spelt(token: int, prefix: str = "") -> dict[str, Any]:
        return {f"{prefix}token_id": token, f"{prefix}token": tokenizer.decode([token], skip_special=False)}

    def entry(commit: Commit) -> dict[str, Any]:
        score = {"score": commit.gate_score} if commit.gate_score else {}
        return {"position": commit.position, **spelt(commit.token), "confidence": commit.confidence, **score}

    def written(commit: Commit) -> dict[str, Any]:
        previous = spelt(change.replaced[commit.position], "previous_") if commit.position in change.replaced else {}
        return entry(commit) | previous

    remasks = [
        {"position": each.position, **spelt(each.token), "confidence": each.probability, "score": each.score}
        for each in change.remasks
    ]
    commits = [entry(commit) | {"restored_from_pass": at} for commit, at in change.restored]
    commits += map(written, change.commits)
    record = {"pass": number, "block": change.block, "commits": commits, "remasks": remasks}
    record |= change.figures or {}
    if settings.edit_threshold is not None:
        record["edits"] = list(map(written, change.edits))
    if algorithm.job.grammar:
        record["rejected"] = list(change.rejected)
    if settings.max_tries > 1:
        record["try"] = change.try_index
    if settings.trace_scores:
        record["scores"] = [{"position": position, "score": score} for position, score in change.scores]
    if change.judgement:
        record["answer_score"] = None if change.has_given_text else change.judgement.score
        if settings.trace_scores and not change.has_given_text:
            record["answer_token_scores"] = change.judgement.token_scores.tolist()
        if change.banned:
            try_index, commit = change.banned
            record["banned"] = {"try": try_index, "position": commit.position, **spelt(commit.token)}
        if change.reopened:
            record["reopened"] = list(change.reopened)
        elif settings.max_tries > 1:
            record["kept_try"] = algorithm.stats()["kept_try"]
    if number == 0:
        record["canvas"] = algorithm.trace_layout() | {"end_token_ids": sorted(algorithm.detokenizer.end_ids)}
    return record
