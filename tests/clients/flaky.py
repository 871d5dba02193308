"""`acdir serve` with passes that fail: now and then for no reason, and always for some seeds."""

import itertools
import sys

FAILING_SEED_DIGIT = 9
_PASSES_BETWEEN_FAULTS = 200


def with_faults(service):
    import torch

    runner, passes = service.worker.core.runner, itertools.count(1)
    launch = runner.launch

    def flaky_launch(sequences, *more):
        is_due = next(passes) % _PASSES_BETWEEN_FAULTS == 0 and len(sequences) > 1
        if is_due or any(each.job.settings.seed % 10 == FAILING_SEED_DIGIT for each in sequences):
            raise torch.OutOfMemoryError("out of memory")
        return launch(sequences, *more)

    runner.launch = flaky_launch
    return service


if __name__ == "__main__":
    from acdir_server.commands import main, serve

    load_service = serve.load_service
    serve.load_service = lambda setup: with_faults(load_service(setup))
    sys.exit(main())
