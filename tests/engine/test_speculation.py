"""Guesses change nothing but the number of passes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server import Engine
from acdir_server.planner import Raw
from tests.engine.scripted import Scripted, remask
from tests.engine.strategies import UNGATED_POLICIES, job_of, prompts, remasking
from tests.tiny import EOT

# A random actor changes its mind at every commit. A bias makes it about as predictable as a trained one.
STEADY = {"logit_bias": {65: 14, 66: 14, EOT: 8}}
CANVAS = {"gen_length": 24, "block_length": 8, "block_steps": 8, "fast_mode": "dual_cache", "ignore_eos": True}
CANVAS |= {"unmask_policy": "sequential", "logit_bias": {65: 100}, "trace": True}
shapes = st.fixed_dictionaries(
    {
        "gen_length": st.integers(10, 24),
        "block_length": st.integers(5, 12),
        "block_steps": st.integers(4, 12),
        "unmask_policy": st.sampled_from(["sequential", "sequential", *UNGATED_POLICIES]),
        "cache_refresh_blocks": st.sampled_from([1, 0]),
        "cfg_scale": st.sampled_from([0, 0, 0.5]),
        "trace_scores": st.just(True),
    }
)


@pytest.fixture(scope="module")
def engines(family_checkpoint):
    loaded = {}
    for family in ("llada", "dream", "sdar", "llada2"):
        folder, options = family_checkpoint(family), {"remask_method": "actor_only", "device": "cpu"}
        loaded[family] = Engine(folder, critic_ckpt_path=folder / "critic", rules={"scripted": Scripted()}, **options)
    yield loaded
    for engine in loaded.values():
        engine.close()


def close_to(value):
    if isinstance(value, dict):
        return {key: close_to(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(close_to, value))
    return pytest.approx(value, abs=2e-3) if isinstance(value, float) else value


@pytest.mark.parametrize(
    ("family", "own"),
    [
        ("llada", {"fast_mode": "dual_cache"}),
        ("llada", {"fast_mode": "block_cache"}),
        ("dream", {"fast_mode": "dual_cache"}),
        ("sdar", {}),
        ("llada2", {"edit_threshold": 0.9}),
    ],
)
def test_the_whole_trace_is_the_same_with_drafts_and_without(engines, family, own):
    engine, accepted = engines[family], []

    @settings(max_examples=8)
    @given(st.lists(st.tuples(prompts, shapes, remasking, st.integers(1, 4)), min_size=1, max_size=2))
    def check(batch):
        def run(on):
            requests = [  # The canvases lie across the end of a page.
                ([3] * 56 + ids, shape | remasks | own | STEADY | {"speculate": on * n})
                for ids, shape, remasks, n in batch
            ]
            return engine.run([job_of(engine, *request) for request in requests])

        for guessed, plain in zip(run(True), run(False), strict=True):
            assert (guessed.text, guessed.canvas_ids) == (plain.text, plain.canvas_ids)
            assert guessed.trace == close_to(plain.trace)
            assert guessed.stats["forward_passes"] * guessed.stats["accepted_length"] == pytest.approx(len(plain.trace))
            accepted.append(plain.stats["forward_passes"] - guessed.stats["forward_passes"])

    check()
    assert sum(accepted) > 5
    assert engine.engine_thread.load().cache_tokens_used == 0


def test_a_block_takes_its_refresh_and_then_four_steps_a_pass(engines):
    stats = engines["llada"].generate(Raw([1, 2]), **CANVAS, speculate=3).stats
    assert (stats["forward_passes"], stats["guesses"], stats["accepted_length"]) == (
        3 * 3,
        3 * 5,
        pytest.approx(24 / 9),
    )


def test_after_a_remask_the_old_token_and_the_dropped_commits_are_the_draft(engines):
    engines["llada"].models.rules["scripted"].play(lambda seen: remask(0) if seen.number == 1 else None)
    request = CANVAS | {"gen_length": 6, "remask_method": "scripted", "speculate": 4}
    result = engines["llada"].generate(Raw([1, 2]), **request)
    assert (result.stats["remask_count"], len(result.trace), result.stats["forward_passes"]) == (1, 8, 4)


def test_drafts_are_dropped_under_load(engines):
    results = engines["llada"].generate_many([Raw([1, 2])], **CANVAS, speculate=3, n=24)
    assert sum(result.stats["guesses"] for result in results) < 24


def test_a_pass_that_fails_with_drafts_is_run_again_without(engines, monkeypatch):
    runner = engines["llada"].engine_thread.core.runner
    launch = runner.launch

    def fits_alone(requests, look_ahead, guesses):
        if guesses:
            raise torch.OutOfMemoryError("out of memory")
        return launch(requests, look_ahead)

    monkeypatch.setattr(runner, "launch", fits_alone)
    assert engines["llada"].generate(Raw([1, 2]), **CANVAS, speculate=3).stats["forward_passes"] == 24
