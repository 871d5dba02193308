"""The host memory that this process may still take. In a container, the machine's own figure is too high."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# By cgroup version: the mount, the limit's file, the usage's file, and the prefix of the totals in memory.stat.
_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "")
_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def free_host_bytes(root: Path = Path("/")) -> int:
    return max(min([psutil.virtual_memory().available, *_room_in_cgroups(root)]), 0)


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """Under the limit of the process's group, and of each group above it. Cached files can be dropped, so are room."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _V1 if controllers else _V2
        own = Path(group.lstrip("/"))
        for folder in (root / mount / part for part in (own, *own.parents)):
            limit, usage = _read(folder / limit_file), _read(folder / usage_file)
            if limit.isdigit() and usage.isdigit():
                stat = dict(entry.split() for entry in _read(folder / "memory.stat").splitlines())
                cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield int(limit) - int(usage) + cached


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # Not Linux, or a group that the container does not show.
        return ""
