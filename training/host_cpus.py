"""Readies the CPUs to update offloaded state. All ranks call these together."""

import os
from dataclasses import replace

import torch

from ..parallel.adamw import AdamSettings
from ..parallel.cpu_adamw import why_building_fails
from .world import World


def ready_for_offload(world: World, adam: AdamSettings) -> tuple[AdamSettings, list[str]]:
    """With any warning. All ranks take the same kernel, as they must round their copies of a weight alike."""
    if world.cluster.on_gpu:
        take_share_of_cores(world)
    if reason := next(filter(None, world.control.gather(why_building_fails())), None):
        slower = "so torch's slower one runs. Install gcc, or set CC to a compiler with OpenMP"
        return adam, [f"Warning: the kernel for the offloaded update cannot be built ({reason}), {slower}."]
    return replace(adam, own_cpu_kernel=True), []


def take_share_of_cores(world: World) -> None:
    """torchrun gives each rank one thread, with which the update would crawl."""
    cores = sorted(os.sched_getaffinity(0))  # srun may have bound each rank to its own
    sharers = world.control.gather([world.node, cores]).count([world.node, cores])
    if torch.get_num_threads() == 1:
        torch.set_num_threads(max(1, len(cores) // sharers))
