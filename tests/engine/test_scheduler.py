"""The scheduler's promises, without a model."""

from types import SimpleNamespace

import pytest
from acdir_server.networks.card import PAGE_SIZE
from hypothesis import given
from hypothesis import strategies as st

from acdir_server.engine import scheduler as real
from acdir_server.engine.kv_cache.manager import KVCacheManager
from acdir_server.engine.request import Request
from acdir_server.engine.scheduler import TURN_PASSES


class Work(Request):
    """A request that is its own algorithm. Its cache grows by a page at each pass, up to `most_pages`."""

    copies = 1

    def __init__(self, cost=1, cache_pages=0, passes=1, relies_on_cache=False, most_pages=0):
        super().__init__(self, "")
        self.cost, self.cache_pages, self.passes, self.relies_on_cache = cost, cache_pages, passes, relies_on_cache
        self.most_pages, self.resets, self.job = max(most_pages, cache_pages), 0, None
        self.cache = SimpleNamespace(exact=self.most_pages > cache_pages, prompt_blocks_stop=0)

    @property
    def cache_tokens(self):
        return min(self.cache_pages + self.scheduled_passes, self.most_pages) * PAGE_SIZE

    def reset_cache(self):
        self.resets += 1


class Scheduler(real.Scheduler):
    def __init__(self, batch_size, batch_tokens, pages):
        super().__init__(batch_size, batch_tokens, KVCacheManager(0, pages * PAGE_SIZE, None))

    def add(self, work, group):
        work.group = group
        super().add(work)


def step(scheduler):
    return finish(scheduler, scheduler.schedule())


def finish(scheduler, batch):
    scheduler.succeeded(batch)
    for work in batch:
        work.passes -= 1
        if not work.passes:
            scheduler.remove(work)
    return batch


costs, sizes, lengths = st.integers(1, 30), st.sampled_from([0, 5, 17, 40]), st.integers(1, 9)
fixed = st.builds(Work, costs, sizes, lengths, st.booleans())
growing = st.builds(Work, costs, st.integers(1, 30), st.integers(1, 20), st.just(True), st.just(40))


def arrivals_of(works):
    return st.lists(st.tuples(works, st.integers(0, 3), st.integers(0, 3)), max_size=25)


@given(arrivals_of(fixed) | arrivals_of(growing), st.integers(1, 6))
def test_every_pass_keeps_the_limits_and_all_work_ends(monkeypatch, arrivals, batch_size):
    monkeypatch.setattr("acdir_server.engine.scheduler.TURN_PASSES", 2)
    scheduler = Scheduler(batch_size, 20, 40)

    def checked_step():
        batch = scheduler.schedule()
        assert bool(batch) == bool(list(scheduler))
        assert len(batch) == 1 or sum(work.cost for work in batch) <= 20
        assert len(scheduler.running) <= batch_size
        assert all(sum(map(len, work.page_tables)) * PAGE_SIZE == work.cache_tokens for work in batch)
        pages = [page for work in scheduler for table in work.page_tables for page in table]
        assert len(set(pages)) == len(pages) == scheduler.cache.used // PAGE_SIZE
        assert all(0 <= page < 40 * PAGE_SIZE for page in pages)
        return finish(scheduler, batch)

    for work, request, pause in arrivals:
        scheduler.add(work, request)
        for _ in range(pause):
            checked_step()
    while checked_step():
        pass
    assert [work.passes for work, *_ in arrivals] == [0] * len(arrivals)
    assert scheduler.waiting_count == scheduler.cache.used == len(scheduler._served) == 0


def test_a_sequence_over_the_budget_takes_turns_with_small_ones():
    scheduler, small, large = Scheduler(4, 10, 0), Work(3, passes=9), Work(50, passes=9)
    scheduler.add(small, "a")
    scheduler.add(large, "b")
    assert [step(scheduler) for _ in range(5)] == [[small], [small], [small], [large], [small]]


def test_a_large_cache_is_not_overtaken_for_ever():
    scheduler, large = Scheduler(8, 100, 10), Work(cache_pages=10)
    scheduler.add(Work(cache_pages=3, passes=3), "first")
    scheduler.add(large, "large")
    for request in range(4):
        scheduler.add(Work(cache_pages=3, passes=3), request)
        step(scheduler)
    assert large.passes == 0


def test_a_long_sequence_yields_its_place_and_keeps_the_cache_that_it_needs():
    scheduler, long, short = Scheduler(1, 100, 10), Work(1, 10, 9999, relies_on_cache=True), Work()
    scheduler.add(long, "long")
    scheduler.add(short, "short")
    assert all(step(scheduler) == [long] for _ in range(TURN_PASSES))
    assert (step(scheduler), scheduler.cache.used, step(scheduler)) == ([short], 10 * PAGE_SIZE, [long])


def test_a_short_cache_pauses_only_a_holder_that_can_do_without_it():
    scheduler, uncached, holder = Scheduler(8, 100, 10), Work(passes=9999), Work(1, 10, 9999, relies_on_cache=True)
    for request, work in enumerate((uncached, holder, newcomer := Work(cache_pages=5))):
        scheduler.add(work, request)
    assert all(step(scheduler) == [uncached, holder] for _ in range(TURN_PASSES + 5))
    holder.relies_on_cache = False
    assert [step(scheduler), step(scheduler)] == [[uncached, newcomer], [uncached, holder]]


@pytest.mark.parametrize("choices", [1, 32])
def test_passes_are_shared_by_request_and_not_by_choice(choices):
    scheduler, chat = Scheduler(64, 128, 0), Work(128, passes=16)
    for _ in range(choices):
        scheduler.add(Work(128, passes=64), "many")
    step(scheduler)
    scheduler.add(chat, "chat")
    for _ in range(64):
        step(scheduler)
    assert chat.passes == 0


def test_the_pass_is_whole_again_once_the_request_that_broke_it_has_gone():
    scheduler, works = Scheduler(16, 100, 0), [Work(passes=9999) for _ in range(16)]
    for request, work in enumerate(works):
        scheduler.add(work, request)
    while (batch := scheduler.schedule()) != [works[5]]:
        (scheduler.failed if works[5] in batch else scheduler.succeeded)(batch)
    scheduler.failed(batch)
    scheduler.remove(works[5])
    assert len(scheduler.schedule()) == 15


def finishing_times(scheduler, works):
    """In tokens computed."""
    for request, work in enumerate(works):
        scheduler.add(work, request)
    now, times = 0, {}
    while batch := step(scheduler):
        now += sum(work.cost for work in batch)
        times |= dict.fromkeys(batch, now)
    return [times[work] for work in works]


@pytest.mark.parametrize("places", [1, 4, 40])
@pytest.mark.parametrize("passes", [TURN_PASSES, TURN_PASSES + 1, 3 * TURN_PASSES])
def test_a_burst_ends_one_after_another_and_not_all_at_once(places, passes):
    times = sorted(finishing_times(Scheduler(places, 2, 0), [Work(passes=passes) for _ in range(40)]))
    assert times[0] < 0.15 * times[-1]
    assert times[20] < 0.75 * times[-1]


@pytest.mark.parametrize("places", [1, 4, 40])
def test_a_short_sequence_overtakes_long_ones(places):
    *long, short = finishing_times(Scheduler(places, 2, 0), [*(Work(passes=4000) for _ in range(4)), Work(passes=9)])
    assert short < min(long) / 2


def test_what_breaks_a_pass_runs_alone_within_a_few_tries():
    scheduler, works = Scheduler(16, 100, 0), [Work(passes=9999) for _ in range(16)]
    for work in works:
        scheduler.add(work, "request")
    tries = 0
    while (batch := scheduler.schedule()) != [works[-1]]:
        (scheduler.failed if works[-1] in batch else scheduler.succeeded)(batch)
        tries += 1
        assert tries <= 8


def test_failures_halve_the_pass_and_it_grows_back():
    scheduler = Scheduler(8, 100, 0)
    for request in range(8):
        scheduler.add(Work(passes=9999), request)
    sizes = []
    for _ in range(4):
        sizes.append(len(batch := scheduler.schedule()))
        scheduler.failed(batch)
    assert sizes == [8, 4, 2, 1]
    assert [len(step(scheduler)) for _ in range(100)][-1] == 8


def test_cancelling_takes_out_running_and_waiting_work():
    scheduler, cancelled, other = Scheduler(2, 100, 10), [Work(cache_pages=4) for _ in range(3)], Work()
    for work in cancelled:
        scheduler.add(work, "cancelled")
    scheduler.add(other, "other")
    scheduler.schedule()
    assert scheduler.remove_group("cancelled") == cancelled
    assert (list(scheduler), scheduler.cache.used, scheduler.waiting_count) == ([other], 0, 0)


def test_a_paused_sequence_can_be_cancelled():
    scheduler, paused, other = Scheduler(1, 100, 0), Work(passes=9999), Work(passes=9999)
    scheduler.add(paused, "paused")
    scheduler.add(other, "other")
    assert [step(scheduler) for _ in range(TURN_PASSES + 1)][-1] == [other]
    assert scheduler.remove_group("paused") == [paused]
    assert (list(scheduler), scheduler.waiting_count) == ([other], 0)


def test_a_cache_that_cannot_grow_takes_the_youngest_requests_pages():
    scheduler, (old, young) = Scheduler(2, 100, 10), (Work(1, 2, 9, True, most_pages=10) for _ in range(2))
    scheduler.add(old, "old")
    scheduler.add(young, "young")
    assert [step(scheduler) for _ in range(10)] == [[old, young]] * 4 + [[old]] * 5 + [[young]]
    assert (old.resets, young.resets) == (0, 1)


def test_a_request_that_holds_every_place_gives_one_to_a_new_request_at_once():
    scheduler = Scheduler(4, 100, 0)
    for _ in range(8):
        scheduler.add(Work(passes=1000), "large")
    step(scheduler)
    newcomers = [Work() for _ in range(3)]
    for index, work in enumerate(newcomers):
        scheduler.add(work, index)
    assert [work in step(scheduler) for work in newcomers[1:]] == [True, True]
    assert [work.passes for work in newcomers] == [0, 0, 0]
