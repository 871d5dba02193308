"""The cases' requests. All but the demo's use a fixed schedule, so the work does not depend on the weights."""

import functools
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acdir_server.errors import UsageError
from acdir_server.metrics.datafile import Item, ask, read_items
from acdir_server.metrics.demo_task import problems
from acdir_server.metrics.public_sets import PUBLIC_SETS

FIXED: dict[str, Any] = {"ignore_eos": True, "unmask_policy": "confidence", "remask_method": "actor_only"}
# The critic runs at every step but never remasks, because the remask rate would depend on the weights.
QUIET_CRITIC = {"remask_method": "count_set", "count_logit_bias": "1000,0,0", "force_remask_window": 1, "max_tries": 1}


@dataclass(frozen=True)
class Call:
    prompt: list[int] | list[dict[str, str]]
    settings: dict[str, Any]
    arrival_s: float = 0.0
    options: tuple[int, ...] = ()  # If set, the call scores these tokens after the prompt instead of generating.

    @property
    def items(self) -> list[dict[str, Any]]:
        return [{"context": self.prompt, "continuation": [option]} for option in self.options]

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt[0], dict)


def random_prompts(count: int, tokens: int, settings: dict[str, Any], seed: int = 0) -> list[Call]:
    """Return calls with random prompts. Prompts differ between workloads, to avoid prefix cache hits."""
    draw = random.Random(f"{count} {tokens} {seed}")
    return [Call(draw.choices(range(32, 127), k=tokens), settings) for _ in range(count)]


def multiple_choice(count: int, mean_tokens: int = 700) -> list[Call]:
    """Return calls sized like 5-shot MMLU: four one-token options. Prompt lengths repeat every eight calls."""
    draw, lengths = random.Random(0), [mean_tokens * (9 + 2 * (index % 8)) // 16 for index in range(count)]
    return [Call(draw.choices(range(32, 127), k=length), {}, options=(65, 66, 67, 68)) for length in lengths]


def demo_problems(count: int) -> list[Call]:
    return [Call(ask(problem.question), {"remask_method": "actor_only"}) for problem in problems(count)]


def questions(data: Path | None, count: int, settings: dict[str, Any]) -> list[Call]:
    return [Call(item.messages, settings) for item in _items(data, count)]


def traffic(data: Path | None, count: int, seconds: float, with_critic: bool) -> list[Call]:
    """Return zero-shot and four-shot questions with mixed settings, arriving at random within `seconds`."""
    draw = random.Random(0)
    items = _items(data, count + 4)
    shots = [
        message
        for item in items[:4]
        for message in (*ask(item.question), {"role": "assistant", "content": item.solution or item.references[0]})
    ]
    calls = []
    for item in items[4:]:
        mode = draw.choices(("dual_cache", "block_cache", "full_window", "truncate_future"), (13, 1, 1, 1))[0]
        settings = {
            **FIXED,
            "llada_fast_mode": mode,
            "gen_length": draw.choice((96, 128, 200, 256) if mode == "dual_cache" else (48, 64)),
            "block_length": draw.choice((16, 32, 32, 64)),
            **draw.choice(({}, {}, {"temperature": 0.7}, {"temperature": 0.7, "top_p": 0.95})),
            **(QUIET_CRITIC if draw.random() < 0.25 and with_critic else {}),
        }
        calls.append(Call(draw.choice(([], shots)) + item.messages, settings, draw.uniform(0, seconds)))
    return sorted(calls, key=lambda call: call.arrival_s)


def _items(data: Path | None, count: int) -> list[Item]:
    items = _read(data)
    if len(items) < count:
        raise UsageError(f"This case needs {count} questions, and {data} has {len(items)}. Give a larger --data.")
    return items[:count]


@functools.cache
def _read(data: Path | None) -> list[Item]:
    return read_items(data or PUBLIC_SETS["gsm8k"].fetch()[0], scorer=None)
