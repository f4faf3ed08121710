"""The split of layers that makes the dearest stage cheapest."""

from collections.abc import Callable

from ...models.architecture import Architecture
from ...models.flops import TrainingFlops
from ...models.tuning import FULL
from ...parallel.partition import partition
from ..cost.rank_model import Stage, stages_of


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
    flops = TrainingFlops.of(architecture, FULL)
    layer, head = flops(length, 0) // architecture.layers, flops(0, length)
    return balance(architecture.layers, stages, lambda stage: (len(stage.layers) * layer + stage.is_last * head,))


def stages_of_node(stages: int, nodes: int, node: int) -> range:
    """Those that have ranks on the node, where stages cross nodes of one size."""
    return range(node * stages // nodes, -(-(node + 1) * stages // nodes))
