"""Which of a layout's connections leave their node."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

from ...parallel.comm.group import replicas_per_block
from ...parallel.mesh import Layout

Flows = Counter[tuple[int, int]]  # connections, by the nodes at their two ends


class Routes:
    def __init__(self, layout: Layout, node_of_rank: tuple[int, ...]) -> None:
        tp, size = layout.tp, layout.tp * layout.dp
        nodes = [node_of_rank[rank] for rank in layout.rank_order]
        stages = [nodes[start : start + size] for start in range(0, len(nodes), size)]
        self.hops = [_crossing(zip(*ends, strict=True)) for ends in pairwise(stages)]
        self.first_to_last = _crossing(zip(stages[0], stages[-1], strict=True))
        # By stage. Collectives are taken to be rings.
        self.tensor = [_rings(stage[start : start + tp] for start in range(0, size, tp)) for stage in stages]
        self.replicas = [_rings(stage[index::tp] for index in range(tp)) for stage in stages]
        self.replicas_together = [replicas_per_block(stage[::tp]) for stage in stages]

    @property
    def crossing(self) -> list[str]:
        flows = {"TP": self.tensor, "PP": self.hops, "DP": self.replicas}
        return [name for name, by_stage in flows.items() if any(by_stage)]


@functools.lru_cache(maxsize=256)
def routes_of(layout: Layout, node_of_rank: tuple[int, ...]) -> Routes:
    return Routes(layout, node_of_rank)


def most_from_one_node(amounts: Iterable[tuple[tuple[int, int], float]]) -> float:
    sent: dict[int, float] = {}
    for (sender, _), amount in amounts:
        sent[sender] = sent.get(sender, 0) + amount
    return max(sent.values(), default=0)


def both_ways(flows: Flows) -> Flows:
    return flows + Counter({(receiver, sender): count for (sender, receiver), count in flows.items()})


def _crossing(connections: Iterable[tuple[int, int]]) -> Flows:
    return Counter(ends for ends in connections if ends[0] != ends[1])


def _rings(groups: Iterable[Sequence[int]]) -> Flows:
    return _crossing(ends for nodes in groups for ends in pairwise([*nodes, nodes[0]]))
