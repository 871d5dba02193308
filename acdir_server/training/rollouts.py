"""Collects rollouts into the workspace in files, which are distributed round-robin over the ranks."""

import dataclasses
import logging
import statistics
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch

from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.engine import Engine
from acdir_server.errors import GenerationError
from acdir_server.jobs import Job, Result
from acdir_server.text.detokenizer import Detokenizer
from acdir_server.training.progress import Progress
from acdir_server.training.ranks import Ranks
from acdir_server.training.trajectories import Trajectories
from acdir_server.training.workspace import Workspace

log = logging.getLogger(__name__)

Decode = Callable[[Engine, list[Job]], list[Result]]
_PROBLEMS_IN_A_FILE = 250


def collect_rollouts(
    stage: str,
    total: int,
    roll_out: Callable[[range, Decode], tuple[Trajectories, list[bool]]],
    workspace: Workspace,
    ranks: Ranks,
) -> Trajectories:
    """Return rollouts of the first `total` problems, on the CPU, decoding only those missing from the workspace."""
    size = min(_PROBLEMS_IN_A_FILE, total)
    files = {f"{stage}-{start}": range(start, min(start + size, total)) for start in range(0, total, size)}
    missing = [name for name in files if not workspace.has(name)]
    ranks.gather([])  # A barrier: every rank reads before any rank writes.
    done = total - sum(len(files[name]) for name in missing)
    progress = Progress(stage, done, total)
    right: list[bool] = []
    for start in range(0, len(missing), ranks.count):
        names = missing[start : start + ranks.count]
        rank_right: list[bool] = []
        if ranks.index < len(names):
            trajectories, rank_right = roll_out(
                files[names[ranks.index]], partial(progress.decode, done=done, ranks=ranks.count)
            )
            workspace.write(names[ranks.index], trajectories.tensors(), {})
        right += ranks.gather(rank_right)
        done += sum(len(files[name]) for name in names)
        if progress.due(done) or not start:
            progress.show(done, f"{statistics.fmean(right):.1%} right")
        if stage == "rollouts" and not start and not any(right):
            log.warning("No answer is right, so verdicts teach nothing. Check --scorer, --gen_length and the data.")
    stored = [workspace.read(name) for name in files]
    if not all(stored):
        raise GenerationError(f"Some rollouts are not in {workspace.folder}. All ranks must share that folder.")
    return Trajectories.join([Trajectories(**file[0]) for file in stored if file], torch.device("cpu"))


def split_tries(result: Result, config: EngineConfig) -> list[Result]:
    """Split a traced result into one result per try, each with that try's trace, tokens and text."""
    traces = [list(records) for _, records in groupby(result.trace, lambda record: record.get("try", 0))]
    if len(traces) == 1:
        return [result]
    tries, settings = [], result.job.settings
    for trace in traces:
        written = [commit for record in trace for commit in (*record["commits"], *record.get("edits", ()))]
        tokens = {commit["position"]: commit["token_id"] for commit in written}
        canvas = [tokens.get(position, config.special.mask) for position in range(settings.gen_length)]
        detokenizer = Detokenizer(config.tokenizer, config.special.ends, (), len(canvas), after=result.job.prompt.ids)
        detokenizer.extend(canvas)
        changes: dict[str, Any] = {
            "text": detokenizer.reply(),
            "token_ids": detokenizer.tokens,
            "canvas_ids": canvas,
            "trace": trace,
        }
        tries.append(dataclasses.replace(result, **changes))
    return tries
