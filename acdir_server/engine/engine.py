"""The library's entry point."""

import os
import queue
import weakref
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Self

from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.remask import Rule
from acdir_server.engine.adapter_operations import LoadAdapter, UnloadAdapter
from acdir_server.engine.engine_thread import EngineThread
from acdir_server.engine.loading.models import Models
from acdir_server.engine.sleep import Sleep, Wake
from acdir_server.engine.weight_updates import NamedTensors, UpdateFromDisk, UpdateFromTensors
from acdir_server.errors import GenerationError, RequestError
from acdir_server.jobs import Event, Job, JudgedAnswer, Likelihood, Result, pick_best
from acdir_server.options import EngineOptions
from acdir_server.planner import Input, Planner
from acdir_server.planner.scoring_jobs import ScoredItem
from acdir_server.settings import RequestSettings, ScoringSettings, canonical_name
from acdir_server.text.continuations import TextOrIds

_CLOSED = "The engine was closed before the answer was done."


class Engine:
    """A loaded model. Calls from several threads are batched together.

        with Engine(ckpt_path="GSAI-ML/LLaDA-8B-Instruct") as engine:
            print(engine.generate("What is 12 times 7?", max_tokens=64).text)

    The constructor takes the fields of `EngineOptions`, and the methods take those of `RequestSettings`. A prompt
    is a user's message, a list of messages, or `Raw` text or token ids. `rules` add or replace remask methods.
    """

    def __init__(self, ckpt_path: Any = None, *, rules: Mapping[str, Rule] | None = None, **options: Any) -> None:
        self.config = EngineConfig(EngineOptions(ckpt_path=ckpt_path, **options))
        for name, rule in (rules or {}).items():
            self.config.remask_methods.add(canonical_name(name))
            self.config.judges.update([canonical_name(name)] if rule and rule.judges_answers else [])
        self.planner = Planner(self.config)
        self.engine_thread = EngineThread(self.config, rules)
        weakref.finalize(self, self.engine_thread.close)

    @property
    def models(self) -> Models:
        """The loaded models, valid until `close`."""
        return self.engine_thread.core.models

    def generate(self, prompt: Input, **settings: Any) -> Result:
        """Return one answer, or raise `GenerationError`."""
        request = RequestSettings(**settings)
        if request.n > 1:
            raise RequestError("generate returns one answer. For several, call generate_many([prompt], n=...).", "n")
        return pick_best(self.run(self.planner.jobs([prompt], request)))[0]

    def generate_many(self, prompts: Sequence[Input], **settings: Any) -> list[Result]:
        """Return `n` answers for each prompt, in order, decoded in one batch.

        If one answer fails, the others still finish, and `GenerationError.results` holds them all.
        """
        if isinstance(prompts, str):
            raise RequestError("generate_many takes a list of prompts. For one, call generate.", "prompts")
        return pick_best(self.run(self.planner.jobs(prompts, RequestSettings(**settings))))

    def loglikelihood(self, items: Sequence[ScoredItem], **settings: Any) -> list[Likelihood]:
        """Score (context, continuation[, masks]) items, as text or ids. The keywords are those of `ScoringSettings`."""
        results = self.run(self.planner.scoring_jobs(items, ScoringSettings(**settings)))
        return sorted((each for result in results for each in result.likelihoods), key=lambda each: each.index)

    def judge(self, prompt: Input, answers: Sequence[TextOrIds], **settings: Any) -> list[JudgedAnswer]:
        """Score answers that were written elsewhere, as text or ids. The keywords are those in `JUDGING_SETTINGS`."""
        request = RequestSettings(**settings)
        if request.trace:
            raise RequestError("judge returns no trace. For one, pass planner.judging_jobs(...) to run.", "trace")
        results = self.run(self.planner.judging_jobs(prompt, answers, request))
        return [result.judged for result in results if result.judged]

    def stream(self, prompt: Input, **settings: Any) -> Iterator[Event]:
        """Yield each `Delta`, each `Step` if `trace=True`, then the `Result`. Closing the iterator cancels."""
        request = RequestSettings(**settings)
        if request.candidates > request.n:
            raise RequestError("The best of several candidates cannot be streamed. Use max_tries instead.", "best_of")
        return self.events(self.planner.jobs([prompt], request))

    def update_weights(self, weights: str | os.PathLike[str] | NamedTensors) -> str:
        """Serve the weights of a checkpoint's folder, or tensors named as in one. Return the rows' new `actor_hash`.

        Requests that have begun finish on the old weights. After an error the old weights serve on.
        """
        update: UpdateFromDisk | UpdateFromTensors = (
            UpdateFromDisk(os.fspath(weights)) if isinstance(weights, str | os.PathLike) else UpdateFromTensors(weights)
        )
        return str(self.engine_thread.operate(update).hashes["actor_hash"])

    def sleep(self, level: int = 1) -> None:
        """Finish the accepted requests, and free the GPU. Level 1 keeps the weights in host memory; 2 drops them."""
        self.engine_thread.operate(Sleep(level))

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Wake "weights", "kv_cache", or by default both. Requests are served once both are awake."""
        self.engine_thread.operate(Wake.of(tags))

    def is_sleeping(self) -> bool:
        return bool(self.config.state.asleep)

    def load_lora_adapter(self, lora_name: str, lora_path: str | os.PathLike[str], load_inplace: bool = False) -> None:
        """Serve an adapter to the calls with `model=lora_name`. Earlier calls finish first, on the earlier weights."""
        self.engine_thread.operate(LoadAdapter(lora_name, os.fspath(lora_path), load_inplace))

    def unload_lora_adapter(self, lora_name: str) -> None:
        self.engine_thread.operate(UnloadAdapter(lora_name))

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        """Run jobs from `planner`, which may differ in their settings, and return their results."""
        by_job = {event.job: event for event in self._events(jobs) if isinstance(event, Result)}
        results = [by_job[job] for job in jobs]
        if failed := [result for result in results if result.status != "ok"]:
            raise GenerationError(failed[0].error or _CLOSED, results=results)
        return results

    def events(self, jobs: Sequence[Job]) -> Generator[Event, None, None]:
        """Yield the jobs' events. The first failure raises, and cancels the other jobs."""
        with closing(self._events(jobs)) as events:
            for event in events:
                if isinstance(event, Result) and event.status != "ok":
                    raise GenerationError(event.error or _CLOSED)
                yield event

    def _events(self, jobs: Sequence[Job]) -> Generator[Event, None, None]:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.engine_thread.submit(jobs, events.put)
        unfinished = len(jobs)
        try:
            while unfinished:
                event = events.get()
                unfinished -= isinstance(event, Result)
                yield event
        finally:
            if unfinished:
                for request_id in {job.request_id for job in jobs}:
                    self.engine_thread.cancel(request_id)

    def close(self) -> None:
        self.engine_thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
