"""Where a stage runs, as far as its passes and its memory depend on that. Most stages of a layout have equal sites."""

import functools
from typing import NamedTuple

from ...parallel.mesh import Layout
from ..spec.cluster import Cluster, Device
from .routes import most_from_one_node, routes_of


class Site(NamedTuple):
    device: Device  # its ranks wait for each other and hold the same, so the weakest in each respect counts
    is_first: bool
    tensor_flows: float  # the most of TP's connections that leave one node
    context_flows: float  # and of CP's


class Sites:
    def __init__(self, layout: Layout, cluster: Cluster) -> None:
        self.routes, size = routes_of(layout, cluster.node_of_rank), len(layout.rank_order) // layout.pp
        self.devices = [cluster.weakest(layout.rank_order[stage * size :][:size]) for stage in range(layout.pp)]
        self.by_stage = [
            Site(device, stage == 0, *(most_from_one_node(each.items()) for each in flows))
            for stage, (device, *flows) in enumerate(
                zip(self.devices, self.routes.tensor, self.routes.context, strict=True)
            )
        ]
        self.first_alike = list(map(self.by_stage.index, self.by_stage))  # by stage: the first with an equal site


sites_of = functools.lru_cache(maxsize=1024)(Sites)
