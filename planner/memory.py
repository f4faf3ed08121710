"""A rank's peak memory, on the heaviest step that the data can give."""

from collections.abc import Sequence

from ..models.decoder import Recomputed
from ..parallel.buckets import BUCKET_ELEMENTS
from ..parallel.channels import RECEIVES_AHEAD
from ..parallel.vocabulary import NORMALISED_ROWS, chunk_tokens
from .candidate import Candidate
from .cluster import Device
from .rank_model import Stage
from .traffic import GRADIENT_BYTES

EAGER_TEMPORARY_BYTES = 16  # for each value of an unfused operation
USABLE_SHARE = 0.94  # the rest is for fragmentation and for this estimate's error
CONTEXT_BYTES = 1.25 * 2**30  # CUDA's and NCCL's own
PROCESS_BYTES = 4 * 2**30  # in host memory: Python, torch, CUDA's libraries, and the tensors being loaded
CHECKPOINT_BYTES = 12  # for a weight that trains: its master and two moments


def usable_bytes(device: Device) -> float:
    return USABLE_SHARE * device.memory - CONTEXT_BYTES * device.is_gpu


def state_bytes(candidate: Candidate, stage: Stage) -> float:
    """Weights, gradients, masters and Adam's moments. This much is needed whatever the batch."""
    size, value_bytes = candidate.model.size(stage), candidate.workload.value_bytes
    sharded = 8 if value_bytes == 4 else 12  # fp32 weights are their own masters
    return size.weights * value_bytes + size.trained * (GRADIENT_BYTES + sharded / candidate.layout.dp)


def peak_bytes(
    candidate: Candidate, stage: Stage, in_flight: int, recomputed: Recomputed, lag: int, large_chunks: bool = False
) -> float:
    model, workload = candidate.model, candidate.workload
    tokens, micro_batches = candidate.heaviest_step
    in_flight = min(in_flight, micro_batches)
    whole, cheap = model.recomputing(stage, recomputed)
    kept = model.costs(model.with_backward(stage)[len(whole) :]).size
    saved = kept.saved - model.costs(cheap).size.cheap
    share = workload.architecture.hidden_size / candidate.layout.tp
    values = (saved + share * (1 + len(whole))) * (1 if model.is_frozen(stage) else in_flight)
    values += max(0, model.costs(whole[:1]).size.saved - saved)  # a layer as it runs again
    if cheap and cheap.stop == stage.layers.stop:  # the last layer's gate comes back before anything is freed
        values += min(model.mlp_size, model.costs(cheap[-1:]).size.cheap)
    if lag:
        values += min(lag, micro_batches - in_flight) * kept.deferred + max(0, kept.deferred - kept.saved)
    passing = _passing_bytes(candidate, stage, large_chunks)
    return state_bytes(candidate, stage) + tokens * values * workload.value_bytes + passing


def host_bytes(candidate: Candidate, stages: Sequence[Stage]) -> tuple[float, float]:
    """On the fullest node: what the job needs, and how much more it takes to save in the background."""
    workload, layout, nodes = candidate.workload, candidate.layout, candidate.cluster.node_of_rank
    message = candidate.heaviest_step[0] * workload.architecture.hidden_size * workload.value_bytes / layout.tp
    per_rank = PROCESS_BYTES + (layout.pp > 1) * 4 * RECEIVES_AHEAD * message  # two channels each way
    snapshots = dict.fromkeys(nodes, 0.0)
    for place, rank in enumerate(layout.rank_order):
        size = candidate.model.size(stages[place // (layout.tp * layout.dp)])
        frozen = 0 if workload.tuning.lora else (size.weights - size.trained) * workload.value_bytes
        snapshots[nodes[rank]] += (size.trained * CHECKPOINT_BYTES + frozen) / layout.dp
    return per_rank * max(candidate.cluster.node_sizes.values()), max(snapshots.values())


def _passing_bytes(candidate: Candidate, stage: Stage, large_chunks: bool) -> float:
    """The largest set of temporaries: a layer's backward pass or the head's, beside a bucket of gradients."""
    model, workload, layout, fused = candidate.model, candidate.workload, candidate.layout, candidate.cluster.fused
    architecture, tokens = workload.architecture, candidate.heaviest_step[0]
    hidden, value_bytes = architecture.hidden_size, workload.value_bytes
    working_bytes = value_bytes if fused else EAGER_TEMPORARY_BYTES
    largest: float = tokens * (2 * model.mlp_size * working_bytes + 2 * hidden * value_bytes)
    if stage.is_last:
        logits = architecture.vocabulary_size // layout.tp
        chunk = min(tokens, chunk_tokens(logits, fused, large_chunks))
        head: float = chunk * logits * working_bytes + 2 * (tokens + chunk) * hidden * value_bytes
        if architecture.normalised_head:
            head += model.head.weights * value_bytes + 2 * 4 * min(logits, NORMALISED_ROWS) * hidden
        largest = max(largest, head)
    bucket = min(model.size(stage).trained, BUCKET_ELEMENTS) * GRADIENT_BYTES
    return largest + (layout.dp > 1) * 2 * bucket
