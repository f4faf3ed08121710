"""How much host memory a rank may take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")


def spare_bytes(ranks_on_node: int) -> int:
    """This rank's share of what the machine has available, and of what a container's or SLURM's limit leaves."""
    own = psutil.Process().memory_info().rss
    shares = (limit // ranks_on_node - own for limit in _cgroup_limits())
    return min([int(psutil.virtual_memory().available) // ranks_on_node, *shares])


def total_bytes(ranks_on_node: int) -> int:
    """This rank's share of the machine, or of a limit on it, whatever is in use."""
    return min([int(psutil.virtual_memory().total), *_cgroup_limits()]) // ranks_on_node


def _cgroup_limits() -> Iterator[int]:
    """Of this process's group and all above it, in cgroups of version 1 or 2."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, place = line.split(":", 2)
            if controller in ("", "memory"):
                group = Path(place.lstrip("/"))
                for level in (group, *group.parents):
                    file = CGROUPS / controller / level / ("memory.limit_in_bytes" if controller else "memory.max")
                    with suppress(OSError, ValueError):  # no such file, or "max"
                        yield int(file.read_text())
