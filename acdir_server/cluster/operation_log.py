"""The operations that the replicas have run, which a restarted replica must repeat before it serves."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from acdir_server.cluster.link import Link
from acdir_server.cluster.messages import Entry
from acdir_server.engine.operation import Operation
from acdir_server.errors import EngineStoppedError

log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LAST_RETRY_S = 1.0, 60.0
_UNKNOWN = -1  # In place of a serial, after a call whose answer was lost.


class OperationLog:
    """A replica gets jobs only while its last operation is the log's last, so all answers come from one model."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._entries: list[Entry] = []
        self._serial = 0
        self._abandoned: set[int] = set()  # Failed operations. A replica that was cut off may still have run one.
        self._catching_up: dict[Link, asyncio.Task[None]] = {}
        self._stuck: set[Link] = set()  # The replicas whose last attempt to catch up failed.

    def is_current(self, link: Link) -> bool:
        return link.greeting.applied == (self._entries[-1].serial if self._entries else 0)

    def serves(self, link: Link) -> bool:
        return link.is_up and self.is_current(link)

    def may_serve_soon(self, link: Link) -> bool:
        return link.is_up and link not in self._stuck

    async def check(self, links: Sequence[Link], operation: Operation) -> None:
        """Raise the error of any replica that cannot run the operation."""
        calls = (link.call_while_up("check", operation) for link in links if link.is_up)
        for failure in await asyncio.gather(*calls, return_exceptions=True):
            if failure and not isinstance(failure, ConnectionError):
                raise failure

    async def run(self, links: Sequence[Link], operation: Operation) -> None:
        """Run the operation on the idle replicas. If any succeeds, log the operation, and the others catch up."""
        self._serial += 1
        kept = [entry for entry in self._entries if not operation.replaces(entry.operation)]
        entries, up = [*kept, Entry(self._serial, operation)], [link for link in links if link.is_up]
        failures = await asyncio.gather(*(self._send(link, entries) for link in up))
        has_run = None in failures
        if has_run:
            self._entries = entries
        else:
            self._abandoned.add(self._serial)
        for link in links:
            self.catch_up(link)
        if not has_run:
            refusals = (each for each in failures if each and not isinstance(each, ConnectionError))
            raise next(refusals, EngineStoppedError("No replica answered, so nothing changed. Try again soon."))

    def catch_up(self, link: Link) -> None:
        """Bring a replica up to date in the background, trying again for as long as it is up."""
        self._stuck.discard(link)
        if earlier := self._catching_up.pop(link, None):
            earlier.cancel()
        if link.is_up and not self.is_current(link):
            self._catching_up[link] = asyncio.create_task(self._keep_trying(link))

    def close(self) -> None:
        for task in self._catching_up.values():
            task.cancel()

    async def _keep_trying(self, link: Link) -> None:
        pause_s = _FIRST_RETRY_S
        while link.is_up and (failure := await self._send(link, self._entries)):
            log.error("Replica %d gets no requests until it has the others' model. %s", link.index, failure)
            self._stuck.add(link)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LAST_RETRY_S)
        self._stuck.discard(link)
        self._on_change()

    async def _send(self, link: Link, entries: list[Entry]) -> Exception | None:
        """Have the replica run the entries that it lacks, and return its error if it fails."""
        failure: Exception | None
        try:
            if link.greeting.applied == _UNKNOWN:
                link.greeting, _ = await link.call_while_up("operate", [])
            if link.greeting.applied in self._abandoned:
                await link.call_while_up("retire")
                return ConnectionError("It ran an operation that failed on the others, and is restarting.")
            link.greeting, failure = await link.call_while_up("operate", entries)
        except ConnectionError as error:
            link.greeting = link.greeting._replace(applied=_UNKNOWN)
            return error
        return failure
