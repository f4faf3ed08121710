"""A rank's share of its host's memory and cores, within the limits that a container or SLURM sets in cgroups."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ..parallel.comm.control import Control

CGROUPS = Path("/sys/fs/cgroup")


def spare_bytes(ranks_on_node: int) -> int:
    """This rank's share of what the machine has available, and of what a container's or SLURM's limit leaves."""
    own = psutil.Process().memory_info().rss
    shares = (limit // ranks_on_node - own for limit in _memory_limits())
    return min([int(psutil.virtual_memory().available) // ranks_on_node, *shares])


def total_bytes(ranks_on_node: int) -> int:
    """This rank's share of the machine, or of a limit on it, whatever is in use."""
    return min([int(psutil.virtual_memory().total), *_memory_limits()]) // ranks_on_node


def take_share_of_cores(control: Control, node: int, ranks_on_node: int) -> None:
    """All ranks call it together. torchrun gives each one thread, with which an offloaded update would crawl."""
    cores = sorted(os.sched_getaffinity(0))  # srun may have bound each rank to its own
    sharers = control.gather([node, cores]).count([node, cores])
    threads = len(cores) // sharers if torch.get_num_threads() == 1 else torch.get_num_threads()
    quotas = (int(limit / ranks_on_node) for limit in cpu_limits())  # more threads would only be throttled
    torch.set_num_threads(max(1, min([threads, *quotas])))


def _memory_limits() -> Iterator[int]:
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
    """Of this process's cgroup and all above it, each with whether it is of version 1."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(place.lstrip("/"))
                yield from ((CGROUPS / controllers / level, bool(controllers)) for level in (group, *group.parents))
