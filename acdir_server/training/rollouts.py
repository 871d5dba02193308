"""Collects rollouts into the workspace in files, which are distributed round-robin over the ranks."""

import logging
import statistics
from collections.abc import Callable, Sequence
from contextlib import closing

from acdir_server.errors import GenerationError
from acdir_server.training.parts import Decoded, Part, decode_parts, part_files
from acdir_server.training.progress import Progress
from acdir_server.training.run import Settings, TrainingRun
from acdir_server.training.trajectories import Trajectories

log = logging.getLogger(__name__)

Labelled = tuple[Trajectories, list[bool]]  # The rollouts, and whether each problem's first try was right.
_PROBLEMS_IN_A_FILE = 250


def plan_rollouts(
    run: TrainingRun, seed_name: str, settings: Sequence[Settings], numbers: range, first: int = 0
) -> Part:
    """Return jobs for these training problems, counted from `first`. The problems take the settings in turn."""
    items = run.sets.training(first + numbers.start, len(numbers))
    return [
        (item, run.job(item, run.seed(seed_name, number), settings[number % len(settings)]))
        for number, item in zip(numbers, items, strict=True)
    ]


def collect_rollouts(
    run: TrainingRun, stage: str, total: int, plan: Callable[[range], Part], label: Callable[[range, Decoded], Labelled]
) -> Trajectories:
    """Return rollouts of the first `total` problems, decoding only those missing from the workspace.

    `plan` and `label` take the numbers of one file's problems.
    """
    workspace, ranks = run.workspace, run.ranks
    size = min(_PROBLEMS_IN_A_FILE, total)
    files = part_files(stage, total, size)
    missing = [name for name in files if not workspace.has(name)]
    ranks.gather([])  # A barrier: every rank reads before any rank writes.
    done = total - sum(len(files[name]) for name in missing)
    progress = Progress(stage, done, total)
    right: list[bool] = []
    parts = (plan(files[name]) for name in missing[ranks.index :: ranks.count])
    with closing(decode_parts(run, parts, progress, size * ranks.count)) as decoded:
        for start in range(0, len(missing), ranks.count):
            names = missing[start : start + ranks.count]
            rank_right: list[bool] = []
            if ranks.index < len(names):
                trajectories, rank_right = label(files[names[ranks.index]], next(decoded))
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
