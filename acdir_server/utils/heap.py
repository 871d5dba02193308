"""Keeping a long-running process's memory flat and its pauses short."""

import ctypes
import gc
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MIN_PAUSE_S = 1.0
_PAUSE_PER_TRIM = 200  # Trimming then takes at most 0.5% of the time, however large the heap is.
_ALLOCATIONS_PER_COLLECTION = 200_000


def tune_heap() -> None:
    """Freeze the garbage collector's objects and start trimming the heap. Call it once, after the models load."""
    gc.collect()
    gc.freeze()  # A full collection over torch's objects would pause every thread for a tenth of a second.
    # glibc keeps freed memory that lies below a live allocation. Other C libraries have no such function.
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim.argtypes = [ctypes.c_size_t]
        threading.Thread(target=_keep_trimming, args=(malloc_trim,), name="acdir-trim", daemon=True).start()


@contextmanager
def rare_collections() -> Iterator[None]:
    """Collect garbage rarely. For thousands of traced answers, the usual collections take a tenth of the time."""
    usual = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _keep_trimming(malloc_trim: Callable[[int], int]) -> None:
    while True:
        began = time.thread_time()
        malloc_trim(0)  # ctypes releases the GIL.
        time.sleep(max(_MIN_PAUSE_S, _PAUSE_PER_TRIM * (time.thread_time() - began)))
