"""Decoding a stage's problems in parts, and scoring validation's replies again."""

from types import SimpleNamespace

import pytest
from acdir_server.metrics.datafile import Item, ask

from acdir_server.settings import RequestSettings
from acdir_server.training.parts import decode_parts
from acdir_server.training.progress import Progress
from acdir_server.training.ranks import Ranks
from acdir_server.training.validation import Point, scored_again


@pytest.mark.parametrize("at_once", [1, 2, 9])
def test_parts_come_back_whole_and_in_order_though_later_ones_finish_first(demo, monkeypatch, at_once):
    monkeypatch.setattr("acdir_server.training.progress._SECONDS_BETWEEN_LINES", 0)  # A line is due at every result.

    def part(steps, count):
        settings = RequestSettings(
            gen_length=8, block_length=8, steps=steps, remask_method="actor_only", ignore_eos=True
        )
        items = [Item(f"{steps}-{number}", ask(f"{number} + 1?"), []) for number in range(count)]
        return [(item, demo.planner.jobs([item.messages], settings)[0]) for item in items]

    parts, run = [part(8, 2), part(1, 3), [], part(2, 1)], SimpleNamespace(engine=demo, parts_at_once=at_once)
    decoded = list(decode_parts(run, parts, Progress("stage", 0, 12), 3))
    assert [[(item, result.job) for item, result in each] for each in decoded] == parts
    assert [{result.stats["forward_passes"] for _, result in each} for each in decoded] == [{8}, {1}, set(), {2}]
    ends = [each[0][1].stats["timestamp"] for each in decoded[:2]]
    assert (ends[1] < ends[0]) == (at_once > 1)


def test_stored_replies_are_scored_by_the_present_references():
    sets = SimpleNamespace(validation=[{"a"}, {"b", "x"}, {"c"}], is_right=lambda item, reply: reply in item)
    point = Point({}, [True, False, False], [3, 4, 5], replies=["a", "x", "x"])
    assert scored_again(SimpleNamespace(sets=sets, ranks=Ranks()), point) == point._replace(right=[True, True, False])
