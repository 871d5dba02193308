"""Adapts torch's thread count to the cores that other programs leave free.

Torch's threads spin-wait for one another hundreds of times per pass. If one thread shares its core with a browser
or an evaluation client, two threads are several times slower than one.
"""

import os
import time
from typing import NamedTuple

import psutil
import torch

_INTERVAL_S = 0.2  # The OS counts CPU time in hundredths of a second.
_TOLERATED_CORES = 0.3  # Other programs may use this many cores before a thread is dropped.


class Usage(NamedTuple):
    moment: float
    cores: int  # The number of cores that this process may run on.
    foreign_s: float  # Other processes' CPU time on those cores; only differences are meaningful.


def read_usage() -> Usage:
    times = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        times = [cpu for core, cpu in enumerate(times) if core in allowed] or times
    return Usage(time.monotonic(), len(times), sum(cpu.user + cpu.system for cpu in times) - time.process_time())


class CpuThreads:
    """Call from the thread that runs passes. Active only for float32 on a CPU, with no thread count set by the user."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._max_threads = self._count = torch.get_num_threads()
        chosen = any(os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
        # In 16-bit dtypes the thread count changes rounding, so a seed would no longer reproduce a reply.
        self._last = read_usage() if (device.type, dtype) == ("cpu", torch.float32) and not chosen else None

    def adapt(self) -> None:
        if self._last and time.monotonic() >= self._last.moment + _INTERVAL_S:
            last, now = self._last, read_usage()
            taken = (now.foreign_s - last.foreign_s) / (now.moment - last.moment)
            self._use(min(max(int(now.cores - taken + _TOLERATED_CORES), 1), self._max_threads))
            self._last = now

    def close(self) -> None:
        """Restore the thread count, which threads that start later inherit."""
        self._use(self._max_threads)

    def _use(self, count: int) -> None:
        if count != self._count:  # Setting the thread count clears oneDNN's caches.
            torch.set_num_threads(count)
            self._count = count
