"""References for questions that have none: the actor's own answers, decoded slowly and with its doubts mended."""

from collections.abc import Sequence

from acdir_server.errors import GenerationError
from acdir_server.metrics.datafile import Item
from acdir_server.training.progress import Progress
from acdir_server.training.run import TrainingRun, at_threshold

_THRESHOLD = 0.999
_PROBLEMS_IN_A_FILE = 1000


def answer_questions(run: TrainingRun) -> None:
    """Give each problem without a reference its careful answer as one."""
    replies = _careful_replies(run, "careful answers", run.sets.unanswered(), "threshold")
    if not any(reply.strip() for reply in replies):
        raise GenerationError("All of the actor's careful answers are empty. Check the questions and --gen_length.")
    run.sets.take_as_references(replies)


def allow_gated_answers(run: TrainingRun) -> None:
    """In validation, accept also the careful answer in the gate's order of commits.

    Where the actor is unsure, the order decides its answer. With one careful answer, the actor's own order would win
    every such problem, even where the gate's answer is as good.
    """
    run.sets.add_references(_careful_replies(run, "careful answers with the gate", run.sets.validation, "critic"))


def _careful_replies(run: TrainingRun, stage: str, items: Sequence[Item], policy: str) -> list[str]:
    """Return the replies, decoding only those that the workspace lacks."""
    settings = at_threshold(_THRESHOLD, policy) | {"remask_method": "low_confidence", "temperature": 0}
    ranks, replies = run.ranks, list[str]()
    files = {f"{stage}-{start}": start for start in range(0, len(items), _PROBLEMS_IN_A_FILE)}
    stored = {name: run.workspace.read(name) for name in files}
    ranks.gather([])  # A barrier: every rank reads before any rank writes.
    progress = Progress(stage, sum(len(each[1]["replies"]) for each in stored.values() if each), len(items))
    for name, start in files.items():
        if known := stored[name]:
            replies += known[1]["replies"]
            continue
        part = items[start : start + _PROBLEMS_IN_A_FILE]
        jobs = [run.job(part[row], start + row, settings) for row in ranks.share(len(part))]
        own = ranks.gather([result.text for result in progress.decode(run.engine, jobs, start, ranks.count)])
        if ranks.leads:
            run.workspace.write(name, {}, {"replies": own})
        replies += own
        if progress.due(len(replies)):
            progress.show(len(replies))
    return replies
