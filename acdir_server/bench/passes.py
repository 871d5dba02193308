"""The steps and passes that a fixed schedule takes, whatever the weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from acdir_server.bench.workloads import Call
from acdir_server.decoding.schedule import Schedule, schedule_of
from acdir_server.jobs import Job
from acdir_server.metrics.physical_limit import Pass
from acdir_server.networks.card import ActorCard
from acdir_server.planner import Planner, Raw
from acdir_server.settings import RequestSettings


class Step(NamedTuple):
    """One step of a block. Positions count from the prompt's start; a block-causal block may begin in the prompt."""

    start: int
    stop: int
    is_first: bool
    share: int


def job_of(call: Call, planner: Planner) -> Job:
    prompt: Any = call.prompt
    return planner.jobs([prompt if call.is_chat else Raw(prompt)], RequestSettings(**call.settings))[0]


def steps_of(job: Job, card: ActorCard | None = None) -> Iterator[Step]:
    """Yield the steps of the job's fixed schedule for the model's card, or for LLaDA if there is no card."""
    settings, offset = job.settings, len(job.prompt.ids)
    even = Schedule(settings.gen_length, settings.block_length, settings.block_steps)
    schedule = schedule_of(settings, card, offset) if card else even
    for block in range(schedule.blocks):
        start, stop = offset + schedule.start(block), offset + schedule.stop(block)
        masks, step = stop - start, 0
        while masks:
            share = min(schedule.share(block, step), masks)
            yield Step(start - (0 if block else schedule.lead), stop, step == 0, share)
            masks, step = masks - share, step + 1


def passes_of(job: Job, card: ActorCard | None = None) -> Iterator[Pass]:
    mode, whole, stored = job.settings.llada_fast_mode, len(job.prompt.ids) + job.settings.gen_length, 0
    offset, length = len(job.prompt.ids), job.settings.block_length
    if job.settings.algorithm == "autoregressive":
        yield from (Pass(offset if keys == offset else 1, keys, 1) for keys in range(offset, whole))
        return
    if card and card.canvas_length:  # A canvas's first step also encodes the prompt or the previous canvas.
        for start in range(offset, whole, length):
            encoded, stored = start - stored, start
            steps = range(job.settings.max_denoising_steps)
            yield from (Pass(length + encoded * (step == 0), start + length, length) for step in steps)
        return
    for start, stop, is_first, _ in steps_of(job, card):
        if card and card.block_causal:  # A block's first step also caches the prompt or the previous block.
            yield Pass(stop - stored, stop, stop - start)
            stored = start
        else:
            keys = stop if mode == "truncate_future" else whole
            cached = {"dual_cache": stop - start, "block_cache": whole - start}
            fed = keys if is_first else cached.get(mode, keys)
            block, every = (start - offset) // length, job.settings.cache_refresh_blocks
            if is_first and mode in cached and (block % every if every else block):
                fed = (min(stop + length, whole) if mode == "dual_cache" else whole) - start + length
            yield Pass(fed, keys, stop - start)
