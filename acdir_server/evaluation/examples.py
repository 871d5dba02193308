"""Choosing the solved examples that go before a problem."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from acdir_server.errors import UsageError
from acdir_server.metrics.item import Item


def by_subject(items: Sequence[Item]) -> dict[str | None, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.subject].append(item)
    return groups


def _is_solved(item: Item) -> bool:
    return bool(item.worked_reply or (item.solution if item.code else item.references))


class Examples:
    """Picks a problem's few-shot examples: the first of its subject, else of the file, never the problem itself."""

    def __init__(self, pool: list[Item], count: int) -> None:
        self._pool, self._count, self._by_subject = pool, count, by_subject(pool)

    def of(self, item: Item) -> list[Item]:
        def others(pool: list[Item]) -> list[Item]:
            return list(itertools.islice((each for each in pool if each.messages != item.messages), self._count))

        own = self._by_subject.get(item.subject, [])
        chosen = others(own if len(own) >= self._count else self._pool)
        if len(self._pool) < self._count:
            raise UsageError(f"There are only {len(self._pool)} examples. Lower --num_fewshot, or give more.")
        if odd := next((each for each in chosen if each.kind != item.kind or not _is_solved(each)), None):
            raise UsageError(f"The example {odd.id!r} is no solved problem of the task's kind. Check --fewshot_data.")
        return chosen
