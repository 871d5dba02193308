"""The host memory still available to this process, respecting a container's cgroup limits."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from acdir_server.errors import UsageError

# By cgroup version: the mount, the limit's file, the usage's file, and the prefix of the totals in memory.stat.
_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "")
_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def free_host_bytes(root: Path = Path("/")) -> int:
    return max(min([psutil.virtual_memory().available, *_room_in_cgroups(root)]), 0)


def check_host_room(needed: int, purpose: str, remedy: str) -> None:
    """Raise before an allocation for which the system would kill the process."""
    if needed > (free := free_host_bytes()):
        sizes = f"{needed / 2**30:.1f} GiB of host memory, and {free / 2**30:.1f} GiB are free"
        raise UsageError(f"{purpose} takes {sizes}. {remedy}.")


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """Yield the free bytes under the process's cgroup and each ancestor. Reclaimable page cache counts as free."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _V1 if controllers else _V2
        group_path = Path(group.lstrip("/"))
        for folder in (root / mount / part for part in (group_path, *group_path.parents)):
            limit, usage = _read(folder / limit_file), _read(folder / usage_file)
            if limit.isdigit() and usage.isdigit():
                stat = dict(entry.split() for entry in _read(folder / "memory.stat").splitlines())
                cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield int(limit) - int(usage) + cached


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # Not Linux, or a cgroup that is hidden from the container.
        return ""
