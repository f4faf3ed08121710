"""What DeepSpeed ZeRO-3 would take for the same step, at best."""

from typing import NamedTuple

from ...models.decoder import Recomputed
from ...parallel.mesh import Layout
from ..spec.cluster import Cluster
from ..spec.workload import Workload
from . import timing
from .candidate import Candidate
from .rank_model import stages_of


class Zero3(NamedTuple):
    step_seconds: float
    link_bytes: int


def zero3(workload: Workload, cluster: Cluster, rows_per_device: int) -> Zero3:
    """Each round of micro-batches gathers all weights twice and reduces the gradients, over a ring of all ranks.

    It is granted Shardline's kernels, no padding, enough memory, and a perfect overlap of its transfers. Every layer is
    recomputed, as LLaMA-Factory does by default.
    """
    ranks, layers = len(cluster.node_of_rank), workload.architecture.layers
    rows = -(-len(workload.step) // ranks)
    tokens = -(-rows_per_device * workload.tokens // len(workload.step))
    candidate = Candidate(workload, cluster, Layout(1, 1, ranks, tuple(range(ranks))), micro_batch_tokens=int(tokens))
    (stage,) = stages_of([layers])
    size = candidate.model.size(stage)
    one_round = 2 * size.weight_bytes(workload.value_bytes) + size.trained * workload.value_bytes
    sent = -(-rows // rows_per_device) * one_round * (ranks - 1) / ranks
    one_node = len(cluster.node_sizes) == 1
    transfers = sent / (cluster.inside if one_node else cluster.between).collectives.rate
    times = timing.stage_times(candidate, stage, Recomputed(layers), deferring=False)
    passes = len(candidate.micro_batches) * sum(times)
    return Zero3(max(transfers, passes) + timing.update_seconds(candidate, stage), 0 if one_node else round(sent))
