"""A drafter's training text: the model's greedy replies to the user's questions, and then to questions it invents.

A few thousand replies would soon be memorised. An invented question keeps the first words of a real one.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from acdir_server.training.actor.examples import Examples, generator_for
from acdir_server.training.actor.network import Network
from acdir_server.training.actor.writing import continued
from acdir_server.training.clock import Clock
from acdir_server.training.progress import Progress
from acdir_server.training.workspace import Workspace

INVENTED_TOKENS = 96  # The most that the model adds to a question.
_KEPT_TOKENS = (4, 24)  # Of a real question.
_TEMPERATURE = 0.8
_SHARE_OF_TIME = 0.22


@dataclass(frozen=True)
class OwnReplies:
    network: Network
    workspace: Workspace
    clock: Clock
    gen_length: int
    ends: tuple[int, ...]
    closing: Sequence[int]  # What the chat template puts between a question and its reply.
    at_once: int
    seed: int

    def for_validation(self, questions: Examples) -> Examples:
        return self._stored("validation") or self._write("validation", questions)

    def for_training(self, questions: Examples, question_lengths: Tensor, count: int) -> Examples:
        """Return `count` replies, or as many as fit into their share of the time. Each round is saved."""
        parts: list[Examples] = []
        while stored := self._stored(f"replies-{len(parts)}"):
            parts.append(stored)
        done, deadline = sum(map(len, parts)), self.clock.deadline(_SHARE_OF_TIME)
        if parts and (time.monotonic() > deadline or self.workspace.has("training")):
            return Examples.join(parts)
        progress = Progress("writing replies", done, count, deadline)
        while done < count:
            size = min(self.at_once, count - done)
            if done < len(questions):
                prompts = questions[torch.arange(done, min(done + size, len(questions)))]
            else:
                prompts = self._invent(questions, question_lengths, size, done)
            parts.append(self._write(f"replies-{len(parts)}", prompts))
            done += len(prompts)
            if time.monotonic() > deadline:
                progress.show(done, is_last=True)
                break
            if progress.due(done):
                progress.show(done)
        return Examples.join(parts)

    def _stored(self, name: str) -> Examples | None:
        if not (stored := self.workspace.read(name)):
            return None
        self.clock.resume(stored[1]["seconds"])
        return Examples(**stored[0])

    def _write(self, name: str, prompts: Examples) -> Examples:
        parts = prompts.split(self.at_once)
        examples = Examples.join([continued(self.network, part, self.gen_length, self.ends) for part in parts])
        self.workspace.write(name, examples.tensors(), {"seconds": self.clock.seconds})
        return examples

    def _invent(self, questions: Examples, question_lengths: Tensor, count: int, done: int) -> Examples:
        generator = generator_for(self.seed, "openings", done)
        numbers = torch.randint(len(questions), (count,), generator=generator)
        real, lengths = questions[numbers], question_lengths[numbers]
        kept = torch.minimum(torch.randint(*_KEPT_TOKENS, (count,), generator=generator), (lengths + 1) // 2)
        cuts = (real.lengths - len(self.closing) - lengths + kept).clamp(min=1)
        ids = real.padded(0)
        openings = Examples(ids[torch.arange(ids.shape[1]) < cuts[:, None]].int(), cuts, cuts)
        generator = generator_for(self.seed, "questions", done, device=self.network.device)
        invented = continued(self.network, openings, INVENTED_TOKENS, self.ends, _TEMPERATURE, generator)
        rows = [row.tolist() for row in invented.tokens.split(invented.lengths.tolist())]
        return Examples.of([[*(row[:-1] if row[-1] in self.ends else row), *self.closing] for row in rows])
