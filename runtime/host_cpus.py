"""Readies the CPUs to update offloaded state. All ranks call these together."""

import os

import torch

from ..optim.optimizer import Optimizer
from .cgroups import cpu_limits
from .world import World


def ready_for_offload(world: World, optimizer: Optimizer) -> tuple[Optimizer, list[str]]:
    """With what to say."""
    if world.cluster.on_gpu:
        take_share_of_cores(world)
    return optimizer.for_offload(world.control)


def take_share_of_cores(world: World) -> None:
    """torchrun gives each rank one thread, with which the update would crawl."""
    cores = sorted(os.sched_getaffinity(0))  # srun may have bound each rank to its own
    sharers = world.control.gather([world.node, cores]).count([world.node, cores])
    threads = len(cores) // sharers if torch.get_num_threads() == 1 else torch.get_num_threads()
    quotas = (int(limit / world.local_size) for limit in cpu_limits())  # more threads would only be throttled
    torch.set_num_threads(max(1, min([threads, *quotas])))
