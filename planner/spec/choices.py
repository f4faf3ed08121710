"""The seam of a choice of the plan: one field here, its cost in `planner/cost/`, and its use in the engine.

The search tries all of a field's options, unless the job has a key of the same name that fixes it. Choices hold for the
whole model and bear on rounding. What differs by stage is the scheduler's.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any

from ...parallel.mesh import Layout
from .cluster import Cluster
from .workload import Workload

# Larger micro-batches take more memory, and are no faster.
MOST_GPU_TOKENS = 16384
MOST_GPU_TOKENS_FOR_EXPERTS = 65536  # each of them gets only a few
MOST_CPU_TOKENS = 1024
FEWEST_TOKENS = 64
FEWEST_GPU_SEGMENT_TOKENS = 1024
# Of the longest example. Even one cuts a preference pair. Near the best count, the time is flat.
SEGMENTS = (1, 2, 4, 8, 16, 32, 64)

Chosen = Mapping[str, Any]  # what the job fixes, and the fields before
Options = Callable[[Workload, Cluster, Layout, Chosen], Iterable[Any]]


def choice(default: Any, options: Options, in_words: str) -> Any:
    """The default is also what an earlier release's plan has. `in_words` describes any other value, at `{}`."""
    return field(default=default, metadata={"options": options, "in_words": in_words})


def _token_pipelinings(workload: Workload, cluster: Cluster, layout: Layout, chosen: Chosen) -> list[bool]:
    """Without flash attention, a GPU would keep a mask for each segment."""
    has_kernels = not cluster.on_gpu or (cluster.oldest_generation >= 8 and workload.value_bytes == 2)
    sizes = (
        [chosen["micro_batch_tokens"]] if "micro_batch_tokens" in chosen else _segment_sizes(workload, cluster, layout)
    )
    cuts = any(size < workload.longest for size in sizes)
    return [False, True] if layout.pp > 1 and has_kernels and cuts and workload.architecture.takes_segments else [False]


def _segment_sizes(workload: Workload, cluster: Cluster, layout: Layout) -> list[int]:
    fewest = layout.cp * (FEWEST_GPU_SEGMENT_TOKENS if cluster.on_gpu else FEWEST_TOKENS)
    sizes = (workload.flops.first_segment(workload.longest_sequence, count) for count in SEGMENTS)
    return [size for size in sizes if fewest <= size < workload.longest]


def _micro_batch_sizes(workload: Workload, cluster: Cluster, layout: Layout, chosen: Chosen) -> Iterator[int]:
    """From the largest, each about two thirds of the last."""
    if chosen["token_pipelining"] and (sizes := _segment_sizes(workload, cluster, layout)):
        yield from sizes
        return
    unit = workload.longest if workload.uniform else 1
    all_rows = -(-len(workload.step) // layout.dp) * workload.longest
    on_gpu = MOST_GPU_TOKENS_FOR_EXPERTS if any(workload.architecture.experts_by_layer) else MOST_GPU_TOKENS
    most = max(1, min(layout.cp * (on_gpu if cluster.on_gpu else MOST_CPU_TOKENS), all_rows) // unit)
    fewest = max(FEWEST_TOKENS, workload.tokens / len(workload.step)) / unit
    yield most * unit
    ladder = sorted({factor << shift for factor in (1, 3) for shift in range(most.bit_length())}, reverse=True)
    yield from (size * unit for size in ladder if fewest <= size < most)


def _mlp_chunks(workload: Workload, cluster: Cluster, layout: Layout, chosen: Chosen) -> list[int]:
    """Only for rows that are longer than a chunk. Smaller micro-batches serve the others better."""
    usual = {kind.chunk_tokens(layout.tp, cluster.fused) for kind in workload.architecture.block_kinds}
    return [0, *sorted(size for size in usual if size and workload.longest > size * layout.cp)]


def _optimizer_offloads(workload: Workload, cluster: Cluster, layout: Layout, chosen: Chosen) -> list[bool]:
    return [False, True] if cluster.on_gpu else [False]


def _tp_overlaps(workload: Workload, cluster: Cluster, layout: Layout, chosen: Chosen) -> list[bool]:
    return [False, True] if layout.tp > 1 and cluster.on_gpu else [False]


@dataclass(frozen=True, kw_only=True, eq=False)
class Choices:
    token_pipelining: bool = choice(False, _token_pipelinings, "long rows in segments")
    micro_batch_tokens: int = choice(0, _micro_batch_sizes, "micro_batch_tokens {}")
    mlp_chunk_tokens: int = choice(0, _mlp_chunks, "mlp_chunk_tokens {}")  # 0 for no chunks
    offload_optimizer: bool = choice(False, _optimizer_offloads, "optimizer state in host memory")
    tp_comm_overlap: bool = choice(False, _tp_overlaps, "TP's forward collectives overlapped")

    @property
    def choices(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in CHOICES}


CHOICES: dict[str, Field[Any]] = {each.name: each for each in fields(Choices)}
