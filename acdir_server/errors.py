"""The errors that callers are meant to handle. Each message names the cause and the remedy."""

from collections.abc import Sequence
from typing import Any

from acdir_server.networks.loader.checkpoint import CheckpointError

__all__ = [
    "CheckpointError",
    "EngineAsleepError",
    "EngineStoppedError",
    "GenerationError",
    "OverloadedError",
    "RequestError",
    "UsageError",
]

MODEL_LOADING = "model_loading"  # The error code of a server that is not ready yet.


class UsageError(ValueError):
    """Options or files that a command or the engine cannot work with."""


class RequestError(ValueError):
    """A request that cannot be honoured as it stands; `param` and `code` are as in OpenAI's errors."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class SamplerError(RequestError):
    """A sampler plug-in raised, or broke a rule. Only its request fails."""


class OverloadedError(RuntimeError):
    """Too many sequences are waiting. The same request may succeed later."""


class GenerationError(RuntimeError):
    """One accepted request failed. The engine keeps running.

    If several jobs ran together, `results` has each job's `Result` in order, and `status` shows which jobs failed.
    """

    def __init__(self, *message: object, results: Sequence[Any] = ()) -> None:
        super().__init__(*message)
        self.results = list(results)


class EngineStoppedError(RuntimeError):
    """The engine has failed or was closed, and takes no more work."""


class EngineAsleepError(RuntimeError):
    """The engine takes no requests until it is woken."""
