"""The real server, in which a request's seed, or one token in its prompt, brings on a fault."""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path

FOLDER_VARIABLE = "FAULT_FOLDER"
POISON = "\x01"  # Its embedding is NaN.
NEVER_FITS, FITS_ALONE, KILLS_THE_DEVICE, HELD, HELD_REPLY = 1001, 1002, 1003, 1004, 2000
CACHE_TOKENS = 1000  # As if memory held no more.
HELD_PASS = 3  # A HELD request's pass of this number lasts while the file "held" exists in the folder.


def hold():
    held = Path(os.environ[FOLDER_VARIABLE]) / "held"
    held.touch()
    while held.exists():
        time.sleep(0.005)


def hold_replies():
    """A HELD_REPLY request is held while its first text or log-probabilities are rendered."""
    from acdir_server.api.replies import ReplyBuilder

    render, seen = ReplyBuilder._choice, set()

    def held_render(self, job, text, logprobs):
        if job.settings.seed == HELD_REPLY and (logprobs or text.get("text")) and job.request_id not in seen:
            seen.add(job.request_id)
            hold()
        return render(self, job, text, logprobs)

    ReplyBuilder._choice = held_render


def with_faults(service, config):
    import torch

    core = service.engine_thread.core
    core.capacity = replace(core.capacity, cache_slots=CACHE_TOKENS)
    runner = core.runner
    launch = runner.launch
    with torch.inference_mode():
        runner.models.actor.wte.weight[config.tokenizer.encode(POISON)] = torch.nan

    def lost_device():
        raise RuntimeError("CUDA error: unspecified launch failure")

    def faulty_launch(sequences, *more):
        seeds = {each.algorithm.settings.seed: each.algorithm for each in sequences}
        if NEVER_FITS in seeds or (FITS_ALONE in seeds and len(sequences) > 1):
            raise torch.OutOfMemoryError("out of memory")
        if KILLS_THE_DEVICE in seeds:
            runner.recover = lost_device
            lost_device()
        if HELD in seeds and seeds[HELD].passes + 1 == HELD_PASS:
            hold()
        return launch(sequences, *more)

    runner.launch = faulty_launch
    return service


if __name__ == "__main__":
    from acdir_server.commands import main, serve

    load_service = serve.load_service
    serve.load_service = lambda config: with_faults(load_service(config), config)
    hold_replies()
    sys.exit(main())
