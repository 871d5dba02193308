"""The library's entry point."""

import queue
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from acdir_server.decoding.remask import Rule
from acdir_server.engine.loading.models import Models
from acdir_server.engine.worker import Worker
from acdir_server.errors import GenerationError, RequestError
from acdir_server.jobs import Event, Job, Result
from acdir_server.options import EngineOptions
from acdir_server.planner import Input, Planner
from acdir_server.settings import RequestSettings
from acdir_server.setup import Setup


class Engine:
    """A loaded model. Calls from several threads are batched together.

        with Engine(ckpt_path="GSAI-ML/LLaDA-8B-Instruct") as engine:
            print(engine.generate("What is 12 times 7?", max_tokens=64).text)

    Its keywords are the fields of `EngineOptions`, and those of its methods the fields of `RequestSettings`. A prompt
    is a user's message, a list of messages, or `Raw` text or token ids. `rules` add or replace remask methods.
    """

    def __init__(self, ckpt_path: Any = None, *, rules: Mapping[str, Rule] | None = None, **options: Any) -> None:
        self.setup = Setup(EngineOptions(ckpt_path=ckpt_path, **options))
        self.setup.remask_methods.update(rules or ())
        self.planner = Planner(self.setup)
        self.worker = Worker(self.setup, rules)
        weakref.finalize(self, self.worker.close)

    @property
    def models(self) -> Models:
        """They last until `close`."""
        return self.worker.core.models

    def generate(self, prompt: Input, **settings: Any) -> Result:
        """One answer, or a `GenerationError`."""
        request = RequestSettings(**settings)
        if request.n > 1:
            raise RequestError("generate returns one answer. For several, call generate_many([prompt], n=...).", "n")
        return self.run(self.planner.jobs([prompt], request))[0]

    def generate_many(self, prompts: Sequence[Input], **settings: Any) -> list[Result]:
        """`n` answers for each prompt, in order, decoded together."""
        if isinstance(prompts, str):
            raise RequestError("generate_many takes a list of prompts. For one, call generate.", "prompts")
        return self.run(self.planner.jobs(prompts, RequestSettings(**settings)))

    def stream(self, prompt: Input, **settings: Any) -> Iterator[Event]:
        """Each `Delta` of final text, each `Step` with `trace=True`, and last the `Result`. Closing it cancels."""
        return self.events(self.planner.jobs([prompt], RequestSettings(**settings)))

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        """The results of jobs from `planner`, which may differ in their settings."""
        results = {event.job: event for event in self.events(jobs) if isinstance(event, Result)}
        return [results[job] for job in jobs]

    def events(self, jobs: Sequence[Job]) -> Iterator[Event]:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.worker.submit(jobs, events.put)
        unfinished = len(jobs)
        try:
            while unfinished:
                event = events.get()
                if isinstance(event, Result):
                    unfinished -= 1
                    if event.status != "ok":
                        raise GenerationError(event.error or "The engine was closed before the answer was done.")
                yield event
        finally:
            if unfinished:
                for request_id in {job.request_id for job in jobs}:
                    self.worker.cancel(request_id)

    def close(self) -> None:
        self.worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
