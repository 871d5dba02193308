"""Running one evaluation: request the open problems, score the replies, and store them."""

import asyncio
import dataclasses
import logging
import random
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from acdir_server.client.responses import NoServerError
from acdir_server.errors import GenerationError, UsageError
from acdir_server.evaluation.folder import RunFolder, explain_disk_errors
from acdir_server.evaluation.idle import check_samples, idle_options
from acdir_server.evaluation.judge import Judge, ScorerError, without_scorer_options
from acdir_server.evaluation.local_source import Engines, LocalSource
from acdir_server.evaluation.options import Plan, Shard
from acdir_server.evaluation.predictions import Prediction, mean_of, samples_of, scored, unscored
from acdir_server.evaluation.progress import show_progress
from acdir_server.evaluation.report_files import NEEDLE_MAP, replace_report_files
from acdir_server.evaluation.same_run import check_served, with_hashes
from acdir_server.evaluation.sources import Ask, Source
from acdir_server.evaluation.stored import StoredPredictions
from acdir_server.evaluation.summary import FORMAT_VERSION
from acdir_server.evaluation.tasks import load_task
from acdir_server.evaluation.url_source import UrlSource

log = logging.getLogger(__name__)

_FAILURES_IN_A_ROW = 20
Write = Callable[[Prediction], None]


def item_seed(seed: int, index: int) -> int:
    """Return a problem's seed. It depends only on the arguments, so shards and resumed runs sample like a whole run."""
    return random.Random(f"{seed}:{index}").getrandbits(31)


class Evaluation:
    """One evaluation. The constructor checks options and reads problems; weights load when a problem needs them."""

    def __init__(self, plan: Plan, output: Path, engines: Engines, warn: Callable[[str], None] = log.warning) -> None:
        """Prepare the evaluation. `warn` is called for each option that has no effect."""
        self._folder = RunFolder(output)
        with explain_disk_errors(output):
            begun = self._folder.begun()
        engine = without_scorer_options(plan.task.scorer, plan.engine)
        version = begun["format_version"] if begun else 1 if plan.is_version_1 else FORMAT_VERSION
        asked = dataclasses.replace(plan, engine=engine, is_version_1=version == 1)
        self._source: Source = LocalSource(asked, engines) if plan.client.url is None else UrlSource(asked, begun)
        self._plan = self._source.plan
        plan = dataclasses.replace(self._plan, engine=plan.engine)
        if plan.samples > 1:
            check_samples(plan, self._source.decoding())
        self._task = load_task(plan, self._source)
        self._judge = Judge(self._task.scorer, plan.task, plan.engine, self._task.items)
        samples = {"samples_per_problem": plan.samples} if plan.samples > 1 and not plan.task.by_likelihood else {}
        self._run = {
            "format_version": version,
            "problems": {**self._task.identity(), **self._judge.identity(), **samples},
            "settings": {**self._source.settings, "seed": plan.engine.seed},
            "locations": {**self._source.locations, "data": plan.task.data},
        }
        self._served: dict[str, Any] = {}  # The stats of an earlier reply.
        self._is_model_checked = False
        self._failures: list[str] = []
        self._failures_in_a_row = 0
        self._warn, self._warned = warn, set[str]()
        if plan.client.url is None:
            self._warn_of_idle_options()

    async def complete(self, shard: Shard, label: str, retrace: Collection[int] | None = None) -> dict[str, Any]:
        """Finish this shard's problems, and return the summary of the whole folder.

        Under `--trace`, problems in `retrace` (default: all) that have no trace are decoded again.
        """
        with explain_disk_errors(self._folder.path), self._folder.writer(self._run, shard) as write:
            try:
                with self._folder.stored() as stored:
                    self._record_served(stored.first_stats)
                    await self._check_model(stored, shard)
                    await self._score_again(stored, write)
                with self._folder.stored() as stored:  # A new snapshot, with the new scores.
                    await self._answer_open_problems(stored, shard, label, write)
                if self._plan.client.trace and not self._plan.task.by_likelihood and not self._failures:
                    wanted = range(len(self._task.items)) if retrace is None else retrace
                    await self._add_traces(list(filter(shard.holds, wanted)), label, write)
            finally:
                summary = write_results(self._folder)
        if self._failures:
            raise GenerationError(
                f"{len(self._failures)} problems failed. The last: {self._failures[-1].rstrip('.')}. "
                "All others that were answered are saved; run the same command again to go on."
            )
        return summary

    async def _check_model(self, stored: StoredPredictions, shard: Shard) -> None:
        """Raise if the stored replies come from another model. New replies are checked as they arrive."""
        answered = [index for index, entry in stored.entries.items() if not entry.is_refused]
        if not answered or self._is_model_checked:
            return
        is_finished = all(index in stored.entries for index in filter(shard.holds, range(len(self._task.items))))
        try:
            self._source.check_model(self._served)
            if is_finished and self._source.needs_a_reply_to_check(self._served):
                async with self._source.connect() as ask:
                    refusal = (await self._ask(ask, min(answered)))["refusal"]
                if refusal:
                    raise UsageError(
                        f"The server no longer takes a problem that it answered before: {refusal.rstrip('.')}. "
                        "Restore its model and flags, or choose another --output."
                    )
        except NoServerError:
            if not is_finished:
                raise
            self._warn_once("The server does not answer. These are the stored results of the model that it ran then.")
        self._is_model_checked = True

    async def _score_again(self, stored: StoredPredictions, write: Write) -> None:
        """Rescore the replies of any shard that another scorer version judged, or on which the scorer failed."""
        stale = [index for index, entry in stored.entries.items() if not entry.is_current]
        if stale:
            log.warning("%s: scoring %d stored replies with the present scorer.", self._folder.path, len(stale))

        async def score(index: int) -> None:
            write(await scored(stored[index], self._task.items[index], self._judge))

        await self._for_each(stale, score)

    async def _answer_open_problems(self, stored: StoredPredictions, shard: Shard, label: str, write: Write) -> None:
        ours = list(filter(shard.holds, range(len(self._task.items))))
        done = [stored.entries[index] for index in ours if index in stored.entries]
        if len(done) == len(ours) or self._failures_in_a_row >= _FAILURES_IN_A_ROW:
            return
        marks = [each.correct if each.is_current and not each.is_refused else None for each in done]
        async with self._source.connect() as ask:
            with show_progress(label, len(ours), marks) as advance:

                async def answer(index: int) -> None:
                    prediction = await self._ask(ask, index)
                    try:
                        prediction = await scored(prediction, self._task.items[index], self._judge)
                    except ScorerError:
                        write(prediction)  # Keep the reply, so that the next run only has to score it.
                        raise
                    write(prediction)
                    advance(None if prediction["refusal"] else mean_of(prediction, "correct"))

                await self._for_each([index for index in ours if index not in stored.entries], answer)

    async def _add_traces(self, indexes: Sequence[int], label: str, write: Write) -> None:
        """Decode problems again for their traces. Keep a trace only if the text is the same; no score changes."""
        with self._folder.stored() as stored:
            lacking = [index for index in indexes if not stored.entries[index].has_trace]
            lacking = [index for index in lacking if "schema_version" in stored[index]["stats"]]  # ACDiR's replies.
            if not lacking:
                return
            log.info("%s: decoding %d problems again, for their traces.", label, len(lacking))
            async with self._source.connect() as ask:

                async def trace(index: int) -> None:
                    prediction = stored[index]
                    pairs = list(zip(samples_of(prediction), samples_of(await self._ask(ask, index)), strict=False))
                    if all(old["text"] == new["text"] and "trace" in new for old, new in pairs):
                        for old, new in pairs:
                            old["trace"] = new["trace"]
                        write(prediction)
                    else:
                        self._warn_once("Some replies came out differently this time, and stay without a trace.")

                await self._for_each(lacking, trace)

    async def _for_each(self, indexes: Sequence[int], handle: Callable[[int], Awaitable[None]]) -> None:
        """Call `handle` concurrently. A `GenerationError` fails only its problem, which the next run retries."""
        queue = iter(indexes)

        async def work() -> None:
            for index in queue:
                if self._failures_in_a_row >= _FAILURES_IN_A_ROW:
                    return
                try:
                    await handle(index)
                    self._failures_in_a_row = 0
                except GenerationError as error:
                    if not self._failures:
                        log.warning("Problem %d failed, and the run goes on: %s", index, error)
                    self._failures.append(str(error))
                    self._failures_in_a_row += 1

        workers = [asyncio.create_task(work()) for _ in range(min(self._source.concurrency, len(indexes)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)

    async def _ask(self, ask: Ask, index: int) -> Prediction:
        """Request one problem. Drop its last few-shot examples, one by one, until the prompt fits the context."""
        task, started, seed = self._task, time.time(), item_seed(self._plan.engine.seed, index)
        item, shots = task.items[index], task.num_fewshot
        reply = await ask(item, seed)
        while reply.refusal and shots and task.with_examples and not self._plan.is_version_1:
            shots -= 1
            item = task.with_examples(index, shots)
            reply = await ask(item, seed)
        self._record_served(reply.stats)
        check_served(self._served, reply.stats)
        self._is_model_checked |= bool(reply.stats)
        shortened = {"dropped_examples": task.num_fewshot - shots, "context_cut": reply.is_cut}
        prediction = unscored(index, item, reply, started, time.time())
        return prediction | {name: value for name, value in shortened.items() if value and not reply.refusal}

    def _record_served(self, stats: dict[str, Any]) -> None:
        check_samples(self._plan, stats)
        is_first = stats and not self._served
        self._served = with_hashes(self._served, stats)
        if is_first:  # A server's own settings are first known from this reply.
            self._warn_of_idle_options()

    def _warn_of_idle_options(self) -> None:
        served = {} if self._plan.task.by_likelihood else self._served
        settings = self._source.locations | self._source.settings | served
        for message in idle_options(self._plan, self._task.scorer, settings):
            self._warn_once(message)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)


def write_results(folder: RunFolder) -> dict[str, Any]:
    """Write the folder's summary, and a needle task's map."""
    summary = folder.write_summary()
    if summary.get("map"):
        from acdir_server.metrics.evaluation_plots import needle_map_png  # Matplotlib is slow to import.

        with folder.lock("finish"):
            replace_report_files(folder.path, {NEEDLE_MAP: needle_map_png(summary["map"])})
    return summary
