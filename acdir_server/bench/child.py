"""Runs `acdir serve` in a subprocess, so that the benchmark's clients do not slow the server."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from acdir_server.client import Client
from acdir_server.errors import UsageError
from acdir_server.options import EngineOptions


@dataclass(frozen=True)
class Child:
    url: str
    start_s: float  # From starting the process to its ready line.

    def health(self) -> dict[str, Any]:
        return Client(self.url, timeout_s=60, use_proxy=False).probe("/health").json()


def as_flags(options: EngineOptions) -> list[str]:
    flags = []
    for name, value in options.named().items():
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            flags += [f"--{name}", *value] if value else []
        elif isinstance(value, dict):
            flags.append(f"--{name}={json.dumps(value)}")
        else:
            flags.append(f"--{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}")
    return flags


@contextmanager
def serving(options: EngineOptions) -> Iterator[Child]:
    command = [sys.executable, "-m", "acdir_server", "serve", "--port=0", "--drain_timeout_s=0", *as_flags(options)]
    quiet = {"ACDIR_SERVER_REQUEST_LOG": "0", "ACDIR_SERVER_STATS_JSONL": ""}
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | quiet) as process:
        try:
            addresses = (re.search(r"ready at (http://\S+)/v1", line) for line in process.stdout or ())
            ready = next(filter(None, addresses), None)
            if ready is None:
                raise UsageError(
                    "The server did not start; its message is above. Correct that, or choose other --cases."
                )
            yield Child(ready[1], time.perf_counter() - began)
        finally:
            process.terminate()
