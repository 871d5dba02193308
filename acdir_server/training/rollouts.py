"""Collects rollouts into the workspace in files, which are distributed round-robin over the ranks."""

import logging
import statistics
from collections.abc import Callable
from functools import partial

from acdir_server.errors import GenerationError
from acdir_server.jobs import Job, Result
from acdir_server.training.progress import Progress
from acdir_server.training.run import TrainingRun
from acdir_server.training.trajectories import Trajectories

log = logging.getLogger(__name__)

Decode = Callable[[list[Job]], list[Result]]
_PROBLEMS_IN_A_FILE = 250


def collect_rollouts(
    run: TrainingRun, stage: str, total: int, roll_out: Callable[[range, Decode], tuple[Trajectories, list[bool]]]
) -> Trajectories:
    """Return rollouts of the first `total` problems, decoding only those missing from the workspace."""
    workspace, ranks = run.workspace, run.ranks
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
                files[names[ranks.index]], partial(progress.decode, run.engine, done=done, ranks=ranks.count)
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
    return Trajectories.join([Trajectories(**file[0]) for file in stored if file], run.device)
