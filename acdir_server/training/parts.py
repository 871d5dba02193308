"""Decodes a stage's problems in parts, each of which the stage saves as soon as it is whole."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import islice

from acdir_server.jobs import Job, Result
from acdir_server.metrics.datafile import Item
from acdir_server.training.progress import Progress
from acdir_server.training.run import TrainingRun

Part = Sequence[tuple[Item, Job]]
Decoded = list[tuple[Item, Result]]


def part_files(stage: str, total: int, size: int) -> dict[str, range]:
    """Split a stage's problems into parts of `size`. Return each part's problem numbers by its workspace file."""
    return {f"{stage}-{start}": range(start, min(start + size, total)) for start in range(0, total, size)}


def decode_parts(
    run: TrainingRun, parts: Iterable[Part], progress: Progress, size: int
) -> Generator[Decoded, None, None]:
    """Yield each part's results in order, while the engine goes on with later parts. A part adds `size` to `progress`.

    A part that runs alone ends in many nearly empty passes, for its last retries.
    """
    remaining, done = iter(parts), progress.first
    while together := list(islice(remaining, run.parts_at_once)):
        results: dict[Job, Result] = {}
        with closing(run.engine.events([job for part in together for _, job in part])) as events:
            finished = (event for event in events if isinstance(event, Result))
            for part in together:
                awaited = {job for _, job in part if job not in results}
                while awaited:
                    result = next(finished)
                    results[result.job] = result
                    awaited.discard(result.job)
                    if awaited and progress.is_stale:
                        progress.show(min(done + size - size * len(awaited) // len(part), progress.total - 1))
                done += size
                yield [(item, results.pop(job)) for item, job in part]
