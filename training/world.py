"""Joins the ranks that the launcher started, and gives this one its device."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from ..errors import UserError
from ..parallel.control import Control
from ..planner.plan import Cluster


@dataclass(frozen=True)
class World:
    control: Control
    cluster: Cluster
    device: torch.device
    local_rank: int
    ranks_per_device: int
    timeout: timedelta


def is_launched() -> bool:
    """Whether a launcher such as torchrun started this process as one rank."""
    return all(name in os.environ for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE"))


def join_world(use_cpu: bool, timeout_seconds: int) -> World:
    rank, size, local_rank = 0, 1, 0
    if is_launched():
        rank, size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if size > 1 else 1
    gpus = 0 if use_cpu else torch.cuda.device_count()
    device = torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")
    ranks_per_device = -(-local_size // gpus) if gpus else 1
    gpu_bytes = None
    if gpus:
        torch.cuda.set_device(device)
        gpu_bytes = torch.cuda.get_device_properties(device).total_memory // ranks_per_device
        os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")  # or a collective queues behind the product it overlaps
        if ranks_per_device > 1:  # NCCL refuses two ranks of one host on a GPU
            os.environ["NCCL_HOSTID"] = f"shardline-rank-{rank}"
    if local_size == size and "lo" in psutil.net_if_addrs():
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
    elif "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _interface_to_other_nodes()):
        os.environ["GLOO_SOCKET_IFNAME"] = interface

    timeout = timedelta(seconds=timeout_seconds)
    dist.init_process_group(
        "gloo", timeout=timeout, rank=rank, world_size=size, store=None if size > 1 else dist.HashStore()
    )
    control = Control()
    node = int(os.environ.get("GROUP_RANK", rank - local_rank))
    nodes, memories = zip(*control.gather([node, gpu_bytes]), strict=True)
    with control.together():
        if len({memory is None for memory in memories}) > 1:
            raise UserError(
                f"Rank {memories.index(None)} sees no GPU, but others do. Check its driver and CUDA_VISIBLE_DEVICES."
            )
    cluster = Cluster(nodes, min(memories) if gpus else None)
    return World(control, cluster, device, local_rank, ranks_per_device, timeout)


def _interface_to_other_nodes() -> str | None:
    """Left to itself, gloo takes the address of the host's name, which is often loopback."""
    interfaces = psutil.net_if_addrs()
    if (for_nccl := os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=")) in interfaces:
        return for_nccl
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((os.environ.get("MASTER_ADDR", "localhost"), 1))  # sends nothing; only looks up the route
            address = probe.getsockname()[0]
    except OSError:
        return None
    return next((name for name, found in interfaces.items() if any(own.address == address for own in found)), None)
