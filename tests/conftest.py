import functools
import gc
import json
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# ACDIR_SHARED names the folder of golden data and public data sets, where it does not lie beside the checkout.
SHARED = Path(os.environ.get("ACDIR_SHARED") or Path(__file__).resolve().parents[2] / "shared")

# The models are tiny and the tests run in parallel; servers that tests start inherit this too.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's background jobs ignore Ctrl-C, and would pass that on to the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("quick", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "slow: left out of `make test`; CI runs it")


@functools.cache
def freeze_imports(hundreds_of_modules):
    """Hide the libraries' objects from the collection that follows each evaluation and each merge of an adapter."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    else:  # A frozen fixture could keep its GPU memory.
        freeze_imports(len(sys.modules) // 100)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from tests.tiny import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def family_checkpoint(checkpoint, tmp_path_factory):
    """Call it with `llada`, `dream`, `sdar` or `llada2`."""
    from tests.tiny import write_family

    return functools.cache(
        lambda name: checkpoint if name == "llada" else write_family(tmp_path_factory.mktemp(name), name)
    )


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "llada").is_dir():
        pytest.skip(f"the golden data is not at {SHARED}")
    return SHARED


@pytest.fixture(scope="session")
def tiny_llada(shared):
    return shared / "llada" / "tiny-llada"


@pytest.fixture(scope="session")
def golden(shared):
    return json.loads((shared / "llada" / "golden.json").read_text())
