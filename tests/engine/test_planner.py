"""Which canvas, steps and settings a request gets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.schedule import Schedule
from acdir_server.errors import RequestError
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner, Raw
from acdir_server.settings import RequestSettings


@pytest.fixture
def settle(checkpoint):
    def settle(flags, request):
        options = {"critic_ckpt_path": checkpoint / "critic", "max_model_len": 1010, "rope_scaling": 2, **flags}
        planner = Planner(EngineConfig(EngineOptions(ckpt_path=checkpoint, **options)))
        return planner.jobs([Raw([1] * 10)], RequestSettings(**request))[0].settings

    return settle


@pytest.mark.parametrize(
    ("flags", "request_", "canvas", "block_steps", "steps"),
    [
        ({}, {}, 512, 32, 512),
        ({}, {"max_tokens": 33}, 64, 32, 64),
        ({}, {"max_tokens": -1}, 512, 32, 512),
        ({}, {"max_tokens": 32768}, 1000, 32, 1000),
        ({"max_gen_length": 80}, {"max_tokens": 999}, 80, 32, 80),
        ({"max_gen_length": 80}, {"gen_length": 100, "max_tokens": 5}, 100, 32, 100),
        ({"tokens_per_step": 2}, {}, 512, 16, 256),
        ({"tokens_per_step": 2}, {"block_length": 7, "gen_length": 16}, 16, 4, 10),
        ({"tokens_per_step": 2}, {"steps": 128}, 512, 8, 128),
        ({"steps": 128}, {"tokens_per_step": 2}, 512, 16, 256),
        ({"steps": 128}, {"max_tokens": 64}, 64, 8, 16),
        ({}, {"steps": 128, "max_tokens": 64}, 64, 64, 128),
        ({"block_steps": 4}, {"steps": 33, "gen_length": 64}, 64, 17, 34),
        ({"block_steps": 4}, {"steps": 0}, 512, 4, 64),
        ({}, {"steps": 8, "block_steps": 2}, 512, 2, 32),
        ({}, {"steps": 2, "gen_length": 3}, 3, 21, 2),
        ({}, {"block_length": 4096, "gen_length": 16}, 16, 16, 16),
        ({"preset": "original"}, {"max_tokens": 7}, 512, 16, 256),
        ({"preset": "original", "gen_length": 64, "steps": 64, "block_steps": 0}, {}, 64, 32, 64),
        ({"preset": "original", "steps": 128}, {}, 512, 16, 256),
        ({"preset": "original", "respect_request_max_tokens": True}, {"max_tokens": 7}, 32, 16, 16),
    ],
)
def test_canvas_and_steps(settle, flags, request_, canvas, block_steps, steps):
    settings = settle(flags, request_)
    assert (settings.gen_length, settings.block_steps, settings.steps) == (canvas, block_steps, steps)


@pytest.mark.parametrize(
    ("flags", "request_", "temperature"),
    [
        ({"temperature": 0.5}, {}, 0.5),
        ({"temperature": 0.5}, {"temperature": 0}, 0),
        ({"temperature": 0.5, "no_sample": True}, {}, 0),
        ({"no_sample": True}, {"temperature": 1}, 1),
        ({"preset": "original"}, {"temperature": 1}, 0),
    ],
)
def test_temperature(settle, flags, request_, temperature):
    assert settle(flags, request_).temperature == temperature


def test_a_request_beats_a_flag_which_beats_a_preset(settle):
    flags = {"preset": "fast", "confidence_threshold": 0.7, "unmask_policy": "random"}
    settings = settle(flags, {"unmask_policy": "threshold"})
    assert settings.llada_fast_mode == "dual_cache"
    assert (settings.confidence_threshold, settings.unmask_policy) == (0.7, "threshold")


def test_a_requests_own_canvas_must_fit(settle):
    assert settle({}, {"gen_length": 1000}).gen_length == 1000
    with pytest.raises(RequestError, match="maximum context length is 1010"):
        settle({}, {"gen_length": 1001})


@given(st.builds(Schedule, st.integers(1, 99), st.integers(1, 40), st.integers(1, 50)))
def test_a_blocks_shares_fill_it_evenly_and_the_larger_come_first(schedule):
    for block in range(schedule.blocks):
        shares = [schedule.share(block, step) for step in range(schedule.steps_in(block))]
        assert sum(shares) == schedule.stop(block) - schedule.start(block) > 0
        assert shares == sorted(shares, reverse=True)
        assert shares[0] - shares[-1] <= 1


def test_a_rope_scaling_of_one_allows_a_long_context_and_a_clamped_canvas_is_logged(settle, caplog):
    assert settle({"max_model_len": 600, "rope_scaling": 1, "gen_length": 595}, {}).gen_length == 590
    assert "shorter canvas" in caplog.text
