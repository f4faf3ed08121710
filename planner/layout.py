"""Chooses TP, PP and DP, and places the ranks: TP inside a node, stages across nodes."""

import math

from ..errors import UserError
from ..models.architecture import Architecture
from ..parallel.mesh import Layout
from .plan import Cluster, Wishes


def choose_layout(architecture: Architecture, cluster: Cluster, wishes: Wishes) -> Layout:
    """Unless the job says otherwise: a stage for each node, TP over a node's ranks, and DP for what remains."""
    ranks = len(cluster.node_of_rank)
    tp, pp = wishes.tp, wishes.pp
    if tp and tp > architecture.max_tensor_ranks:
        raise UserError(
            f"tensor_model_parallel_size is {tp}, but this model ({architecture.query_heads} attention heads) splits "
            f"over at most {architecture.max_tensor_ranks} ranks. Lower it."
        )
    if pp and pp > architecture.layers:
        raise UserError(f"{pp} pipeline stages are more than the model's {architecture.layers} layers. Use fewer.")
    if ranks % ((tp or 1) * (pp or 1)):
        raise UserError(
            f"tensor_model_parallel_size {tp or 1} x pipeline_model_parallel_size {pp or 1} must divide the number of "
            f"ranks, which is {ranks}. Change these keys, or NNODES and NPROC_PER_NODE."
        )
    if tp is None:
        within_nodes = math.gcd(ranks // (pp or 1), *cluster.node_sizes)
        tp = _largest_divisor(within_nodes, architecture.max_tensor_ranks)
    if pp is None:
        pp = _largest_divisor(ranks // tp, min(len(cluster.node_sizes), architecture.layers))
    by_node = sorted(range(ranks), key=lambda rank: cluster.node_of_rank[rank])
    return Layout(tp, pp, ranks // (tp * pp), tuple(by_node))


def tensor_groups_cross_nodes(layout: Layout, cluster: Cluster) -> bool:
    nodes = [cluster.node_of_rank[rank] for rank in layout.rank_order]
    return any(len(set(nodes[start : start + layout.tp])) > 1 for start in range(0, len(nodes), layout.tp))


def _largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(min(number, limit), 0, -1) if number % divisor == 0)
