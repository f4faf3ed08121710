"""One node of step_time.py. Its last line is JSON: each case's layout, name, seconds, prediction and busy share."""

import json
import os
import statistics
import time
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardline.corpus.rows.example import Example
from shardline.models.architecture import read_architecture
from shardline.models.decoder import DecoderPass
from shardline.models.segments import Segment
from shardline.parallel.mesh import Layout, Mesh
from shardline.parallel.pipeline.simulator import StageTimes
from shardline.planner.cost.estimate import Estimate
from shardline.planner.spec.cluster import Cluster
from shardline.planner.spec.plan import Plan
from shardline.planner.spec.workload import TokenCounts, Workload
from shardline.runtime.probe.measure import measure
from shardline.runtime.world import World, join_world
from shardline.training.engine.engine import Engine
from shardline.training.objectives.next_token import NextTokenLoss

HIDDEN, MICRO_BATCH_ROWS, MICRO_BATCHES = 128, 8, 16
TIMED_STEPS = 3
USUAL = StageTimes(0.05, 0.05, 0.05)
WHOLE_ROWS, IN_SEGMENTS = "8 long rows, whole", "8 long rows, in 12 segments"


class Case(NamedTuple):
    name: str
    dp: int = 1
    warmup: int = 1
    deferring: bool = False
    times: StageTimes = USUAL  # of a micro-batch, however it is cut
    last_stage_factor: float = 1
    row_tokens: int = 64  # a transfer is then 262 kB
    mlp_size: int = 8
    rows: int = MICRO_BATCHES * MICRO_BATCH_ROWS
    micro_batch_rows: int = MICRO_BATCH_ROWS
    segments: int = 1  # of a row


def cases(nodes: int) -> list[Case]:
    long_rows = Case(WHOLE_ROWS, times=StageTimes(0.5, 0.5, 0.5), row_tokens=1024, rows=8, micro_batch_rows=1)
    return [
        Case("no extra warm-up", warmup=0),
        Case("warm-up 1"),
        Case("deferred weight gradients", deferring=True),
        Case("a slow last stage", last_stage_factor=1.5),
        Case("bound by the link", warmup=2, times=StageTimes(0.025, 0.025, 0.025)),
        Case("stages and replicas", dp=2),
        Case("replicas alone", dp=nodes, row_tokens=2, mlp_size=1024),  # 1.8 MB of gradients, and little to compute
        long_rows,
        long_rows._replace(name=IN_SEGMENTS, segments=12),
    ]


def wait_until(end: float) -> None:
    time.sleep(max(0, end - time.perf_counter()))


class WaitingPass:
    """As in a real pass, weight gradients are ready one by one. Unless deferred, they hold up the input gradient."""

    def __init__(self, inner: DecoderPass, times: StageTimes) -> None:
        self._inner, self._times = inner, times
        self.input_shape, self.output_shape = inner.input_shape, inner.output_shape

    def forward(self, activation: Tensor | None) -> Tensor:
        end, output = time.perf_counter() + self._times.forward, self._inner.forward(activation)
        wait_until(end)
        return output

    def input_gradient(self, output_grad: Tensor | None, defer_weight_gradients: bool) -> Tensor:
        start, times = time.perf_counter(), self._times
        gradient = self._inner.input_gradient(output_grad, defer_weight_gradients=True)
        if defer_weight_gradients:
            wait_until(start + times.input_gradient)
        else:
            self._spread_weight_gradients(start, times.input_gradient + times.weight_gradient)
        return gradient

    def weight_gradients(self) -> None:
        self._spread_weight_gradients(time.perf_counter(), self._times.weight_gradient)

    def _spread_weight_gradients(self, start: float, seconds: float) -> None:
        queue = self._inner._split.weight_gradients
        for end in np.linspace(start, start + seconds, len(queue) + 1)[1:]:
            wait_until(end)
            queue.popleft()()


class WaitingEngine(Engine):
    times: StageTimes

    def _passes(self, *arguments: Any) -> tuple[list[Any], Tensor]:
        passes, sums = super()._passes(*arguments)
        return [WaitingPass(each, self._times_of(each.segment)) for each in passes], sums

    def _times_of(self, segment: Segment | None) -> StageTimes:
        """A segment waits for its share of its row's arithmetic."""
        if segment is None:
            return self.times
        positions, length, time_of = segment.positions, segment.example_length, self.workload.flops.time_of
        share = time_of(len(positions), positions.stop**2 - positions.start**2) / time_of(length, length**2)
        return StageTimes(*(share * seconds for seconds in self.times))


def run(world: World, cluster: Cluster, case: Case) -> tuple[str, str, float, float, float]:
    ranks = world.control.size
    pp, row_tokens = ranks // case.dp, case.row_tokens
    config = {
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "num_attention_heads": 2,
        "intermediate_size": case.mlp_size,
    }
    architecture = read_architecture(config | {"num_hidden_layers": pp, "vocab_size": 16}, "the model")
    rows = np.zeros((case.rows, row_tokens), dtype=np.int32)
    workload = Workload(architecture, [TokenCounts.of_sequences(row_tokens)] * len(rows), row_tokens, value_bytes=4)
    first_segment = workload.flops.first_segment(row_tokens, case.segments)
    plan = Plan(
        Layout(1, pp, case.dp, tuple(range(ranks))),
        cluster.node_of_rank,
        layers_per_stage=(1,) * pp,
        token_pipelining=case.segments > 1,
        micro_batch_tokens=first_segment if case.segments > 1 else case.micro_batch_rows * row_tokens,
        recompute_by_stage=(0,) * pp,
        cheap_recompute_by_stage=(0,) * pp,
        warmup_by_link=(case.warmup,) * (pp - 1),
        lag_by_stage=tuple(stage * case.deferring for stage in range(pp)),
    )
    times = [*[case.times] * (pp - 1), StageTimes(*(case.last_stage_factor * seconds for seconds in case.times))]
    of_a_pass = [StageTimes(*(seconds / case.segments for seconds in stage)) for stage in times]
    predicted = Estimate.of(workload, cluster, plan).step_seconds_with(of_a_pass, [0] * pp)

    mesh = Mesh(plan.layout, world.device, world.timeout, plan.node_of_rank)
    engine = WaitingEngine(workload, plan, mesh, torch.float32)
    engine.times = times[mesh.coordinate.stage]
    for held in engine.weights():
        held.value.normal_(std=0.02)
    engine.optimizer.publish_masters()
    ends = []
    for _ in range(1 + TIMED_STEPS):
        result = engine.compute_gradients(NextTokenLoss([Example(row, row) for row in rows], 0))
        engine.update(result, learning_rate=1e-4, max_grad_norm=1)
        ends.append(time.perf_counter())
    measured = float(statistics.median(np.diff(ends)))
    busy = statistics.mean(map(sum, times)) * case.rows / (case.micro_batch_rows * case.dp)
    return str(plan.layout), case.name, measured, predicted, busy / measured


def main() -> None:
    node, nodes = os.environ["NODE_RANK"], os.environ["NNODES"]
    os.environ.update(RANK=node, WORLD_SIZE=nodes, LOCAL_RANK="0")
    world = join_world(use_cpu=True, timeout_seconds=300, value_bytes=4)
    cluster = measure(world, torch.float32).applied_to(world.cluster)
    results = [run(world, cluster, case) for case in cases(int(nodes))]
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps(results))


if __name__ == "__main__":
    main()
