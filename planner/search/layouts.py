"""The ways to lay TP, PP and DP over a cluster's ranks, and the best split of layers over stages."""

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
    tp, pp, counts = constraints.tp, constraints.pp, constraints.layers_per_stage
    if tp and tp > architecture.max_tensor_ranks:
        raise UserError(
            f"tensor_model_parallel_size is {tp}, but this model's heads split over at most "
            f"{architecture.max_tensor_ranks} ranks. Lower it."
        )
    if pp and pp > architecture.layers:
        raise UserError(f"{pp} pipeline stages are more than the model's {architecture.layers} layers. Use fewer.")
    if ranks % ((tp or 1) * (pp or 1)):
        raise UserError(
            f"tensor_model_parallel_size {tp or 1} x pipeline_model_parallel_size {pp or 1} must divide the number of "
            f"ranks, which is {ranks}. Change these keys, or NNODES and NPROC_PER_NODE."
        )
    if counts and (len(counts) != pp or sum(counts) != architecture.layers or not all(counts[:-1])):
        raise UserError(
            f"layers_per_stage is {list(counts)}. Give {pp} numbers, one a stage, that add up to the model's "
            f"{architecture.layers} layers. Only the last may be 0."
        )


def layouts(architecture: Architecture, cluster: Cluster, constraints: PlanConstraints) -> Iterator[Layout]:
    """A TP group is consecutive ranks of a node, as far as it can be. Either stages or replicas then cross nodes.

    Experts are spread over that group, so with them it leaves a node only if the job demands it.
    """
    ranks = len(cluster.node_of_rank)
    by_node = sorted(range(ranks), key=lambda rank: cluster.node_of_rank[rank])
    for tp in _sizes(ranks, architecture.max_tensor_ranks, constraints.tp):
        groups = [by_node[start : start + tp] for start in range(0, ranks, tp)]
        crosses = any(cluster.node_of_rank[group[0]] != cluster.node_of_rank[group[-1]] for group in groups)
        if crosses and any(architecture.experts_by_layer) and not constraints.tp:
            continue
        for pp in _sizes(ranks // tp, architecture.layers, constraints.pp):
            orders = [by_node]
            if len(cluster.node_sizes) > 1:
                orders.append([rank for stage in range(pp) for group in groups[stage::pp] for rank in group])
            for order in [constraints.rank_order] if constraints.rank_order else dict.fromkeys(map(tuple, orders)):
                yield Layout(tp, pp, ranks // (tp * pp), order)


def _sizes(ranks: int, limit: int, constraint: int | None) -> list[int]:
    return [size for size in range(1, min(ranks, limit) + 1) if ranks % size == 0 and constraint in (None, size)]


def balance(layers: int, stages: int, cost: Callable[[Stage], tuple[float, ...]]) -> tuple[int, ...]:
    """From an even split, the dearest stage gives a layer to the one that takes it most cheaply, while that helps.

    Only the last stage, which has the head, may end with none. Of equals, the later stage gets the layer.
    """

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
