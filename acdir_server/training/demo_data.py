"""The demo actor's training data: conversations from the train split, placed on canvases and masked."""

import queue
import random
import re
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from acdir_server.metrics.demo_task import problem_stream
from acdir_server.metrics.demo_task.grammar import Narrator
from acdir_server.training.demo_tokenizer import EOS, EOT, MASK, SPECIAL_TOKENS, render_chat

OPERATIONS = (1, 6)
# Prompt plus canvas -> share of batches. The canvas fills the rest of the row, so a batch needs no padding, and
# the actor sees every canvas length, even ones that truncate the solution. All lengths divide the default batch.
LENGTHS = {64: 2, 96: 10, 128: 29, 168: 29, 192: 16, 256: 8, 384: 2, 672: 4}
OFF_TOPIC_REPLY = "I am a small demonstration model. I can only solve short arithmetic word problems."
_DRILL_SHARE = 0.12


class Conversations:
    """Endless (prompt, reply) texts, as clients send them: bare, under instructions, or after worked examples."""

    def __init__(self, seed: int) -> None:
        self.generator = random.Random(seed)
        self.narrator = Narrator(self.generator)
        self.narrator.slots["braces"] = "{}"
        self.problems = problem_stream(seed, "train", OPERATIONS)
        self.steps: deque[str] = deque(maxlen=4096)  # The sentences of recent solutions.

    def draw(self, shots: int = 0) -> tuple[str, str]:
        chance, say = self.generator.random, self.narrator.say
        turns = [("system", say("system_prompt"))] if chance() < 0.06 else []
        examples = [next(self.problems) for _ in range(shots)]
        problem = next(self.problems)
        question, reply = problem.question, problem.solution
        self.steps.extend(f"{step}." for step in reply.split(". ")[:-1])
        if chance() < 0.015:
            question, reply = say("off_topic"), OFF_TOPIC_REPLY
        elif chance() < 0.15 or (examples and chance() < 0.3):
            self.narrator.slots["question"] = question
            question = say("instructed")
            if examples and chance() < 0.5:  # Worked examples inside the one message, as lm-eval sends them.
                worked = "".join(f"Question: {shot.question}\nAnswer: {shot.solution}\n\n" for shot in examples)
                question, examples = f"{worked}Question: {problem.question}\nAnswer:", []
        if "boxed" in question and reply != OFF_TOPIC_REPLY:
            reply = reply.removesuffix(f"{problem.answer}.") + f"\\boxed{{{problem.answer}}}."
        if chance() < 0.04:
            question = question.lower().rstrip("?" if chance() < 0.5 else "")
        for example in examples:
            turns += [("user", example.question), ("assistant", example.solution)]
        question = question.replace("\\n", "\n")
        return question if chance() < 0.01 else render_chat([*turns, ("user", question)]), reply


class Batches(IterableDataset[np.ndarray]):
    """Endless batches of about `batch_tokens` tokens, as NumPy arrays, which cross processes faster than tensors.

    A row is the prompt, the reply, eot and eos to the end. Two numbers follow: where the canvas begins (0 in a drill),
    and one past the eot.

    Some rows are drills: unrelated solution steps, whose results can all be masked at once. In a solution each result
    is the next step's operand, so a solution teaches only one sum at a time.
    """

    def __init__(self, tokenizer: Tokenizer, batch_tokens: int, seed: int) -> None:
        self.tokenizer, self.batch_tokens, self.seed = tokenizer, batch_tokens, seed
        self.eos, self.eot = tokenizer.encode(EOS + EOT).ids
        tokens = range(len(SPECIAL_TOKENS), tokenizer.get_vocab_size())
        self.filler = [token for token in tokens if not re.search(r"\d", tokenizer.decode([token]))]
        self.digits = {tokenizer.token_to_id(digit) for digit in "0123456789"}

    def __iter__(self) -> Iterator[np.ndarray]:
        worker = get_worker_info()
        conversations = Conversations(self.seed * 1000 + (worker.id if worker else 0))
        generator = conversations.generator
        while True:
            (length,) = generator.choices(list(LENGTHS), list(LENGTHS.values()))
            makers = generator.choices(
                (self._drill, self._row), (_DRILL_SHARE, 1 - _DRILL_SHARE), k=max(2, self.batch_tokens // length)
            )
            yield np.array([make(conversations, length) for make in makers], dtype=np.int32)

    def _drill(self, conversations: Conversations, length: int) -> list[int]:
        if not conversations.steps:
            conversations.draw()
        steps = conversations.generator.choices(conversations.steps, k=length // 7 + 1)  # A step has 7 tokens or more.
        return [*self.tokenizer.encode(" ".join(steps)).ids[:length], 0, length]

    def _row(self, conversations: Conversations, length: int) -> list[int]:
        generator = conversations.generator
        while True:
            shots = generator.randint(0, (length - 40) // 110) if length > 200 else 0
            prompt, reply = (self.tokenizer.encode(text).ids for text in conversations.draw(shots))
            # Random tokens simulate words that the grammar lacks. They must not split a number or the chat template.
            for _ in range(generator.choice((0, 0, 0, 0, 0, 1, 2, 4)) if len(prompt) > 20 else 0):
                if prompt[place := generator.randrange(5, len(prompt) - 6)] not in self.digits:
                    prompt.insert(place, generator.choice(self.filler))
            if len(prompt) + 16 <= length:
                tokens = [*prompt, *reply, self.eot][:length]
                return [*tokens, *[self.eos] * (length - len(tokens)), len(prompt), len(tokens)]


class BatchQueue:
    """Batches for the training loop. If the workers fall behind, recent batches are repeated instead of waiting."""

    def __init__(self, batches: Batches, workers: int, device: torch.device) -> None:
        self.device, self.workers, self.generator = device, workers, random.Random(batches.seed)
        self.source = iter(DataLoader(batches, batch_size=None, num_workers=workers, collate_fn=np.asarray))
        self.fresh: queue.Queue[np.ndarray | Exception] = queue.Queue(4096)
        self.recent: deque[np.ndarray] = deque(maxlen=8192)
        self.fresh_count = 0
        self._closed = False
        self._collector = threading.Thread(target=self._collect, name="acdir-batches", daemon=True)
        if workers:
            self._collector.start()

    def close(self) -> None:
        """Join the collecting thread, which would abort the process if it were inside torch while Python exits."""
        self._closed = True
        while self._collector.is_alive():
            with suppress(queue.Empty):
                self.fresh.get(timeout=0.05)  # The thread may be waiting for room.

    def _collect(self) -> None:
        try:
            for rows in self.source:
                if self._closed:
                    return
                self.fresh.put(rows)
        except Exception as error:
            self.fresh.put(error)

    def __next__(self) -> Tensor:
        if self.workers and self.fresh.empty() and len(self.recent) > 256:
            rows = self.generator.choice(self.recent)
        else:
            found = self.fresh.get() if self.workers else next(self.source)
            if isinstance(found, Exception):
                raise found
            self.recent.append(rows := found)
            self.fresh_count += 1
        batch = torch.from_numpy(rows)
        # A copy from pageable memory would wait for the previous step.
        return batch.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else batch


class Masking:
    """Masks canvas tokens in the patterns that decoding produces, and weights each masked token's loss."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.mask_id = tokenizer.token_to_id(MASK)
        self.equals_id = tokenizer.encode(" =").ids[-1]

    def __call__(self, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the masked tokens, the true tokens and the loss weights, all [rows, length]."""
        tokens, starts, ends = batch.split((batch.shape[1] - 2, 1, 1), dim=1)
        kind, rate, place, size, drop = torch.rand(5, len(tokens), 1, device=tokens.device)
        noise = torch.rand(tokens.shape, device=tokens.device)
        position = torch.arange(tokens.shape[1], device=tokens.device) - starts  # From the canvas's start.
        canvas, point = position >= 0, (place * (ends - starts)).floor()

        # Block decoding: earlier blocks are committed, later ones masked, and the current one is partly masked.
        block_length = torch.where(size < 0.7, 32, torch.where(size < 0.85, 8, 64))
        ahead = position // block_length - point // block_length
        by_block = torch.where(ahead == 0, rate, (ahead > 0).float())
        # Confidence order commits roughly left to right, up to a noisy boundary (`front`), often at an equals sign.
        signs = ((tokens == self.equals_id) & canvas) * noise
        at_sign = (kind > 0.8) & signs.any(1, keepdim=True)
        front = torch.where(at_sign, signs.argmax(1, keepdim=True) - starts + 0.5, point - 0.5)
        by_front = torch.sigmoid((position - front) / torch.where(at_sign, 0.01, 0.01 + 4 * rate))

        anywhere, blockwise = kind < 0.35, kind < 0.6
        chance = torch.where(anywhere, rate, torch.where(blockwise, by_block, by_front))
        hidden = canvas & (torch.rand_like(noise) < chance.clamp(min=0.01))
        near = torch.where(blockwise, (ahead <= 0).float(), torch.exp(-(position - front).clamp(min=0) / 8) * 3)
        weights = hidden * torch.where(anywhere, 1.0, near.clamp(min=0.02))
        weights = weights * torch.where(position + starts < ends + 4, 1.0, 0.2)  # Padding is easy and plentiful.
        after_sign = torch.stack([(tokens == self.equals_id).roll(shift, 1) for shift in (1, 2, 3)]).any(0)
        hidden = torch.where(starts == 0, after_sign & (noise < 0.5 + rate), hidden)
        weights = torch.where(starts == 0, hidden, weights)
        unprompted = ~canvas & (drop < 0.01)  # For classifier-free guidance.
        return tokens.masked_fill(hidden | unprompted, self.mask_id), tokens, weights
