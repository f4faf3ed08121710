"""Turns every rank's partial gradients into the gradient of the whole step, once a step."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.group import Group
from ..mesh import Mesh
from ..shards import Holders, Parameter
from ..timeline import Activity, Timeline
from .buckets import Bucket, cut_into_slabs, fill_buckets, gradient_buckets, reduce_gradients, unpack
from .side_queue import SideQueue, Ticket


class _Copies(NamedTuple):
    """The pieces that all ranks of a group hold."""

    group: Group
    buckets: list[Bucket]
    across_stages: bool


class GradientSync:
    """Reduces buckets over DP as their last gradients arrive, and then sums the copies of shared pieces.

    Afterwards `owned` holds the gradient. The other rows of `Parameter.grad` mean nothing.
    Over all ranks, `first_copies` has each element of the model once.
    """

    def __init__(
        self, parameters: Sequence[Parameter], holders: Holders, mesh: Mesh, timeline: Timeline, queue: SideQueue
    ) -> None:
        """`parameters` are in the order of the forward pass, so gradients are finished in about the reverse one.

        `holders` are those of the pieces that train.
        """
        self._parameters, self._mesh = [parameter for parameter in parameters if parameter.trains], mesh
        self._timeline, self._queue = timeline, queue
        slabs = [slab for slab in cut_into_slabs(reversed(parameters)) if slab.source in holders]
        self.buckets = gradient_buckets(slabs) if mesh.data.size > 1 else []
        self.owned = [owned for slab in slabs if (owned := slab.owned(mesh.data)).piece.size]
        self.first_copies = [slab for slab in self.owned if holders[slab.source][0] == mesh.coordinate]
        self._counted = [slab.grad for slab in self.first_copies]

        by_place = sorted(self.owned, key=lambda slab: (slab.piece.name, slab.piece.rows.start))
        sharing = sorted({sharers for sharers in holders.values() if len(sharers) > 1})
        self._copies = [
            _Copies(group, buckets, across_stages=len({coordinate.stage for coordinate in sharers}) > 1)
            for sharers, group in mesh.groups_among(sharing).items()
            if (buckets := fill_buckets(slab for slab in by_place if holders[slab.source] == sharers))
        ]

        self._reductions: deque[Ticket] = deque()
        self._waiting: deque[Bucket] = deque()
        self._gradients_due: dict[Parameter, int] = {}
        for parameter in parameters:
            parameter.on_gradient = self._on_gradient

    def begin_step(self, micro_batches: int) -> None:
        for parameter in self._parameters:
            parameter.stale = True
            if not micro_batches:
                parameter.clear_if_stale()
            self._gradients_due[parameter] = micro_batches * parameter.gradients_per_micro_batch
        self._waiting = deque(self.buckets)

    def finish_step(self) -> None:
        # A gradient too many may have missed its bucket, and one too few was never computed.
        wrong = [parameter.pieces[0].name for parameter, due in self._gradients_due.items() if due or parameter.stale]
        if wrong:
            raise RuntimeError(f"{wrong[0]} did not get the gradients that it declares")
        if self.buckets:
            self._timeline.switch_to(Activity.GRADIENT_SYNC)
        self._launch_finished_buckets()
        while self._reductions:
            self._reductions.popleft().wait()
        for copies in self._copies:
            self._sum(copies)

    def squared_norm(self) -> Tensor:
        """This rank's term of the squared gradient norm. Over all ranks, each element counts once."""
        device = self._mesh.device
        # The CPU adds in sequence, which loses digits in fp32. The GPU adds as a tree.
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        norms = torch._foreach_norm(self._counted, 2, dtype) if self._counted else ()
        return torch.stack([torch.zeros((), dtype=dtype, device=device), *norms]).double().square().sum()

    def _sum(self, copies: _Copies) -> None:
        if copies.across_stages:  # meet first, or the pipeline's drain would pass for a slow link
            self._timeline.switch_to(Activity.PIPELINE_WAIT)
            copies.group.sum_in_place(torch.zeros(1, device=self._mesh.device))
        self._timeline.switch_to(Activity.GRADIENT_SYNC)
        for bucket in copies.buckets:
            packed = torch.cat([slab.grad.view(-1) for slab in bucket])
            copies.group.sum_in_place(packed)
            unpack([slab.grad for slab in bucket], packed.split([slab.piece.size for slab in bucket]))

    def _on_gradient(self, parameter: Parameter) -> None:
        self._gradients_due[parameter] -= 1
        if parameter.finish_gradient and not self._gradients_due[parameter]:
            parameter.finish_gradient()
        self._launch_finished_buckets()

    def _launch_finished_buckets(self) -> None:
        """In a fixed order, which all replicas share, and off the path of the compute."""
        while self._waiting and not any(self._gradients_due[slab.parameter] for slab in self._waiting[0]):
            bucket = self._waiting.popleft()
            self._reductions.append(self._queue.start(partial(reduce_gradients, bucket, self._mesh.data)))
