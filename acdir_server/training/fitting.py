"""Fits one of the critic's networks, with checkpoints."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from acdir_server.training.batch_cycle import BatchCycle
from acdir_server.training.optimizer import Optimizer
from acdir_server.training.progress import Progress
from acdir_server.training.run import TrainingRun

Batch = TypeVar("Batch")
_WARMUP_STEPS = 50
_LEAST_KEPT_BYTES = 2**31


class Plan(NamedTuple):
    stage: str  # Also the checkpoint's name.
    steps: int
    batch: int  # Examples in a step, over all ranks.
    reuse: int  # How often a batch is trained on.
    learning_rate: float


def fit(
    run: TrainingRun,
    plan: Plan,
    optimizer: Optimizer,
    examples: Callable[[range], Batch],
    loss: Callable[[Batch], Tensor],
) -> None:
    """Run or resume the steps. `examples` builds the examples of these numbers, and `loss` sums over them."""
    network, ranks, rank_rows = optimizer.module, run.ranks, run.ranks.share(plan.batch)
    state = optimizer.tensors()
    notes = run.workspace.restore(plan.stage, state) or {"steps": 0}
    ranks.gather([])  # A barrier: every rank reads before any rank writes.

    def build(number: int) -> Batch:
        torch.manual_seed(run.seed(plan.stage, number, ranks.index))
        return examples(range(number * plan.batch + rank_rows.start, number * plan.batch + rank_rows.stop))

    batches = BatchCycle[Batch](plan.steps, plan.reuse, _batches_to_keep(run, plan.batch))
    progress, losses, saved = Progress(plan.stage, notes["steps"], plan.steps), [], time.monotonic()
    for step in range(notes["steps"], plan.steps):
        if rank_rows:
            batch = batches.batch(step, build)
            torch.manual_seed(run.seed("loss", step, ranks.index))
            network.train()
            total = loss(batch)
            network.eval()
            (total / plan.batch).backward()
            losses.append(total.detach() / len(rank_rows))
        ranks.sum_gradients(network)
        optimizer.step(plan.learning_rate * rate_share(step, plan.steps))
        if step + 1 == plan.steps or time.monotonic() - saved >= run.save_seconds:
            optimizer.check_finite()
            if ranks.leads:
                run.workspace.write(plan.stage, state, {"steps": step + 1})
            saved = time.monotonic()
        if losses and progress.due(step + 1):
            progress.show(step + 1, f"loss {statistics.fmean(torch.stack(losses).tolist()):.3f}")
            losses.clear()


def rate_share(step: int, steps: int) -> float:
    """Return the learning rate's multiplier: warm-up, a plateau, then linear decay over the last two thirds."""
    return min((step + 1) / _WARMUP_STEPS, 1, 1.5 * (1 - step / steps))


def _batches_to_keep(run: TrainingRun, batch: int) -> int:
    """Return how many batches of hidden states fit in half of a GPU's free memory, or in 2 GiB on a CPU."""
    card, length, room = run.engine.config.card, run.engine.planner.defaults.gen_length, _LEAST_KEPT_BYTES
    if run.device.type == "cuda":
        torch.cuda.empty_cache()
        room = torch.cuda.mem_get_info(run.device)[0] // 2
    return max(room // (batch * length * (len(card.hidden_layers) + 1) * card.width * torch.bfloat16.itemsize), 1)
