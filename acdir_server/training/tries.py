"""Reads a traced result's tries, and labels their commits against the right answers that are known."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acdir_server.config.engine_config import EngineConfig
from acdir_server.jobs import Result
from acdir_server.text.detokenizer import Detokenizer
from acdir_server.training.trajectories import NEVER, Trajectories


class Try(NamedTuple):
    result: Result  # As if only this try had been decoded. Its trace holds just the commits that stood at its end.
    score: float
    passes: int  # Of this try and all before it.


def split_tries(result: Result, config: EngineConfig) -> Iterator[Try]:
    written: dict[int, tuple[int, dict[str, Any]]] = {}  # By position: the pass, and the trace's entry.
    for record in result.trace:
        for entry in (*record["commits"], *record.get("edits", ())):
            written[entry["position"]] = entry.get("restored_from_pass", record["pass"]), entry
        if "answer_score" in record:
            score = result.rank_score if record["answer_score"] is None else record["answer_score"]
            yield Try(_as_result(result, written, config), score, record["pass"] + 1)
            for position in record.get("reopened", ()):
                del written[position]


def _as_result(result: Result, written: dict[int, tuple[int, dict[str, Any]]], config: EngineConfig) -> Result:
    canvas, by_pass = [config.special.mask] * result.job.settings.gen_length, defaultdict(list)
    for position, (at, entry) in written.items():
        by_pass[at].append(entry)
        if position < len(canvas):  # A block-causal model finishes its last block.
            canvas[position] = entry["token_id"]
    detokenizer = Detokenizer(config.tokenizer, config.special.ends, (), len(canvas), after=result.job.prompt.ids)
    detokenizer.extend(canvas)
    reply = detokenizer.tokens[: detokenizer.end.tokens if detokenizer.end else None]
    trace = [{"pass": at, "commits": by_pass[at]} for at in sorted(by_pass)]
    return dataclasses.replace(result, text=detokenizer.reply(), token_ids=reply, canvas_ids=canvas, trace=trace)


def label_tries(tries: Trajectories, by_reference: bool, ends: Sequence[int]) -> Trajectories:
    """Return one problem's tries, in order, with a target in `reference` and with `blame`.

    A try's target is the right answer that shares most of its earliest commits: a right try or, `by_reference`, the
    reference. The commits to blame are the first that the target lacks, since a ban there keeps the target in reach.
    A try that left its target sooner than an earlier try did has none to blame: its own ban was the mistake.
    """
    assert tries.reference is not None
    assert tries.verdict is not None
    is_right, in_reply = tries.verdict == 1, tries.in_reply(ends)
    own_text = torch.where(in_reply, tries.tokens, ends[0]) if ends else tries.tokens
    targets = torch.cat((own_text[is_right], tries.reference[: int(by_reference)]))
    first, blame = torch.arange(len(tries)) == 0, torch.zeros_like(in_reply)
    if not len(targets):
        return dataclasses.replace(tries, is_first=first, blame=blame, has_target=torch.zeros_like(first))
    # [tries, targets, canvas]
    lacking = dataclasses.replace(tries, tokens=tries.tokens[:, None], reference=targets).differs(ends)
    lacking &= in_reply[:, None]
    passes = tries.commit_pass[:, None].expand_as(lacking)
    first_wrong = passes.masked_fill(~lacking, NEVER).amin(-1, keepdim=True)
    shared = ((passes < first_wrong) & in_reply[:, None]).sum(-1)
    rows, closest = torch.arange(len(tries)), _closest(shared, lacking)
    moved_away = (shared.cummax(0).values > shared)[rows, closest]
    blame = (lacking & (passes == first_wrong))[rows, closest] & ~(is_right | moved_away)[:, None]
    return dataclasses.replace(
        tries, reference=targets[closest], is_first=first, blame=blame, has_target=torch.ones_like(first)
    )


def _closest(shared: Tensor, lacking: Tensor) -> Tensor:
    """Return each try's target: the one with most early commits in common, and then with fewest differences."""
    return (shared * (lacking.shape[-1] + 1) - lacking.sum(-1)).argmax(1)
