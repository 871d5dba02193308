"""Fitting torch's threads to the cores that other programs leave free.

Those threads spin while they wait for one another, hundreds of times in a pass. When one of them shares its core with
a browser or an evaluation client, two threads are several times slower than one.
"""

import os
import time
from typing import NamedTuple

import psutil
import torch

_INTERVAL_S = 0.2  # The system counts processor time in hundredths of a second.
_TOLERATED_CORES = 0.3  # Other programs may use this much before a thread gives way.


class Usage(NamedTuple):
    moment: float
    cores: int  # That this process may run on.
    foreign_s: float  # Processor time that other processes have had on them; only differences mean anything.


def read_usage() -> Usage:
    times = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        times = [each for core, each in enumerate(times) if core in allowed] or times
    return Usage(time.monotonic(), len(times), sum(each.user + each.system for each in times) - time.process_time())


class CpuThreads:
    """Use it on the thread that runs the passes. It acts in float32 on a CPU, unless the user chose a number."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._most = self._count = torch.get_num_threads()
        chosen = any(os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
        # In 16 bits the number of threads changes the rounding, and a seed would no longer reproduce a reply.
        self._last = read_usage() if (device.type, dtype) == ("cpu", torch.float32) and not chosen else None

    def adapt(self) -> None:
        if self._last and time.monotonic() >= self._last.moment + _INTERVAL_S:
            last, now = self._last, read_usage()
            taken = (now.foreign_s - last.foreign_s) / (now.moment - last.moment)
            self._use(min(max(int(now.cores - taken + _TOLERATED_CORES), 1), self._most))
            self._last = now

    def close(self) -> None:
        """Put the number back, since threads that start later inherit it."""
        self._use(self._most)

    def _use(self, count: int) -> None:
        if count != self._count:  # Setting it empties oneDNN's caches.
            torch.set_num_threads(count)
            self._count = count
