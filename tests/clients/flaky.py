"""`acdir serve` with passes that fail: now and then for no reason, and always for some seeds. It logs its memory."""

import ctypes
import itertools
import re
import sys

import psutil

FAILING_SEED_DIGIT = 9
ONE_ARENA = {"MALLOC_ARENA_MAX": "1"}  # malloc_trim cannot give back the free end of another thread's arena.
_PASSES_BETWEEN_FAULTS = 200
_PASSES_BETWEEN_READINGS = 10


def log_memory():
    """Call it between passes. During one, its tensors and the holes that they leave add anything from 0 to 60 MiB."""
    ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
    sys.stderr.write(f"Resident: {psutil.Process().memory_info().rss} bytes\n")


def logged_memory(log):
    return [int(size) for size in re.findall(r"Resident: (\d+) bytes", log)]


def with_faults(service):
    """Patch the runner's class, since waking from sleep makes a new runner."""
    import torch

    runner, passes = type(service.engine_thread.core.runner), itertools.count(1)
    launch = runner.launch

    def flaky_launch(self, sequences, *more):
        number = next(passes)
        if number % _PASSES_BETWEEN_READINGS == 0:
            log_memory()
        is_due = number % _PASSES_BETWEEN_FAULTS == 0 and len(sequences) > 1
        if is_due or any(each.algorithm.job.settings.seed % 10 == FAILING_SEED_DIGIT for each in sequences):
            raise torch.OutOfMemoryError("out of memory")
        return launch(self, sequences, *more)

    runner.launch = flaky_launch
    return service


if __name__ == "__main__":
    from acdir_server.commands import main, serve

    load_service = serve.load_service
    serve.load_service = lambda config: with_faults(load_service(config))
    sys.exit(main())
