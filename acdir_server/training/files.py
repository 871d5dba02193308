"""Atomic output folders: a killed process leaves the old state or the new one, never a partial one."""

import glob
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from acdir_server.errors import UsageError

_LOCK = ".acdir-lock"


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that is renamed to `folder` on success. A bad destination is refused first."""
    folder = folder.resolve()
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} already exists. Give a new or empty folder as --output.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder)
        scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
        (lock := FileLock(scratch / _LOCK)).acquire()
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. Give another --output.") from error
    on_term = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that SIGTERM also runs the cleanup.
    try:
        (staged := scratch / folder.name).mkdir()  # mkdtemp's own folder is owner-only.
        yield staged
        for file in staged.glob("*.safetensors"):  # safetensors writes owner-only files.
            file.chmod(staged.stat().st_mode & 0o666)
        os.replace(staged, folder)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Writing {folder} failed ({error}). Make room, or give another --output.") from error
    finally:
        lock.release()
        shutil.rmtree(scratch, ignore_errors=True)
        signal.signal(signal.SIGTERM, on_term)


def _remove_abandoned(folder: Path) -> None:
    """Remove the scratch folders of killed runs, recognised by a lock that no process holds."""
    for lock in folder.parent.glob(f".{glob.escape(folder.name)}.*/{_LOCK}"):
        with suppress(Timeout, OSError):
            FileLock(lock).acquire(timeout=0).lock.release()
            shutil.rmtree(lock.parent)
