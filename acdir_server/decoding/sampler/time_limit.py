"""Stops a plug-in that loops without giving control back. It runs in the engine's thread, so all requests wait."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any


class OutOfTime(BaseException):
    """Not an `Exception`, so that the plug-in's own handlers let it through."""


@contextmanager
def time_limit(seconds: float, code: CodeType) -> Iterator[None]:
    """After `seconds`, raise `OutOfTime` at the next line of a file in the folder of `code`.

    There is no limit under a debugger, which needs the thread's one trace function.
    """
    deadline, folder = time.monotonic() + seconds, os.path.dirname(code.co_filename) + os.sep

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        if time.monotonic() > deadline:
            raise OutOfTime(f"it ran for {seconds:g} s without yielding a pass")
        return on_line

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        return on_line if frame.f_code.co_filename.startswith(folder) else None

    if sys.gettrace() is None:
        sys.settrace(on_call)
    try:
        yield
    finally:
        if sys.gettrace() is on_call:
            sys.settrace(None)
