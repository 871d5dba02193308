"""One evaluation: ask what is still open, score it, and write it down."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from acdir_server.errors import GenerationError
from acdir_server.evaluation.folder import RunFolder, explain_disk_errors
from acdir_server.evaluation.local_source import Engines, LocalSource
from acdir_server.evaluation.options import Plan, Shard
from acdir_server.evaluation.progress import show_progress
from acdir_server.evaluation.sources import Ask, Reply, Source
from acdir_server.evaluation.summary import FORMAT_VERSION, Prediction, check_served
from acdir_server.evaluation.tasks import load_task
from acdir_server.evaluation.url_source import UrlSource
from acdir_server.metrics.scorers import SCORERS

log = logging.getLogger(__name__)

_FAILURES_IN_A_ROW = 20
_QUESTION_CHARS = 4000


def item_seed(seed: int, index: int) -> int:
    """It depends on nothing else, so shards and resumed runs sample as one whole run does."""
    return random.Random(f"{seed}:{index}").getrandbits(31)


class Evaluation:
    """Building one checks the options and reads the problems. No weights load until a problem needs them."""

    def __init__(self, plan: Plan, output: Path, engines: Engines) -> None:
        self._seed = plan.engine.seed
        self._source: Source = LocalSource(plan, engines) if plan.client.url is None else UrlSource(plan)
        self._task = load_task(plan, self._source)
        self._folder = RunFolder(output)
        self._run = {
            "format_version": FORMAT_VERSION,
            "problems": self._task.identity(),
            "settings": {**self._source.settings, "seed": self._seed},
            "locations": {**self._source.locations, "data": plan.task.data},
        }
        self._served: dict[str, Any] = {}  # The stats of an earlier reply.
        self._failures: list[str] = []
        self._failures_in_a_row = 0

    async def run(self, shard: Shard, label: str) -> tuple[dict[str, Any], list[Prediction]]:
        """The summary and the predictions of the whole folder, once this shard's problems are done."""
        with explain_disk_errors(self._folder.path), self._folder.writer(self._run, shard) as write:
            try:
                await self._answer_open_problems(shard, label, write)
            finally:
                outcome = finish(self._folder)
        if self._failures:
            raise GenerationError(
                f"{len(self._failures)} problems failed. The last: {self._failures[-1].rstrip('.')}. "
                "All others that were answered are saved; run the same command again to go on."
            )
        return outcome

    async def _answer_open_problems(self, shard: Shard, label: str, write: Callable[[Prediction], None]) -> None:
        found = self._folder.predictions()
        self._served = next((each["stats"] for each in found.values() if each["stats"]), {})
        ours = list(filter(shard.holds, range(len(self._task.items))))
        done = [found[index] for index in ours if index in found]
        if len(done) == len(ours):
            return
        queue = (index for index in ours if index not in found)
        async with self._source.connect() as ask:
            with show_progress(label, len(ours), len(done), sum(each["correct"] for each in done)) as advance:

                async def work() -> None:
                    for index in queue:
                        if self._failures_in_a_row >= _FAILURES_IN_A_ROW:
                            return
                        if prediction := await self._predict(ask, index):
                            write(prediction)
                            advance(prediction["correct"])

                workers = [asyncio.create_task(work()) for _ in range(min(self._source.concurrency, len(ours)))]
                try:
                    await asyncio.gather(*workers)
                finally:
                    for worker in workers:
                        worker.cancel()
                    await asyncio.gather(*workers, return_exceptions=True)

    async def _predict(self, ask: Ask, index: int) -> Prediction | None:
        """None if the problem failed. It is then not written down, so the next run asks it again."""
        started = time.time()
        try:
            reply = await ask(self._task.items[index], item_seed(self._seed, index))
        except GenerationError as error:
            if not self._failures:
                log.warning("Problem %d failed, and the run goes on: %s", index, error)
            self._failures.append(str(error))
            self._failures_in_a_row += 1
            return None
        self._failures_in_a_row = 0
        self._served = self._served or reply.stats
        check_served(self._served, reply.stats)
        return self._score(index, reply, started, time.time())

    def _score(self, index: int, reply: Reply, started: float, finished: float) -> Prediction:
        item = self._task.items[index]
        verdict = SCORERS[self._task.scorer](reply.text, item.references)
        question = item.question
        return {
            "index": index,
            "id": item.id,
            "correct": verdict.correct,
            "score": verdict.score,
            "extracted": verdict.extracted,
            "references": item.references,
            "question": question if len(question) <= _QUESTION_CHARS else f"...{question[-_QUESTION_CHARS:]}",
            "text": reply.text,
            "finish_reason": reply.finish_reason,
            "refusal": reply.refusal,
            **item.info,
            "started": started,
            "finished": finished,
            "stats": reply.stats,
        }


def finish(folder: RunFolder) -> tuple[dict[str, Any], list[Prediction]]:
    """Write the folder's summary, and a needle task's map."""
    summary, predictions = folder.finish()
    if summary.get("map"):
        from acdir_server.metrics.evaluation_plots import draw_needle_map  # Matplotlib is slow to import.

        draw_needle_map(summary["map"], folder.path / "map.png")
    return summary, predictions
