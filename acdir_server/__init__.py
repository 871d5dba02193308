"""ACDiR: an inference server for diffusion LLMs, in which a critic masks doubtful tokens again."""

from typing import TYPE_CHECKING, Any

from acdir_server.version import __version__

if TYPE_CHECKING:
    from acdir_server.engine.engine import Engine

__all__ = ["Engine", "__version__"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `acdir --help` and the HTTP clients must not pay.
    if name == "Engine":
        from acdir_server.engine.engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
