"""Times the engine's steps while TP's collectives, or the gather of new weights, cross a slow link.

A step runs from one update to the next, so that it holds a whole gather and the pass that hides it. The ways to run
it take turns on one engine. The link's rate is set from the step's own time, and corrected: by what TP's
collectives really add, or by how long the gather really takes.
"""

import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardline.corpus.rows.example import Example
from shardline.models.architecture import read_architecture
from shardline.parallel.comm.control import sum_over_world
from shardline.parallel.comm.group import Group, Work
from shardline.parallel.fake_mesh import _FakeGroup
from shardline.parallel.mesh import Layout, Mesh
from shardline.parallel.partition import partition_aligned
from shardline.planner.spec.plan import Plan
from shardline.planner.spec.workload import Workload
from shardline.training.engine.engine import Engine
from shardline.training.engine.loss import LogProbabilities
from shardline.training.objectives.next_token import NextTokenLoss

from harness.node_runs import report_checks

EXPOSED_SHARE = 0.2  # of a step, for TP's collectives
MOST_SHOWN = 1 / 3
DELAY_TOLERANCE = 0.2
CALIBRATING_ROUNDS = 3
MOST_CORRECTIONS = 4


class Way(NamedTuple):
    name: str
    slowed: bool
    at_once: bool = False  # whether each collective is waited for as soon as it has started
    tp_comm_overlap: bool = False


FREE, EXPOSED = Way("no delay", slowed=False), Way("fully exposed", slowed=True, at_once=True)
GATHER_WAYS = [FREE, EXPOSED, Way("hidden", slowed=True)]
TP_WAYS = [
    FREE,
    Way("no delay, with `tp_comm_overlap`", slowed=False, tp_comm_overlap=True),
    EXPOSED,
    Way("hidden without `tp_comm_overlap`", slowed=True),
    Way("hidden", slowed=True, tp_comm_overlap=True),
]


class Case(NamedTuple):
    """With one TP rank it has two replicas, and their gather is slowed."""

    config: Mapping[str, Any]
    dtype: torch.dtype
    tp: int
    row_tokens: int
    micro_batch_rows: int
    micro_batches: int

    @property
    def layout(self) -> Layout:
        return Layout(self.tp, 1, 1, tuple(range(self.tp))) if self.tp > 1 else Layout(1, 1, 2, (0, 1))


class Timings(NamedTuple):
    name: str
    aim: str
    aim_seconds: float  # what the collectives should add, fully exposed
    rate: float
    seconds: dict[str, list[float]]  # by way


class Link(ABC):
    @abstractmethod
    def mesh(self, layout: Layout) -> Mesh:
        """With each rank on a node of its own."""

    @abstractmethod
    def set_rate(self, rate: float | None) -> None:
        """In bytes a second. None is as fast as it can be."""

    @abstractmethod
    def carry(self, size: int, start: Callable[[], Work | None]) -> Work | None:
        """Starts a collective in which this rank sends so many bytes."""


@dataclass
class _Switch:
    link: Link
    way: Way = FREE


@dataclass(frozen=True)
class _SlowGroup(Group):
    inner: Group = field(kw_only=True)
    switch: _Switch = field(kw_only=True)

    def _all_reduce(self, tensor: Tensor) -> None:
        self.inner._all_reduce(tensor)


class _TensorGroup(_SlowGroup):
    def _start_all_gather(self, whole: Tensor, share: Tensor) -> Work | None:
        return self._carry(whole.nbytes - share.nbytes, partial(self.inner._start_all_gather, whole, share))

    def _start_reduce_scatter(self, share: Tensor, whole: Tensor) -> Work | None:
        return self._carry(whole.nbytes - share.nbytes, partial(self.inner._start_reduce_scatter, share, whole))

    def _start_pass_on(self, incoming: Tensor, outgoing: Tensor) -> Work | None:
        return self._carry(outgoing.nbytes, partial(self.inner._start_pass_on, incoming, outgoing))

    def _carry(self, size: int, start: Callable[[], Work | None]) -> Work | None:
        work = self.switch.link.carry(size, start)
        if work is None or not self.switch.way.at_once:
            return work
        work.wait()
        return None


class _Replicas(_SlowGroup):
    """The gradients' reduction is the same in every way, so a gather without delay leaves the link alone."""

    def _start_all_gather(self, whole: Tensor, share: Tensor) -> Work | None:
        if not self.switch.way.slowed:
            _FakeGroup(self.ranks, self.index, None)._start_all_gather(whole, share)
            return None
        return self.switch.link.carry(whole.nbytes - share.nbytes, partial(self.inner._start_all_gather, whole, share))

    def _start_reduce_scatter(self, share: Tensor, whole: Tensor) -> Work | None:
        return self.inner._start_reduce_scatter(share, whole)


class _Stepper:
    def __init__(self, case: Case, link: Link) -> None:
        self._case, self._switch, layout = case, _Switch(link), case.layout
        mesh = link.mesh(layout)
        mesh.tensor, mesh.data = self._slowed(_TensorGroup, mesh.tensor), self._slowed(_Replicas, mesh.data)
        architecture = read_architecture(dict(case.config), "the model")
        by_stage = ((architecture.layers,), (0,), (), (0,), (0,))
        tokens = case.micro_batch_rows * case.row_tokens
        self._plan = Plan(layout, tuple(mesh.node_of_rank), *by_stage, micro_batch_tokens=tokens)
        workload = Workload(architecture, [], case.row_tokens, case.dtype.itemsize)
        self._engine = Engine(workload, self._plan, mesh, case.dtype)
        for _, _, value in self._engine.weights():  # zeros would draw less power, and run faster than real weights
            value.fill_(1) if value.ndim == 1 else value.normal_(std=architecture.initial_deviation)
        self._engine.optimizer.publish_masters()
        ids = partition_aligned(architecture.vocabulary_size, case.tp, 0)  # a rank without peers embeds only its own
        shape = (layout.dp * case.micro_batches * case.micro_batch_rows, case.row_tokens)
        rows = np.random.default_rng(0).integers(ids.start, ids.stop, shape, np.int32)
        self._examples = [Example(row, row) for row in rows]
        self._result = self._engine.compute_gradients(NextTokenLoss(self._examples))
        self.slowed_bytes = 0  # that a rank sends in a step

    def step_seconds(self, way: Way, rate: float | None) -> float:
        self._switch.link.set_rate(rate if way.slowed or self._case.tp == 1 else None)
        self._switch.way, self._engine._plan = way, replace(self._plan, tp_comm_overlap=way.tp_comm_overlap)
        return _seconds(self._step)

    def forward_seconds(self) -> float:
        """Of one micro-batch, up to its losses."""
        examples = self._examples[: len(self._examples) // self._case.micro_batches]
        return _seconds(lambda: self._engine.evaluate(LogProbabilities(examples, 1)))

    def gather_seconds(self, rate: float) -> float:
        """By itself, with its copies."""
        self._switch.link.set_rate(rate)
        self._switch.way, gather = EXPOSED, self._engine._gather

        def run() -> None:
            gather.after_update()
            gather.finish()

        return _seconds(run)

    def _step(self) -> None:
        engine, before = self._engine, self._engine.sent_bytes
        if not self._result.finite:
            raise RuntimeError("A step is not finite, so the next would lack its update.")
        engine.update(self._result, learning_rate=0, max_grad_norm=1)
        gathered = engine.sent_bytes - before
        if self._switch.way.at_once:
            engine.wait_for_weights()
        engine.timeline.take()  # the two waits with which the trainer ends a step
        sum_over_world(torch.zeros(1))
        self._result = engine.compute_gradients(NextTokenLoss(self._examples))
        self.slowed_bytes = gathered or engine.sent_bytes - before

    def _slowed(self, kind: type[_SlowGroup], group: Group) -> Group:
        return kind(group.ranks, group.index, group.handle, group.traffic, inner=group, switch=self._switch)


def _seconds(work: Callable[[], object]) -> float:
    """The mean over ranks, of work that ends by waiting for the device."""
    sum_over_world(torch.zeros(1))
    began = time.perf_counter()
    work()
    return sum_over_world(torch.tensor([time.perf_counter() - began]))[0] / dist.get_world_size()


def measure(case: Case, link: Link, rounds: int) -> Timings:
    """All ranks call it together, and get the same."""
    link.set_rate(None)
    stepper, ways = _Stepper(case, link), TP_WAYS if case.tp > 1 else GATHER_WAYS

    def in_turns(chosen: Sequence[Way], rate: float | None, count: int) -> list[list[float]]:
        taken = [[stepper.step_seconds(way, rate) for way in chosen] for _ in range(count)]
        return [list(seconds) for seconds in zip(*taken, strict=True)]

    in_turns([way for way in reversed(ways) if not way.slowed], None, 1)  # compiles
    if case.tp > 1:
        name, aim = f"TP {case.tp}'s collectives", f"{EXPOSED_SHARE:.0%} of a step"
        free = statistics.median(*in_turns([FREE], None, CALIBRATING_ROUNDS))
        seconds = free * EXPOSED_SHARE / (1 - EXPOSED_SHARE)
    else:
        name, aim = "DP 2's gather of weights", "one forward pass"
        seconds = statistics.median([stepper.forward_seconds() for _ in range(1 + CALIBRATING_ROUNDS)][1:])
    rate = stepper.slowed_bytes / seconds
    for _ in range(MOST_CORRECTIONS):
        if case.tp > 1:
            taken_seconds = _added(*in_turns([EXPOSED, FREE], rate, CALIBRATING_ROUNDS))
        else:
            taken_seconds = statistics.median(stepper.gather_seconds(rate) for _ in range(CALIBRATING_ROUNDS))
        # A shaped link lets a burst through, and has a latency, so only the error is taken to follow the rate.
        delay = stepper.slowed_bytes / rate
        rate = stepper.slowed_bytes / max(delay / 2, delay + seconds - taken_seconds)
        if abs(taken_seconds / seconds - 1) < DELAY_TOLERANCE / 2:
            break
    by_way = zip(ways, in_turns(ways, rate, rounds), strict=True)
    return Timings(name, aim, seconds, rate, {way.name: taken for way, taken in by_way})


def _added(seconds: Sequence[float], baseline: Sequence[float]) -> float:
    return statistics.median(one - other for one, other in zip(seconds, baseline, strict=True))


def report(cases: Sequence[Timings]) -> bool:
    """What shows is counted from the fastest way without delay, so the overlap's own cost is part of it."""
    print("| Slowed | Link, MB/s | Way | Step, ms | Range | Added, ms |\n|---|---|---|---|---|---|")
    checks = {}
    for name, aim, aim_seconds, rate, seconds in cases:
        baseline = min((seconds[way] for way in seconds if way.startswith(FREE.name)), key=statistics.median)
        for way, taken in seconds.items():
            times = f"{1e3 * statistics.median(taken):.1f} | {1e3 * min(taken):.1f} to {1e3 * max(taken):.1f}"
            print(f"| {name} | {rate / 1e6:,.0f} | {way} | {times} | {1e3 * _added(taken, baseline):+.1f} |")
        exposed, shown = _added(seconds[EXPOSED.name], seconds[FREE.name]), _added(seconds["hidden"], baseline)
        as_slow = f"{name}, fully exposed: {1e3 * exposed:.1f} ms, where {aim} is {1e3 * aim_seconds:.1f} ms"
        checks[f"{as_slow}, to within {DELAY_TOLERANCE:.0%}"] = abs(exposed / aim_seconds - 1) <= DELAY_TOLERANCE
        whole = min(exposed, aim_seconds)  # the harder of the two
        share = shown / whole if whole > 0 else float("nan")
        checks[f"{name}, hidden: {share:.0%} of that time shows, target {MOST_SHOWN:.0%} at most"] = share <= MOST_SHOWN
    return report_checks(checks)
