"""Starts a node's ranks through torchrun, as the environment places them."""

import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch

from ..errors import UserError


@dataclass(frozen=True)
class Placement:
    nodes: int
    node_rank: int
    ranks_per_node: int
    master_address: str
    master_port: int | None


def read_placement(use_cpu: bool = False, model_ranks: int = 1) -> Placement:
    """By default a node runs a rank for each GPU or, without one, its share of `model_ranks`."""
    nodes = _number("NNODES", 1) or 1
    node_rank = _number("NODE_RANK", 0)
    if nodes > 1 and (node_rank is None or not os.environ.get("MASTER_ADDR")):
        raise UserError(f"NNODES is {nodes}: set MASTER_ADDR to node 0's address, and NODE_RANK on each node from 0.")
    if (node_rank or 0) >= nodes:
        raise UserError(f"NODE_RANK is {node_rank}, but NNODES is {nodes}. Node ranks count from 0.")
    gpus = 0 if use_cpu else torch.cuda.device_count()
    ranks_per_node = _number("NPROC_PER_NODE", 1) or gpus or -(-model_ranks // nodes)
    port = _number("MASTER_PORT", 1) or (29500 if nodes > 1 else None)
    return Placement(nodes, node_rank or 0, ranks_per_node, os.environ.get("MASTER_ADDR") or "127.0.0.1", port)


def configure_torch() -> None:
    """Before it touches a GPU."""
    # Micro-batches of changing sizes would otherwise fragment the GPU's memory.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # The kernels are few and small, and a pool of compilers for each rank takes longer to start than they to build.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def launch(placement: Placement, worker: Sequence[str]) -> NoReturn:
    """Replaces this process with torchrun, so that signals and the exit status are torchrun's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // placement.ranks_per_node)))
    reservation = reserve_port()
    reservation.set_inheritable(True)  # torchrun takes seconds to start listening
    options = {
        "nnodes": placement.nodes,
        "node-rank": placement.node_rank,
        "nproc-per-node": placement.ranks_per_node,
        "master-addr": placement.master_address,
        "master-port": placement.master_port or reservation.getsockname()[1],
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *flags, *worker])


def _number(name: str, minimum: int) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) >= minimum):
        raise UserError(f"{name} is `{text}`. Set it to a whole number, {minimum} or more.")
    return int(text) if text else None


def reserve_port() -> socket.socket:
    """While the socket is open, the kernel picks its port for nothing else, but torch's store may listen on it."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation
