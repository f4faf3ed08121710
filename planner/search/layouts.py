"""The ways to lay TP, CP, PP and DP over a cluster's ranks, and the best split of layers over stages."""

import functools
import sys
from collections.abc import Callable, Iterator

from ...errors import UserError
from ...models.architecture import Architecture
from ...models.layers.costs import Conditions
from ...models.shards import fullest_shard
from ...models.tuning import FULL
from ...parallel.mesh import Layout
from ...parallel.partition import partition
from ..cost.candidate import Stage, stages_of
from ..spec.cluster import Cluster
from ..spec.plan import PlanConstraints


def check_constraints(architecture: Architecture, ranks: int, constraints: PlanConstraints) -> None:
    tp, cp, pp, counts = constraints.tp, constraints.cp or 1, constraints.pp, constraints.layers_per_stage
    if tp and tp > architecture.max_tensor_ranks:
        raise UserError(
            f"tensor_model_parallel_size is {tp}, but this model's heads split over at most "
            f"{architecture.max_tensor_ranks} ranks. Lower it."
        )
    if pp and pp > architecture.layers:
        raise UserError(f"{pp} pipeline stages are more than the model's {architecture.layers} layers. Use fewer.")
    if cp > (most := architecture.max_context_ranks(tp or 1)):
        raise UserError(
            f"context_parallel_size is {cp}, but at TP {tp or 1} this model's heads split over at most {most}. "
            "Lower it."
        )
    if constraints.choices.get("token_pipelining") and not architecture.takes_segments:
        raise UserError("This model has a kind of layer that takes only whole rows. Remove token_pipelining.")
    if ranks % ((tp or 1) * cp * (pp or 1)):
        raise UserError(
            f"tensor_model_parallel_size {tp or 1} x {f'context_parallel_size {cp} x ' * (cp > 1)}"
            f"pipeline_model_parallel_size {pp or 1} must divide the number of ranks, which is {ranks}. "
            "Change these keys, or NNODES and NPROC_PER_NODE."
        )
    if counts and (len(counts) != pp or sum(counts) != architecture.layers or not all(counts[:-1])):
        raise UserError(
            f"layers_per_stage is {list(counts)}. Give {pp} numbers, one a stage, that add up to the model's "
            f"{architecture.layers} layers. Only the last may be 0."
        )


def layouts(
    architecture: Architecture, cluster: Cluster, constraints: PlanConstraints, most_cp: int = sys.maxsize
) -> Iterator[Layout]:
    """TP's and CP's ranks are consecutive ones of a node, as far as they can be. Either stages or DP then cross nodes.

    CP leaves a node only if the job demands it. So does TP with experts, which are spread over its group.
    """
    ranks, nodes = len(cluster.node_of_rank), cluster.node_of_rank
    by_node = sorted(range(ranks), key=nodes.__getitem__)
    for tp in _sizes(ranks, architecture.max_tensor_ranks, constraints.tp):
        for cp in _sizes(ranks // tp, min(most_cp, architecture.max_context_ranks(tp)), constraints.cp):
            groups = [by_node[start : start + tp * cp] for start in range(0, ranks, tp * cp)]
            unasked = (cp > 1 and not constraints.cp) or (
                tp > 1 and not constraints.tp and any(architecture.experts_by_layer)
            )
            if unasked and any(nodes[group[0]] != nodes[group[-1]] for group in groups):
                continue
            for pp in _sizes(len(groups), architecture.layers, constraints.pp):
                orders = [by_node]
                if len(cluster.node_sizes) > 1 and not _interchangeable(cluster, tp * cp):
                    orders.append([rank for stage in range(pp) for group in groups[stage::pp] for rank in group])
                for order in [constraints.rank_order] if constraints.rank_order else dict.fromkeys(map(tuple, orders)):
                    yield Layout(tp, pp, len(groups) // pp, order, cp)


def _interchangeable(cluster: Cluster, group: int) -> bool:
    """Whether groups of so many ranks have equal nodes to themselves, so that their order changes nothing."""
    return cluster.has_equal_nodes and group % max(cluster.node_sizes.values()) == 0


def _sizes(ranks: int, limit: int, constraint: int | None) -> list[int]:
    return [size for size in range(1, min(ranks, limit) + 1) if ranks % size == 0 and constraint in (None, size)]


def balance(layers: int, stages: int, cost: Callable[[Stage], tuple[float, ...]]) -> tuple[int, ...]:
    """From an even split, the dearest stage gives a layer to the one that takes it most cheaply, while that helps.

    Only the last stage, which has the head, may end with none. Of equals, the later stage gets the layer.
    """

    cost = functools.cache(cost)  # a move leaves most stages as they were

    def dearest_first(counts: list[int]) -> list[tuple[tuple[float, ...], int]]:
        return sorted(((cost(stage), -stage.number) for stage in stages_of(counts)), reverse=True)

    def with_another_layer(stage: Stage, giver: int) -> tuple[float, ...]:
        first, end = stage.layers.start, stage.layers.stop
        return cost(stage._replace(layers=range(first - 1, end) if giver < stage.number else range(first, end + 1)))

    counts = [len(partition(layers, stages, stage)) for stage in reversed(range(stages))]
    ranking = dearest_first(counts)
    while stages > 1:
        givers = (-number for _, number in ranking if counts[-number] > (-number < stages - 1))
        if (giver := next(givers, None)) is None:
            break
        others = [stage for stage in reversed(stages_of(counts)) if stage.number != giver]
        taker = min(others, key=lambda stage: with_another_layer(stage, giver)).number
        moved = [count + (stage == taker) - (stage == giver) for stage, count in enumerate(counts)]
        if (after := dearest_first(moved)) >= ranking:
            break
        counts, ranking = moved, after
    return tuple(counts)


def split_layers(architecture: Architecture, stages: int, length: int) -> tuple[int, ...]:
    """By the FLOPs of full training alone, for when there is no job."""
    costs = fullest_shard(architecture, 1, FULL).layer_costs(Conditions())
    layers = [round(6 * each.forward.weights + 3 * each.forward.attention * length) for each in costs]
    head = 6 * architecture.vocabulary_size * architecture.hidden_size

    def flops(stage: Stage) -> tuple[float]:
        return (sum(layers[stage.layers.start : stage.layers.stop]) + stage.is_last * head,)

    return balance(architecture.layers, stages, flops)


def stages_of_node(stages: int, nodes: int, node: int) -> range:
    """Those that have ranks on the node, where stages cross nodes of one size."""
    return range(node * stages // nodes, -(-(node + 1) * stages // nodes))
