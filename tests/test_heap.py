import platform
import subprocess
import sys

import pytest

# In a process of its own, as tune_heap changes the whole process.
FREE_BELOW_A_LIVE_BLOCK = """
import time, psutil
from acdir_server.utils.heap import tune_heap

def held_mib():
    return (psutil.Process().memory_info().rss - before) / 2**20

before = psutil.Process().memory_info().rss
blocks = [b"x" * 50_000 for _ in range(2000)]
del blocks[:-1]
print(held_mib())
tune_heap()
deadline = time.monotonic() + 20
while held_mib() > 10 and time.monotonic() < deadline:
    time.sleep(0.01)
print(held_mib())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has malloc_trim")
def test_freed_memory_goes_back_to_the_system():
    printed = subprocess.check_output([sys.executable, "-c", FREE_BELOW_A_LIVE_BLOCK], text=True)
    untrimmed, trimmed = map(float, printed.split())
    assert untrimmed > 90 and trimmed < 10
