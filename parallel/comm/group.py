"""Collectives over an ordered set of ranks. A group of one rank costs nothing."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Result = TypeVar("Result", covariant=True)

# torch 2.13 renamed these two, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Traffic:
    """Counts the bytes that one rank sends to other nodes. Any thread may count."""

    def __init__(self, rank: int, node_of_rank: Sequence[int]) -> None:
        self._node, self._node_of_rank = node_of_rank[rank], node_of_rank
        self._lock = threading.Lock()
        self.sent_bytes = 0  # so far

    def count(self, destination: int, size: int) -> None:
        if self._node_of_rank[destination] != self._node:
            with self._lock:
                self.sent_bytes += size


class Awaited(Protocol[Result]):
    def wait(self) -> Result: ...


Work = Awaited[object]


class _Unfinished(NamedTuple):
    finish: Callable[[], object]

    def wait(self) -> object:
        return self.finish()


@dataclass(frozen=True)
class Pending:
    """A collective under way."""

    work: Work | None
    result: Callable[[], Tensor]

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.result()


@dataclass(frozen=True)
class Group:
    ranks: tuple[int, ...]
    index: int
    handle: dist.ProcessGroup | None
    traffic: Traffic | None = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    @functools.cached_property
    def upstream(self) -> list[int]:
        """All indices, from this rank's own backwards round the ring. That is the order in which shares arrive."""
        ring = sorted(self.ranks)
        own = ring.index(self.ranks[self.index])
        return [self.ranks.index(ring[own - distance]) for distance in range(self.size)]

    def all_gather(self, share: Tensor) -> Pending:
        """Everyone's equal shares, joined along the first axis."""
        if self.size == 1:
            return Pending(None, lambda: share)
        whole = share.new_empty((self.size * len(share), *share.shape[1:]))
        self._count_ring_pass(whole)
        work = self._start_all_gather(whole, share.contiguous())
        return Pending(work, lambda: _reordered(whole, tuple(sorted(self.ranks)), self.ranks))

    def all_gather_in_place(self, whole: Tensor) -> Pending:
        """Fills in the others' shares beside this rank's own."""
        share = whole.chunk(self.size)[self.index]
        if not self._is_as_in_torch:
            pending = self.all_gather(share)
            return Pending(pending.work, lambda: whole.copy_(pending.result()))
        self._count_ring_pass(whole)
        return Pending(self._start_all_gather(whole, share), lambda: whole)

    def reduce_scatter(self, whole: Tensor) -> Pending:
        """This rank's share of the sum. The first axis divides by the group's size."""
        if self.size == 1:
            return Pending(None, lambda: whole)
        whole = _reordered(whole.contiguous(), self.ranks, tuple(sorted(self.ranks)))
        share = whole.new_empty((len(whole) // self.size, *whole.shape[1:]))
        self._count_ring_pass(whole)
        return Pending(self._start_reduce_scatter(share, whole), lambda: share)

    def pass_on(self, outgoing: Tensor) -> Pending:
        """One step of a ring: sends to the next rank, and gives the like from the one before."""
        incoming = outgoing.new_empty(outgoing.shape)
        self.count_sent(self.ranks[self.upstream[-1]], outgoing.nbytes)
        return Pending(self._start_pass_on(incoming, outgoing.contiguous()), lambda: incoming)

    def all_to_all(self, incoming: Sequence[Tensor], outgoing: Sequence[Tensor]) -> None:
        """A contiguous tensor from and for each rank, of any size."""
        for rank, part in zip(self.ranks, outgoing, strict=True):
            self.count_sent(rank, part.nbytes)
        self._all_to_all(incoming, outgoing)

    def sum_in_place(self, tensor: Tensor) -> None:
        if self.size > 1:
            self._count_ring_pass(tensor, passes=2)
            self._all_reduce(tensor)

    def count_sent(self, destination: int, size: int) -> None:
        if self.traffic:
            self.traffic.count(destination, size)

    @property
    def _is_as_in_torch(self) -> bool:
        """Whether one of torch's collectives leaves the shares in this group's order."""
        return list(self.ranks) == sorted(self.ranks)

    def _count_ring_pass(self, whole: Tensor, passes: int = 1) -> None:
        """NCCL and gloo hand all shares but one to the next rank of a ring."""
        self.count_sent(self.ranks[self.upstream[-1]], passes * whole.nbytes * (self.size - 1) // self.size)

    def _start_all_gather(self, whole: Tensor, share: Tensor) -> Work | None:
        work: dist.Work | None = _all_gather(whole, share, group=self.handle, async_op=True)
        return work

    def _start_reduce_scatter(self, share: Tensor, whole: Tensor) -> Work | None:
        if not whole.is_cuda:
            return self._start_sum_round_the_ring(share, whole)
        work: dist.Work | None = _reduce_scatter(share, whole, group=self.handle, async_op=True)
        return work

    def _start_pass_on(self, incoming: Tensor, outgoing: Tensor) -> Work | None:
        before, after = self.ranks[self.upstream[1]], self.ranks[self.upstream[-1]]
        if outgoing.is_cuda:  # as one call, for two ranks that both send first would hang
            taken = [len(incoming) * (rank == before) for rank in sorted(self.ranks)]
            given = [len(outgoing) * (rank == after) for rank in sorted(self.ranks)]
            work: Work | None = dist.all_to_all_single(incoming, outgoing, taken, given, self.handle, async_op=True)
            return work
        # In this order, or the two directions would take turns.
        transfers = dist.irecv(incoming, before, self.handle), dist.isend(outgoing, after, self.handle)
        return _Unfinished(functools.cache(lambda: [transfer.wait() for transfer in filter(None, transfers)]))

    def _start_sum_round_the_ring(self, share: Tensor, whole: Tensor) -> Work:
        """Gloo's own reduce-scatter moves twice the bytes, and the streams of its all-to-all hold each other up.

        Only the first step goes on in the background.
        """
        ring, terms = sorted(self.ranks), whole.view(self.size, *share.shape)
        own = ring.index(self.ranks[self.index])
        sums, after = [*torch.empty_like(terms[2:]), share], ring[(own + 1) % self.size]
        receives = [dist.irecv(part, ring[own - 1], self.handle) for part in sums]
        sends = [dist.isend(terms[own - 1], after, self.handle)]

        def finish() -> None:
            for distance, (receiving, part) in enumerate(zip(receives, sums, strict=True), start=2):
                for transfer in filter(None, (sends.pop(), receiving)):
                    transfer.wait()
                part.add_(terms[own - distance])
                if part is not share:
                    sends.append(dist.isend(part, after, self.handle))

        return _Unfinished(functools.cache(finish))

    def _all_to_all(self, incoming: Sequence[Tensor], outgoing: Sequence[Tensor]) -> None:
        if outgoing[0].is_cuda:
            order = sorted(range(self.size), key=self.ranks.__getitem__)
            dist.all_to_all([incoming[at] for at in order], [outgoing[at] for at in order], self.handle)
            return
        others = self.upstream[1:]
        transfers = [dist.irecv(incoming[at], self.ranks[at], self.handle) for at in others if incoming[at].numel()]
        transfers += [dist.isend(outgoing[at], self.ranks[at], self.handle) for at in others if outgoing[at].numel()]
        incoming[self.index].copy_(outgoing[self.index])
        for transfer in filter(None, transfers):
            transfer.wait()

    def _all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self.handle)


def _reordered(shares: Tensor, have: tuple[int, ...], want: tuple[int, ...]) -> Tensor:
    """torch orders a group by rank number, and a mesh need not."""
    if have == want:
        return shares
    by_rank = dict(zip(have, shares.chunk(len(have)), strict=True))
    return torch.cat([by_rank[rank] for rank in want])


def replicas_per_block(nodes: Sequence[int]) -> int:
    """Given each replica's node: the largest size for which every consecutive block of replicas lies in one node."""
    count = len(nodes)
    sizes = (size for size in range(count, 0, -1) if count % size == 0)
    return next(size for size in sizes if all(nodes[at] == nodes[at - at % size] for at in range(count)))


@dataclass(frozen=True)
class TieredGroup(Group):
    """DP's collectives in two tiers, so that a node sends its part of a gradient once, however many replicas it has.

    It gives what the flat group of its ranks gives. It waits for the first tier: on a GPU, only its stream does.
    """

    within: Group = field(kw_only=True)  # this rank's block
    between: Group = field(kw_only=True)  # the ranks at the same place in every block

    def all_gather(self, share: Tensor) -> Pending:
        pending = self.within.all_gather(self.between.all_gather(share).wait())
        return Pending(pending.work, lambda: _transposed(pending.result(), self.within.size, self.between.size))

    def reduce_scatter(self, whole: Tensor) -> Pending:
        by_place = _transposed(whole, self.between.size, self.within.size)
        return self.between.reduce_scatter(self.within.reduce_scatter(by_place).wait())

    def sum_in_place(self, tensor: Tensor) -> None:
        self.within.sum_in_place(tensor)
        self.between.sum_in_place(tensor)

    @property
    def _is_as_in_torch(self) -> bool:
        return False


def _transposed(shares: Tensor, rows: int, columns: int) -> Tensor:
    """The first axis holds a table of equal shares row by row, and afterwards column by column."""
    return torch.unflatten(shares, 0, (rows, columns, -1)).transpose(0, 1).flatten(0, 2)
