"""References for questions that have none: the actor's own answers, decoded slowly and with its doubts mended."""

from collections.abc import Sequence

from acdir_server.errors import GenerationError
from acdir_server.metrics.datafile import Item
from acdir_server.training.parts import Part, decode_parts, part_files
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
    ranks, files = run.ranks, part_files(stage, len(items), _PROBLEMS_IN_A_FILE)
    replies = {name: stored[1]["replies"] for name in files if (stored := run.workspace.read(name))}
    ranks.gather([])  # A barrier: every rank reads before any rank writes.
    missing = [name for name in files if name not in replies]
    progress = Progress(stage, sum(map(len, replies.values())), len(items))

    def plan(numbers: range) -> Part:
        rows = [numbers[index] for index in ranks.share(len(numbers))]
        return [(items[row], run.job(items[row], row, settings)) for row in rows]

    parts = (plan(files[name]) for name in missing)
    for name, decoded in zip(missing, decode_parts(run, parts, progress, _PROBLEMS_IN_A_FILE), strict=True):
        replies[name] = ranks.gather([result.text for _, result in decoded])
        if ranks.leads:
            run.workspace.write(name, {}, {"replies": replies[name]})
        if progress.due(done := sum(map(len, replies.values()))):
            progress.show(done)
    return [reply for name in files for reply in replies[name]]
