"""Readies the CPUs to update offloaded state. All ranks call these together."""

import os
from dataclasses import replace

import torch

from ..optim.adamw import AdamSettings
from ..optim.cpu_adamw import why_building_fails
from .cgroups import cpu_limits
from .world import World


def ready_for_offload(world: World, adam: AdamSettings) -> tuple[AdamSettings, list[str]]:
    """With what to say. All ranks take the same kernel, as they must round their copies of a weight alike."""
    if world.cluster.on_gpu:
        take_share_of_cores(world)
    notices = ["The offloaded update runs on the CPU, so apex is not used."] * adam.apex
    if reason := next(filter(None, world.control.gather(why_building_fails())), None):
        slower = "so torch's slower one runs. Install gcc, or set CC to a compiler with OpenMP"
        return adam, [*notices, f"Warning: the kernel for the offloaded update cannot be built ({reason}), {slower}."]
    return replace(adam, own_cpu_kernel=True), notices


def take_share_of_cores(world: World) -> None:
    """torchrun gives each rank one thread, with which the update would crawl."""
    cores = sorted(os.sched_getaffinity(0))  # srun may have bound each rank to its own
    sharers = world.control.gather([world.node, cores]).count([world.node, cores])
    threads = len(cores) // sharers if torch.get_num_threads() == 1 else torch.get_num_threads()
    quotas = (int(limit / world.local_size) for limit in cpu_limits())  # more threads would only be throttled
    torch.set_num_threads(max(1, min([threads, *quotas])))
