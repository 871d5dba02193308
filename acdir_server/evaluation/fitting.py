"""Checking that a problem fits the context: its prompt must leave room for the reply's whole canvas."""

from collections.abc import Mapping
from typing import Any

from acdir_server.evaluation.options import Plan
from acdir_server.metrics import niah


def short_canvas(plan: Plan, context: int, default_gen_length: int, row: Mapping[str, Any]) -> str | None:
    """Return why the reply's canvas is too short to be scored, or None if it is long enough.

    `row` has a stats row's `prompt_tokens`, `gen_length` and, where they are known, `block_length` and `max_tokens`.
    """
    needed = row.get("max_tokens") or default_gen_length
    if plan.task.task == "niah" and not plan.client.max_tokens:
        needed = min(needed, niah.ANSWER_TOKENS)  # RULER's lengths leave no room for a chat template.
    if needed >= context:  # No prompt could leave this much room, so the value means "as long as possible".
        needed = context // 2
    taken, canvas = row["prompt_tokens"], row["gen_length"]
    fills_context = context - taken - canvas < row.get("block_length", 1)
    is_named = "gen_length" in plan.request()  # An explicit canvas is refused, never shortened.
    if plan.is_version_1 or is_named or canvas >= needed or not fills_context:
        return None
    return f"The prompt takes {taken} tokens of a context of {context}, which leaves {canvas} for a reply of {needed}."
