"""Which of a layout's connections leave their node."""

import functools
import operator
from collections import Counter
from collections.abc import Iterable
from itertools import compress, pairwise

from ...parallel.comm.group import replicas_per_block
from ...parallel.mesh import Layout

Flows = Counter[tuple[int, int]]  # connections, by the nodes at their two ends


class Routes:
    def __init__(self, layout: Layout, node_of_rank: tuple[int, ...]) -> None:
        tp, size = layout.tp, layout.tp * layout.replicas
        nodes = [node_of_rank[rank] for rank in layout.rank_order]
        stages = [nodes[start : start + size] for start in range(0, len(nodes), size)]
        self.hops = [_crossing(*ends) for ends in pairwise(stages)]
        self.hops_inside = [flows.total() < size for flows in self.hops]  # whether any connection stays in its node
        self.first_to_last = _crossing(stages[0], stages[-1])
        # By stage. Collectives are taken to be rings.
        self.tensor = [_crossing(stage, _further_in_group(stage, tp, 1)) for stage in stages]
        self.context = [_all_pairs(stage, tp, layout.cp) for stage in stages]
        self.replicas = [_crossing(stage, stage[tp:] + stage[:tp]) for stage in stages]
        self.replicas_together = [replicas_per_block(stage[::tp]) for stage in stages]
        self._layout = layout

    @functools.cached_property
    def busiest_hops(self) -> list[tuple[float, tuple[int, int] | None]]:
        """By hop: the most connections that leave one node, and the two nodes that have the most between them."""
        return [
            (most_from_one_node(flows.items()), max(flows, key=flows.__getitem__, default=None)) for flows in self.hops
        ]

    @functools.cached_property
    def fewest_copies_sent(self) -> float:
        """Of a rank's gradients, by a stage's busiest node as they are reduced. The least of all stages."""
        by_stage = zip(self.replicas, self.replicas_together, strict=True)
        return min(most_from_one_node(flows.items()) * (1 - near / self._layout.replicas) for flows, near in by_stage)

    @property
    def crossing(self) -> list[str]:
        flows = {"TP": self.tensor, "CP": self.context, "PP": self.hops, "DP": self.replicas * (self._layout.dp > 1)}
        return [name for name, by_stage in flows.items() if any(by_stage)]


@functools.lru_cache(maxsize=1024)
def routes_of(layout: Layout, node_of_rank: tuple[int, ...]) -> Routes:
    return Routes(layout, node_of_rank)


def most_from_one_node(amounts: Iterable[tuple[tuple[int, int], float]]) -> float:
    sent: dict[int, float] = {}
    for (sender, _), amount in amounts:
        sent[sender] = sent.get(sender, 0) + amount
    return max(sent.values(), default=0)


def both_ways(flows: Flows) -> Flows:
    return flows + Counter({(receiver, sender): count for (sender, receiver), count in flows.items()})


def _crossing(senders: list[int], receivers: list[int]) -> Flows:
    return Counter(compress(zip(senders, receivers, strict=True), map(operator.ne, senders, receivers)))


def _all_pairs(nodes: list[int], tp: int, cp: int) -> Flows:
    """Of each CP group. If all neighbours share a node, so do all others."""
    by_distance = (_crossing(nodes, _further_in_group(nodes, tp * cp, tp * distance)) for distance in range(1, cp))
    neighbours = next(by_distance, Flows())
    return sum(by_distance, neighbours) if neighbours else neighbours


def _further_in_group(nodes: list[int], size: int, distance: int) -> list[int]:
    """Round each group of so many consecutive ranks."""
    following = nodes[distance:] + nodes[:distance]
    for place in range(distance):
        following[size - distance + place :: size] = nodes[place::size]
    return following
