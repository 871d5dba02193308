"""References for questions that have none: the actor's own answers, decoded slowly and with its doubts mended."""

from acdir_server.errors import GenerationError
from acdir_server.training.progress import Progress
from acdir_server.training.run import TrainingRun, at_threshold

CAREFUL = at_threshold(0.999) | {"remask_method": "low_confidence", "temperature": 0}
_PROBLEMS_IN_A_FILE = 1000


def answer_questions(run: TrainingRun) -> None:
    """Give each problem its careful answer as the reference, decoding only those that the workspace lacks."""
    items, ranks, replies = run.sets.unanswered(), run.ranks, list[str]()
    files = {f"careful-{start}": start for start in range(0, len(items), _PROBLEMS_IN_A_FILE)}
    stored = {name: run.workspace.read(name) for name in files}
    ranks.gather([])  # A barrier: every rank reads before any rank writes.
    progress = Progress("careful answers", sum(len(each[1]["replies"]) for each in stored.values() if each), len(items))
    for name, start in files.items():
        if known := stored[name]:
            replies += known[1]["replies"]
            continue
        part = items[start : start + _PROBLEMS_IN_A_FILE]
        jobs = [run.job(part[row], start + row, CAREFUL) for row in ranks.share(len(part))]
        own = ranks.gather([result.text for result in progress.decode(run.engine, jobs, start, ranks.count)])
        if ranks.leads:
            run.workspace.write(name, {}, {"replies": own})
        replies += own
        if progress.due(len(replies)):
            progress.show(len(replies))
    if not any(reply.strip() for reply in replies):
        raise GenerationError("All of the actor's careful answers are empty. Check the questions and --gen_length.")
    run.sets.take_as_references(replies)
