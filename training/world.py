"""Joins the ranks that the launcher started, and gives this one its device."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from ..errors import UserError
from ..parallel.control import Control
from ..parallel.kernels import start_fusing, why_fusing_fails
from ..planner.cluster import Cluster, Device
from ..planner.hardware import nominal_cluster, nominal_device
from .host_memory import total_bytes
from .network import choose_interface


@dataclass(frozen=True)
class World:
    control: Control
    cluster: Cluster  # with nominal speeds
    device: torch.device
    local_rank: int
    ranks_per_device: int
    timeout: timedelta

    @property
    def node(self) -> int:
        return self.cluster.node_of_rank[self.control.rank]

    @property
    def local_size(self) -> int:
        return self.cluster.node_of_rank.count(self.node)


def is_launched() -> bool:
    """Whether a launcher such as torchrun started this process as one rank."""
    return all(name in os.environ for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE"))


def join_world(use_cpu: bool, timeout_seconds: int, value_bytes: int = 2) -> World:
    """`value_bytes` are those of the job's precision."""
    rank, size, local_rank = 0, 1, 0
    if is_launched():
        rank, size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if size > 1 else 1
    gpus = 0 if use_cpu else torch.cuda.device_count()
    device = torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")
    ranks_per_device = -(-local_size // gpus) if gpus else 1
    if gpus:
        torch.cuda.set_device(device)
        os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")  # or a collective queues behind the product it overlaps
        if ranks_per_device > 1:  # NCCL refuses two ranks of one host on a GPU
            os.environ["NCCL_HOSTID"] = f"shardline-rank-{rank}"

    timeout = timedelta(seconds=timeout_seconds)
    store = next(dist.rendezvous("env://", timeout=timeout))[0] if size > 1 else dist.HashStore()
    choose_interface(store, rank, size, one_node=local_size == size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    control = Control(timeout)
    own = _describe(device, ranks_per_device if gpus else local_size, value_bytes)
    cluster = _survey(control, int(os.environ.get("GROUP_RANK", rank - local_rank)), own)
    if gpus and cluster.why_eager is None:
        start_fusing()
    return World(control, cluster, device, local_rank, ranks_per_device, timeout)


def _describe(device: torch.device, sharers: int, value_bytes: int) -> Device:
    if device.type == "cpu":
        return nominal_device("CPU", total_bytes(sharers), 0, value_bytes)
    found = torch.cuda.get_device_properties(device)
    share = min(1 / sharers, torch.cuda.get_per_process_memory_fraction(device))
    return nominal_device(found.name, int(share * found.total_memory), found.major, value_bytes)


def _survey(control: Control, node: int, own: Device) -> Cluster:
    why_eager = why_fusing_fails() if own.is_gpu else None
    nodes, described, reasons = zip(*control.gather([node, own, why_eager]), strict=True)
    devices = [Device(*values) for values in described]
    if any(on_gpu := [device.is_gpu for device in devices]) and not all(on_gpu):
        raise UserError(
            f"Rank {on_gpu.index(False)} sees no GPU, but others do. Check its driver and CUDA_VISIBLE_DEVICES."
        )
    obstacles = (f"on node {node}, {reason}" for node, reason in zip(nodes, reasons, strict=True) if reason)
    return nominal_cluster(nodes, devices, next(obstacles, None))


def check_ranks_agree(world: World, items: dict[str, object]) -> None:
    """Ranks work out the shapes of each other's messages, so a difference would corrupt them in silence."""
    everyone = world.control.gather(items)
    for rank, theirs in enumerate(everyone):
        for item, value in theirs.items():
            if value != everyone[0][item]:
                raise UserError(
                    f"{item} on node {world.cluster.node_of_rank[rank]} (rank {rank}) differs from rank 0's: "
                    f"{value} against {everyone[0][item]}. Give every node the same job, data and model files."
                )
