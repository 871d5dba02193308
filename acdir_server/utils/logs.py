"""The log of a command or a replica."""

import logging
import os

from acdir_server.errors import UsageError

LOG_LEVEL_VARIABLE = "ACDIR_SERVER_LOG_LEVEL"


def set_up_logging() -> None:
    """Set ACDiR's loggers to the level in the environment. Libraries log only warnings and errors."""
    name = os.environ.get(LOG_LEVEL_VARIABLE, "").strip().upper() or "INFO"
    level = logging.getLevelNamesMapping().get("DEBUG" if name == "TRACE" else name)
    if level is None:
        raise UsageError(f"${LOG_LEVEL_VARIABLE} is {name!r}. Set it to debug, info, warning, error or critical.")
    logging.basicConfig(level=max(level, logging.WARNING), format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("acdir_server").setLevel(level)
