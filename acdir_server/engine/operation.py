"""A change to a running engine, such as new weights, an adapter or sleep."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

from acdir_server.config.engine_config import EngineConfig
from acdir_server.config.run_state import WEIGHTS
from acdir_server.errors import RequestError

if TYPE_CHECKING:
    from acdir_server.engine.core import EngineCore


class Operation(ABC):
    """Operations run one at a time. Requests accepted earlier finish first, and later ones wait.

    An operation is pickled for each replica, and a Ray front end has no torch, so import the engine inside `apply`.
    `RequestError`, `UsageError` and `CheckpointError` reach an HTTP client as a 400.
    """

    needs_weights: ClassVar[bool] = True  # Whether it is refused while the weights are asleep.
    refuses_later_jobs: ClassVar[bool] = False

    def prerequisites(self, config: EngineConfig) -> list["Operation"]:
        """Return the operations to run first. No other caller's operation comes between them and this one."""
        return []

    def admit(self, config: EngineConfig) -> Self:
        """Return the prepared operation, if the engine's state allows it."""
        if self.needs_weights and WEIGHTS in config.state.asleep:
            raise RequestError("The weights are asleep. First call wake_up, with the tag weights or with none.")
        return self.prepare(config)

    def prepare(self, config: EngineConfig) -> Self:
        """Refuse a bad call, and return the operation to run. Called once, in the caller's process, before draining."""
        return self

    def check(self, config: EngineConfig) -> None:  # noqa: B027
        """Raise if a Ray replica cannot run the operation, as when its node lacks a file. No replica then runs it."""

    @abstractmethod
    def apply(self, core: "EngineCore") -> None:
        """Change an idle engine, on its thread. After an error the engine must be as it was, since it serves on.

        Raise `EngineStoppedError` if it is not. The engine then fails.
        """

    def record(self, config: EngineConfig) -> None:  # noqa: B027
        """Note the change in a config, after `apply`: in each engine's, and in a Ray front end's."""

    def replaces(self, earlier: "Operation") -> bool:
        """Return whether a restarted replica may skip `earlier`. `apply` must then work whether or not that ran."""
        return False


AnyOperation = TypeVar("AnyOperation", bound=Operation)
