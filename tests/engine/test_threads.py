import subprocess
import sys
import time

import pytest
import torch

from acdir_server import Engine
from acdir_server.engine import cpu_threads as threads
from acdir_server.engine.cpu_threads import CpuThreads, Usage


class Machine:
    """Eight cores on which others keep `taken` busy. A second passes between readings, and torch would use six."""

    def __init__(self):
        self.taken, self.counts = 0, []
        self._usage = Usage(time.monotonic() - 10**6, 8, 0)

    def read_usage(self):
        self._usage = Usage(self._usage.moment + 1, 8, self._usage.foreign_s + self.taken)
        return self._usage


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(threads, "read_usage", machine.read_usage)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    monkeypatch.setattr(torch, "set_num_threads", machine.counts.append)
    return machine


def test_threads_give_way_to_other_programs_and_come_back(machine):
    governor = CpuThreads(torch.device("cpu"), torch.float32)
    for taken in (0, 2.2, 2.5, 3, 8, 4.1, -0.1):
        machine.taken = taken
        governor.adapt()
    assert machine.counts == [5, 1, 4, 6]


def test_an_engine_adapts_and_puts_the_number_back(machine, checkpoint):
    machine.taken = 6
    with Engine(checkpoint, device="cpu") as engine:
        engine.generate("one", gen_length=4)
    assert machine.counts == [2, 6]


@pytest.mark.parametrize(
    ("device", "dtype", "variable"),
    [
        ("cuda", torch.float32, ""),
        ("cpu", torch.bfloat16, ""),
        ("cpu", torch.float32, "OMP_NUM_THREADS"),
        ("cpu", torch.float32, "MKL_NUM_THREADS"),
    ],
)
def test_a_gpu_16_bits_or_a_chosen_number_are_left_alone(machine, monkeypatch, device, dtype, variable):
    if variable:
        monkeypatch.setenv(variable, "6")
    machine.taken = 8
    governor = CpuThreads(torch.device(device), dtype)
    governor.adapt()
    governor.close()
    assert machine.counts == []


def test_the_work_of_another_process_is_seen():
    before = threads.read_usage()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"], check=True)
    assert threads.read_usage().foreign_s - before.foreign_s > 0.3
