import pytest

from acdir_server import Engine
from tests.engine.full_critic import load_with_full_critic
from tests.engine.scripted import Scripted


@pytest.fixture(scope="session")
def engine(checkpoint):
    """It has a random critic as `count_set`, and the method `scripted`, but remasks nothing by default."""
    options = {"critic_ckpt_path": checkpoint / "critic", "remask_method": "actor_only", "device": "cpu"}
    with Engine(checkpoint, rules={"scripted": Scripted()}, max_batch_tokens=256, **options) as engine:
        yield engine


@pytest.fixture(
    params=["full_window", pytest.param("block_cache", marks=pytest.mark.slow), "dual_cache", "truncate_future"]
)
def mode(request):
    return request.param


@pytest.fixture(scope="session")
def family_engine(engine, family_checkpoint):
    """The same for any family, by its name. Prefills come in chunks of 16 tokens."""
    engines = {"llada": engine}

    def load(name):
        if name not in engines:
            folder, options = family_checkpoint(name), {"remask_method": "actor_only", "device": "cpu"}
            options |= {"critic_ckpt_path": folder / "critic", "max_batch_tokens": 32, "max_batch_size": 8}
            engines[name] = Engine(folder, rules={"scripted": Scripted()}, **options)
        return engines[name]

    yield load
    for name in engines.keys() - {"llada"}:
        engines[name].close()


@pytest.fixture(scope="session")
def critic_engine(family_checkpoint, tmp_path_factory):
    """An engine of any family, or `bert`, whose critic has a judge and a gate. Its rule `count_set` is a `Watched`."""
    engines = {}

    def load(name):
        if name not in engines:
            folder = tmp_path_factory.mktemp("full-critic")
            if name == "bert":
                from tests.backends.test_masked_lm import write_model

                write_model(folder)
            actor = folder if name == "bert" else family_checkpoint(name)
            engines[name] = load_with_full_critic(actor, folder / "critic", max_batch_tokens=128, max_batch_size=8)
        engines[name].models.rules["count_set"].begin()
        return engines[name]

    yield load
    for each in engines.values():
        each.close()
