"""Pages and the prefix tree: what a request shares is exactly what it would have computed."""

from types import SimpleNamespace

import numpy as np
import pytest
from acdir_server.networks.card import PAGE_SIZE
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server.decoding.algorithms.base import Commit
from acdir_server.decoding.cache import CausalCache
from acdir_server.decoding.canvas import Canvas
from acdir_server.engine.kv_cache.manager import KVCacheManager
from acdir_server.engine.request import Request
from acdir_server.planner import Raw
from acdir_server.text.prompts import Prompt


class Prefill:
    """An algorithm whose keys are the tokens that they depend on, so a wrongly shared one shows."""

    copies = 1

    def __init__(self, ids, block_length):
        self.job = SimpleNamespace(prompt=Prompt(ids, (), 0, ""), settings=SimpleNamespace(cache_salt=None))
        self.job.settings.block_length = block_length
        self.cache, self.cache_tokens = CausalCache(block_length, len(ids), 2**20), len(ids) + 1

    def reset_cache(self, valid):
        self.cache.valid = valid

    def key(self, position):
        size = self.cache.block_length
        return position, size, self.job.prompt.ids[: (position // size + 1) * size]


@st.composite
def prompts(draw):
    """Prompts that part from one stem at a few places around the page boundaries."""
    ids = [0] * draw(st.sampled_from([3, 60, 64, 70, 128, 150, 200]))
    for position in draw(st.lists(st.sampled_from([0, 10, 63, 64, 66, 127, 130]), max_size=2)):
        ids[position % len(ids)] = 1
    return tuple(ids), draw(st.sampled_from([1, 1, 7, 7, 96]))


@settings(max_examples=150)
@given(st.lists(st.tuples(prompts(), st.integers(0, 2)), max_size=12), st.sampled_from([12, 100]))
def test_shared_keys_are_right_and_as_many_as_were_computed(arrivals, pages):
    memory, running, seen = {}, [], []

    def copy(source, target, length):
        memory.update({target + offset: memory[source + offset] for offset in range(length)})

    def slot(request, position):
        return request.page_tables[0][position // PAGE_SIZE] + position % PAGE_SIZE

    manager = KVCacheManager(1000, pages * PAGE_SIZE, copy)
    for (ids, block_length), others in arrivals:
        while len(running) > others:
            manager.free(running.pop(0))
        algorithm = Prefill(ids, block_length)
        request = Request(algorithm, "")
        assert manager.allocate(request) and manager.take_prefix(request, running)
        computable = range(algorithm.cache.prompt_blocks_stop)
        if pages == 100:  # Nothing is evicted.
            assert request.cached_tokens == sum(algorithm.key(position) in seen for position in computable)
        for position in range(request.cached_tokens, algorithm.cache_tokens):
            memory[slot(request, position)] = algorithm.key(position) if position in computable else "reply"
        seen += map(algorithm.key, computable)
        algorithm.cache.valid = len(ids)
        manager.publish_prefix(request)
        running.append(request)
        for other in running:
            positions = range(other.algorithm.cache.prompt_blocks_stop)
            assert [memory[slot(other, at)] for at in positions] == list(map(other.algorithm.key, positions))
    for request in running:
        manager.free(request)
    assert manager.used == 0 and manager.allocate(Request(Prefill((2,) * (pages * PAGE_SIZE - 1), 1), ""))


def test_a_request_holds_only_the_pages_that_it_has_used_and_shares_its_prompts(family_engine):
    engine, used = family_engine("sdar"), []
    prompt = Raw(list(range(5, 135)))
    for _ in engine.stream(
        prompt, n=3, gen_length=340, block_length=4, block_steps=1, stop_token_ids=[40], logit_bias={40: 99}
    ):
        used.append(engine.engine_thread.load().cache_tokens_used)
    assert max(used) <= (2 + 3) * PAGE_SIZE  # The two whole pages of the prompt, and one for each choice.


@pytest.mark.parametrize("change", ["write", "remask", "erase"])
def test_a_canvas_returns_to_its_snapshot_as_often_as_asked(change):
    canvas = Canvas(Prompt((7, 8), (9,), 0, ""), 3, filler=0)
    canvas.write(Commit(1, 0, 1.0, -0.5, []), 4)  # The filler as a real token: being decided is a flag of its own.
    snapshot = canvas.snapshot()
    for _ in range(2):
        {"write": lambda: canvas.write(Commit(0, 5, 1.0, 0.0, []), 6), "remask": lambda: canvas.remask(1)}.get(
            change, lambda: canvas.erase([1])
        )()
        assert canvas.decided_between(0, 3).tolist() != [1]
        canvas.restore(snapshot)
        assert (canvas.sequence.tolist(), canvas.decided_between(0, 3).tolist()) == ([7, 8, 0, 0, 0, 9], [1])
        assert (list(canvas.commits), canvas.remasked, canvas.times_remasked.sum()) == ([1], {}, 0)
        assert canvas.commit_probability[1] == np.float32(np.exp(-0.5))
