"""This node's place in a job, by LLaMA-Factory's variables or, where they are silent, by srun's."""

import os
from dataclasses import dataclass

import torch

from ...errors import UserError
from ...runtime.launch_environment import DEFAULT_PORT, LOOPBACK, master_address, master_port, number, read_slurm_step


@dataclass(frozen=True)
class Placement:
    nodes: int
    node_rank: int
    ranks_per_node: int
    master_address: str
    master_port: int | None
    max_restarts: int = 0
    forced: bool = False
    rendezvous_id: str | None = None  # for nodes that torchrun numbers itself
    fewest_nodes: int | None = None  # with which such a job runs

    @property
    def needs_torchrun(self) -> bool:
        return self.nodes * self.ranks_per_node > 1 or self.forced or self.max_restarts > 0


def read_placement(use_cpu: bool = False, model_ranks: int = 1) -> Placement:
    """By default a node runs a rank for each GPU or, without one, its share of `model_ranks`."""
    step, rendezvous_id = read_slurm_step(), os.environ.get("RDZV_ID")
    nodes, fewest = number("NNODES", 1) or (step.nodes if step else 1), None
    rank_variable = "NODE_RANK" if number("NODE_RANK") is not None or nodes == 1 else "RANK"
    node_rank = number(rank_variable)
    if rendezvous_id and node_rank is None:
        nodes, fewest = number("MAX_NNODES", 1) or nodes, number("MIN_NNODES", 1)
        if (fewest or 0) > nodes:
            raise UserError(f"MIN_NNODES is {fewest}, but MAX_NNODES is {nodes}. Raise MAX_NNODES.")
    elastic = rendezvous_id if node_rank is None and nodes > 1 else None
    if step and node_rank is None:
        node_rank = step.node
    address = master_address() or (step.first_host if step else "")
    if nodes > 1 and not (address and (node_rank is not None or elastic)):
        raise UserError(f"NNODES is {nodes}: set MASTER_ADDR to node 0's address, and NODE_RANK on each node from 0.")
    if (node_rank or 0) >= nodes:
        raise UserError(f"{rank_variable} is {node_rank}, but NNODES is {nodes}. Node ranks count from 0.")
    gpus = 0 if use_cpu else torch.cuda.device_count()
    return Placement(
        nodes,
        node_rank or 0,
        ranks_per_node=number("NPROC_PER_NODE", 1) or gpus or -(-model_ranks // nodes),
        master_address=address if nodes > 1 else LOOPBACK,
        master_port=master_port() or (None if nodes == 1 else step.port if step else DEFAULT_PORT),
        max_restarts=number("MAX_RESTARTS") or 0,
        forced=os.environ.get("FORCE_TORCHRUN", "").lower() in ("1", "true", "y"),
        rendezvous_id=elastic,
        fewest_nodes=fewest,
    )
