import weakref

import pytest

from acdir_server import Engine
from acdir_server.errors import UsageError
from acdir_server.jobs import Result
from tests.engine.strategies import job_of


@pytest.fixture
def cache_of(checkpoint, monkeypatch):
    """Start an engine whose memory holds a cache of so many tokens."""

    def start(tokens, **options):
        def spare(config, models, device):
            own = models.footprints[device]
            return 2**29 + 2048 * (own.activation_per_token + own.state_per_token) + tokens * own.cache_per_token

        monkeypatch.setattr("acdir_server.engine.loading.memory._spare_bytes", spare)
        return Engine(checkpoint, device="cpu", **options)

    return start


def test_requests_queue_for_a_small_cache_and_one_that_can_never_fit_fails_alone(cache_of, caplog):
    with cache_of(70) as engine:
        assert "a cache of only 64 tokens" in caplog.text
        request = {"gen_length": 8, "llada_fast_mode": "dual_cache"}
        fitting = engine.run([job_of(engine, [1] * 56, request) for _ in range(3)])
        assert len({result.text for result in fitting}) == 1
        events = []
        engine.engine_thread.submit([job_of(engine, [1] * 57, request)], events.append)
    assert [(each.status, each.too_large) for each in events if isinstance(each, Result)] == [("failed", True)]


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [(0, {"preset": "fast"}, "a cache of only 0 tokens"), (-9, {"max_memory_gib": 9}, "more than --max_memory_gib 9 ")],
)
def test_an_engine_that_could_serve_nothing_does_not_start(cache_of, tokens, options, message):
    with pytest.raises(UsageError, match=message):
        cache_of(tokens, **options)


def test_closing_frees_the_weights_and_the_cache(checkpoint):
    with Engine(checkpoint, device="cpu") as engine:
        engine.generate("hello", gen_length=2)
        held = [
            weakref.ref(tensor) for tensor in (engine.models.actor.stages[0].kv_cache.keys, engine.models.actor.ln_f)
        ]
    assert [each() for each in held] == [None, None]
    assert engine.engine_thread.load().passes == 2
