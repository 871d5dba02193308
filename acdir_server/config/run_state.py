"""What weight updates and sleep have changed since the start. A Ray front end keeps it too."""

from dataclasses import dataclass
from typing import NamedTuple

from acdir_server.errors import EngineAsleepError

WEIGHTS, KV_CACHE = "weights", "kv_cache"
SLEEP_TAGS = frozenset({WEIGHTS, KV_CACHE})


class ServedCheckpoint(NamedTuple):
    name: str  # As stats rows give it.
    folder: str


@dataclass
class RunState:
    checkpoint: ServedCheckpoint | None  # None if the weights came from no folder.
    asleep: frozenset[str] = frozenset()  # The parts that are asleep, among `SLEEP_TAGS`.
    weights_dropped: bool = False  # From sleep at level 2 until all weights are given again.

    def check_awake(self, is_falling_asleep: bool) -> None:
        if self.asleep or is_falling_asleep:
            raise EngineAsleepError("The engine is asleep. Call wake_up, and then send the request again.")
