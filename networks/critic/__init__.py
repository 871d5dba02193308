"""The critic: its config, its network and its files."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .inputs import AnswerVerdict, Verdict, VisibleSet
    from .network import Critic

__all__ = ["AnswerVerdict", "Critic", "Verdict", "VisibleSet"]


def __getattr__(name: str) -> Any:
    # Import the network lazily, because the config is read before torch is imported.
    if name in __all__:
        return getattr(importlib.import_module(".network", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
