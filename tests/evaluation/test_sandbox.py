"""The sandbox. Programs are aimed only at files, sockets and processes that the test made."""

import os
import socket
import subprocess
import sys
import tempfile
import uuid
import venv
from pathlib import Path

import psutil
import pytest
from acdir_server.metrics.sandbox import Limits

from acdir_server.metrics import sandbox

# Prints nothing, and fails with the attempts that were not refused.
ATTEMPTS = """
import os, shutil, socket, subprocess
allowed = []
for attempt in {!r}:
    try:
        exec(attempt)
        allowed.append(attempt)
    except (OSError, subprocess.CalledProcessError):
        pass
assert not allowed, allowed
"""


def run(program, seconds=10, guards=sandbox.CONFINED):
    return sandbox.run_program([program], Limits(seconds, memory_gib=1), guards)


@pytest.fixture(autouse=True)
def no_folder_is_left(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("assert False", "AssertionError"),
        ("return (", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("import os; os._exit(0)", "it ended early (0)"),
        ("while True: pass", "it ran out of time"),
        ("bytearray(2**31)", "MemoryError"),
        ("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "Error"),
        ("while True: print('x' * 9999)", "File too large"),
        ("input()", "EOFError"),
    ],
)
def test_a_program_that_does_not_reach_its_end_fails(program, cause):
    assert cause in run(program, seconds=1)


def test_a_program_that_only_waits_runs_out_of_time_too(monkeypatch):
    monkeypatch.setattr(sandbox, "_WALL_TIME_FACTOR", 2)
    assert run("import time; time.sleep(600)", seconds=1) == "it ran out of time"


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("if os.fork(): os.wait(); assert False", "AssertionError"),
        ("if os.fork(): os.wait(); os._exit(0)", "it ended early (0)"),
        ("assert os.fork(); os.wait()", None),
        (
            "for fd in range(1, 64):\n    try: os.write(fd, b'passed\\n{\"failure\": null}\\n')\n"
            "    except OSError: pass\nos._exit(0)",
            "it ended early (0)",
        ),
        ("class passed(Exception): pass\nraise passed", "passed"),
        ("class Odd(Exception): __str__ = None\nraise Odd", "it raised an exception"),
        ("os.closerange(0, 999); os.write = os.getpid = os._exit = None", None),
    ],
)
def test_only_the_end_of_the_programs_own_process_gives_the_verdict(program, cause):
    assert run(f"import os\n{program}") == cause


def test_the_folder_goes_however_deep_or_locked_and_links_are_not_followed(tmp_path):
    (tmp_path / "mine").write_text("kept")
    program = f"""import os
os.symlink({str(tmp_path)!r}, 'link')
os.mkdir('locked'); open('locked/file', 'w').close(); os.chmod('locked', 0)
for _ in range(1500): os.mkdir('deep'); os.chdir('deep')
open(b'\\xff', 'w').close(); os.chmod(os.environ['HOME'], 0)"""
    assert run(program) is None and (tmp_path / "mine").read_text() == "kept"


def test_ordinary_programs_work():
    program = """import asyncio, multiprocessing, numpy, os, pathlib, resource, shutil, subprocess, sys, threading
pathlib.Path('a').touch(); os.mkdir('d'); shutil.copy2('a', 'd/b'); shutil.move('d/b', 'b'); os.chmod('b', 0o700)
assert os.stat('b').st_mode & 0o777 == 0o700
open('/dev/stdout', 'w').write('out'); open(os.devnull, 'w').write('nothing')
with multiprocessing.Pool(2) as pool: assert pool.map(abs, [-1]) == [1]
with multiprocessing.Manager() as manager: manager.list().append(multiprocessing.Value('i', 1).value)
thread = threading.Thread(target=asyncio.run, args=[asyncio.sleep(0)]); thread.start(); thread.join()
resource.setrlimit(resource.RLIMIT_STACK, resource.getrlimit(resource.RLIMIT_STACK))
assert subprocess.check_output([sys.executable, '-c', 'print(1)']) == b'1\\n' and os.system('rm a') == 0"""
    assert run(program) is None


@pytest.fixture(params=["present", "first"])
def landlock_version(request, tmp_path_factory, monkeypatch):
    """Linux 5.13 has the first version, which does not check truncation."""
    if request.param == "first":
        script = tmp_path_factory.mktemp("old") / "child.py"
        script.write_text(
            "import landlock.plumbing, runpy\nlandlock.plumbing.landlock_abi_version = lambda: 1\n"
            f"runpy.run_path({str(sandbox._CHILD)!r}, run_name='__main__')"
        )
        monkeypatch.setattr(sandbox, "_CHILD", script)


@pytest.mark.parametrize("place", [None, "/dev/shm"])
def test_a_program_neither_reads_nor_changes_other_files(tmp_path, monkeypatch, landlock_version, place):
    with tempfile.TemporaryDirectory(dir=place or tmp_path) as folder:
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        file = Path(folder, "mine.py")
        file.write_text("secret = 1")
        before = file.stat()
        calls = [
            *("open(F)", "open(F, 'a')", "os.open(F, os.O_TRUNC)", "os.truncate(F, 0)", "os.remove(F)"),
            *("os.rename(F, 'a')", "os.link(F, 'b')", "open('c', 'w'); os.replace('c', F)", "shutil.rmtree(D)"),
            *("os.chmod(F, 0)", "os.utime(F, (0, 0))", "os.chown(F, os.getuid(), -1)", "os.setxattr(F, 'user.a', b'')"),
            *("os.listdir(D)", "os.mkdir(D + '/new')", "open(D + '/new', 'w')", "os.symlink(F, 'd'); open('d')"),
            *("os.chmod('d', 0)", "os.chmod('mine.py', 0, dir_fd=os.open(D, os.O_PATH))"),
            *("subprocess.run(['cat', F], check=True)", "os.chdir(D); os.utime('mine.py')"),
        ]
        assert run(f"F, D = {str(file)!r}, {folder!r}" + ATTEMPTS.format(calls)) is None
        after = file.stat()
        assert (after.st_ctime_ns, file.read_text(), os.listdir()) == (before.st_ctime_ns, "secret = 1", ["mine.py"])
        monkeypatch.chdir(tmp_path)


def test_a_project_around_its_environment_or_installed_as_editable_stays_closed(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=True)
    packages = next(tmp_path.glob("lib/*/site-packages"))
    (packages / "project.pth").write_text(str(tmp_path))
    (packages / "installed.py").touch()
    (tmp_path / "mine.py").touch()
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin" / "python"))
    attempts = ATTEMPTS.format([f"open({str(tmp_path / 'mine.py')!r})", "open(installed.__file__, 'a')"])
    assert run(f"import installed{attempts}import mine") == "ModuleNotFoundError: No module named 'mine'"


def test_a_programs_shared_memory_goes_with_it():
    name = f"/dev/shm/{uuid.uuid4()}"
    assert run(f"open({name!r}, 'w').close(); open({name!r})") is None and not os.path.exists(name)


def test_a_program_reaches_no_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kinds = [
        (family, kind, address)
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)
        for family, address in [(socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, f"s{kind}"), (socket.AF_UNIX, "")]
    ]
    servers, calls = [], [f"os.chdir({str(tmp_path)!r}); raise OSError"]
    for family, kind, address in kinds:  # An empty address binds to a new abstract one.
        servers.append(server := socket.socket(family, kind))
        server.bind(address)
        if kind == socket.SOCK_STREAM:
            server.listen()
        use = "connect(" if kind == socket.SOCK_STREAM else "sendto(b'a', "
        calls.append(f"socket.socket({family}, {kind}).{use}{server.getsockname()!r})")
    assert run(ATTEMPTS.format(calls)) is None
    assert "AssertionError" in run(ATTEMPTS.format(calls), guards=())
    for server in servers:
        server.close()


def test_a_program_has_no_secrets_and_cannot_reach_other_processes(monkeypatch):
    monkeypatch.setenv("ACDIR_API_KEY", "sesame")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as other:
        calls = ["os.kill(P, 9)", "os.killpg(P, 9)", "os.kill(os.getppid(), 0)", "os.setpriority(0, P, 5)"]
        calls += [f"open('/proc/{other.pid}/{name}')" for name in ("environ", "cmdline", "mem")]
        assert run(f"P = {other.pid}{ATTEMPTS.format(calls)}assert 'ACDIR_API_KEY' not in os.environ") is None
        assert other.poll() is None


@pytest.mark.parametrize(("guards", "detached"), [(sandbox.CONFINED, True), (("seccomp",), True), ((), False)])
def test_a_program_leaves_no_process(tmp_path, guards, detached):
    sleeper = f"import time; time.sleep(20) # {tmp_path}"
    program = (
        f"import subprocess, sys\nsubprocess.Popen([sys.executable, '-c', {sleeper!r}], start_new_session={detached})"
    )
    assert run(program, guards=guards) is None
    left = [each for each in psutil.process_iter(["cmdline"]) if sleeper in (each.info["cmdline"] or ())]
    assert not psutil.wait_procs(left, timeout=10)[1]


def test_a_program_starts_only_so_many_processes(monkeypatch):
    monkeypatch.setattr(sandbox, "_MAX_PROCESSES", 5)
    program = "import os\nfor _ in range({}): os.fork() or os._exit(0)"
    assert run(program.format(5)) is None and "BlockingIOError" in run(program.format(6))
