"""Messages between the front end and a replica. Several messages are batched into one call."""

from typing import Any, NamedTuple

from acdir_server.engine.operation import Operation
from acdir_server.engine.service import Load
from acdir_server.jobs import Event, Job

Key = tuple[str, int]


def key_of(job: Job) -> Key:
    """Return a key that identifies the job across processes. `Job` compares by identity, which pickling loses."""
    return job.request_id, job.item_index


class Greeting(NamedTuple):
    description: str
    facts: dict[str, Any]  # The engine's part of a stats row.
    batch_size: int
    version: str
    applied: int = 0  # The serial of the last operation that the replica has run.


class Entry(NamedTuple):
    """An operation, numbered by the front end."""

    serial: int
    operation: Operation


class Run(NamedTuple):
    job: Job
    age_s: float  # Sent instead of the job's arrival time, because machines' clocks differ.


class Cancel(NamedTuple):
    key: Key


class Notice(NamedTuple):
    """An event without its `Job`, which the front end already holds."""

    key: Key
    kind: type[Event]
    fields: dict[str, Any]

    @staticmethod
    def of(event: Event) -> "Notice":
        return Notice(key_of(event.job), type(event), {k: v for k, v in vars(event).items() if k != "job"})

    def event(self, job: Job) -> Event:
        return self.kind(job=job, **self.fields)


class News(NamedTuple):
    notices: list[Notice]
    load: Load
