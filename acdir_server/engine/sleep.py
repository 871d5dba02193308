"""Sleep and wake, which lend the GPU's memory to a trainer."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from acdir_server.config.engine_config import EngineConfig
from acdir_server.config.run_state import SLEEP_TAGS, WEIGHTS
from acdir_server.engine.operation import Operation
from acdir_server.engine.weight_updates import UpdateFromDisk, check_can_update
from acdir_server.errors import RequestError

if TYPE_CHECKING:
    from acdir_server.engine.core import EngineCore

_GIVE_WEIGHTS = "Give all weights with an update, and then call wake_up again."


@dataclass(frozen=True)
class Sleep(Operation):
    """Free the KV cache and the graphs. Level 1 moves the weights to host memory, and level 2 drops them."""

    level: int = 1
    needs_weights = False
    refuses_later_jobs = True

    def prepare(self, config: EngineConfig) -> Self:
        if self.level not in (1, 2):
            raise RequestError("level is 1, which keeps the weights in host memory, or 2, which drops them.", "level")
        if self.level == 2:
            check_can_update(config, "Sleep at level 2 cannot load the weights again")
        return self

    def apply(self, core: "EngineCore") -> None:
        from acdir_server.engine.residency import release_memory

        release_memory(core, drop_weights=self.level == 2 or core.config.state.weights_dropped)

    def record(self, config: EngineConfig) -> None:
        config.state.asleep = SLEEP_TAGS
        config.state.weights_dropped |= self.level == 2

    def replaces(self, earlier: Operation) -> bool:
        return isinstance(earlier, Sleep) and earlier.level <= self.level


@dataclass(frozen=True)
class Wake(Operation):
    tags: frozenset[str]  # The parts to wake. `prepare` adds those that are awake already.
    precedes_reload: bool = False
    needs_weights = False

    @classmethod
    def of(cls, tags: Collection[str] | None) -> Self:
        """Return the operation that wakes these parts, or all."""
        wanted = frozenset([tags] if isinstance(tags, str) else tags or SLEEP_TAGS)
        if wanted - SLEEP_TAGS:
            raise RequestError(f"tags takes weights and kv_cache, not {min(wanted - SLEEP_TAGS)!r}.", "tags")
        return cls(wanted)

    def prerequisites(self, config: EngineConfig) -> list[Operation]:
        """Before the engine serves again, dropped weights are read from their folder."""
        state = config.state
        if not (state.weights_dropped and state.asleep <= self.tags):
            return []
        reload = [UpdateFromDisk(*state.checkpoint, remedy=_GIVE_WEIGHTS)] if state.checkpoint else []
        return [Wake(SLEEP_TAGS, precedes_reload=True), *reload]

    def prepare(self, config: EngineConfig) -> Self:
        tags = self.tags | (SLEEP_TAGS - config.state.asleep)
        if tags == SLEEP_TAGS and config.state.weights_dropped:
            if not self.precedes_reload:
                raise RequestError(f"Sleep at level 2 dropped weights that came from no folder. {_GIVE_WEIGHTS}")
            tags = frozenset({WEIGHTS})
        return type(self)(tags)

    def apply(self, core: "EngineCore") -> None:
        from acdir_server.engine.residency import restore_memory

        if WEIGHTS in self.tags:  # The graphs hold the weights' addresses, so the cache waits for the weights.
            restore_memory(core, with_cache=self.tags == SLEEP_TAGS)

    def record(self, config: EngineConfig) -> None:
        config.state.asleep = SLEEP_TAGS - self.tags

    def replaces(self, earlier: Operation) -> bool:
        return self.tags == SLEEP_TAGS and isinstance(earlier, Sleep | Wake)
