"""The limits that a container or SLURM sets on this process, in cgroups of version 1 or 2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


def memory_limits() -> Iterator[int]:
    for folder, version_1 in _folders("memory"):
        with suppress(OSError, ValueError):  # no such file, or "max"
            yield int((folder / ("memory.limit_in_bytes" if version_1 else "memory.max")).read_text())


def cpu_limits() -> Iterator[float]:
    """In cores' worth of time."""
    for folder, version_1 in _folders("cpu"):
        with suppress(OSError, ValueError):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version_1 else ("cpu.max",)
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0:
                yield quota / period


def _folders(controller: str) -> Iterator[tuple[Path, bool]]:
    """Of this process's group and all above it."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(place.lstrip("/"))
                yield from ((CGROUPS / controllers / level, bool(controllers)) for level in (group, *group.parents))
