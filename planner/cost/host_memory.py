"""What ranks take of their nodes' own memory."""

from collections.abc import Sequence
from typing import NamedTuple

from ...models.decoder import Recomputed
from ...optim.offloaded import BUCKET_ELEMENTS, BUCKETS_UNDER_WAY
from ...parallel.comm.channels import RECEIVES_AHEAD
from ...parallel.offload.activations import PAGE_BYTES
from .candidate import Candidate
from .rank_model import Stage
from .traffic import GRADIENT_BYTES

PROCESS_BYTES = 4 * 2**30  # Python, torch, CUDA's libraries, and the tensors being loaded
DECODING_BYTES = 2 * 2**30  # the processes that decode media, and the frames that wait
USABLE_SHARE = 0.95  # of what is free. Running out ends in the kernel's silent kill


class HostBytes(NamedTuple):
    needed: float
    snapshot: float  # how much more it takes to save in the background


def of_rank(candidate: Candidate, stage: Stage, in_flight: int, recomputed: Recomputed) -> HostBytes:
    workload, layout, size = candidate.workload, candidate.layout, candidate.model.size(stage)
    tokens, micro_batches = candidate.heaviest_step
    share = tokens * workload.architecture.hidden_size * workload.value_bytes / layout.tp
    needed = PROCESS_BYTES + (layout.pp > 1) * 4 * RECEIVES_AHEAD * share  # two channels each way
    needed += DECODING_BYTES * (workload.media is not None and stage.number == 0)
    inputs = len(candidate.model.offloading(stage, recomputed)) * min(in_flight, micro_batches)
    needed += inputs * -(-share // PAGE_BYTES) * PAGE_BYTES
    owned = size.trained / layout.dp
    state = owned * workload.optimizer.bytes_per_weight
    if candidate.offload_optimizer:
        staged = BUCKETS_UNDER_WAY * min(owned, BUCKET_ELEMENTS)
        needed += state + staged * (GRADIENT_BYTES + workload.value_bytes)
    frozen = 0 if workload.tuning.lora else (size.weights - size.trained) * workload.value_bytes
    return HostBytes(needed, state + frozen / layout.dp)


def by_node(candidate: Candidate, by_stage: Sequence[HostBytes]) -> dict[int, HostBytes]:
    layout, ranks = candidate.layout, dict[int, list[HostBytes]]()
    for place, rank in enumerate(layout.rank_order):
        ranks.setdefault(candidate.cluster.node_of_rank[rank], []).append(by_stage[place // (layout.tp * layout.dp)])
    return {node: HostBytes(*map(sum, zip(*own, strict=True))) for node, own in ranks.items()}
