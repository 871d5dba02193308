"""For tests that make a second `EngineCore` on an engine's models, which replaces the models' KV cache."""

from contextlib import contextmanager

import pytest


@contextmanager
def restoring_caches(engine):
    """Give the engine its caches back at the end, since its own core still counts on the prefixes in them."""
    with pytest.MonkeyPatch.context() as patch:
        for stage in engine.models.actor.stages:
            for name in vars(stage).keys() & {"kv_cache", "window_cache"}:
                patch.setattr(stage, name, getattr(stage, name))
        yield
