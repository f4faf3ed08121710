"""ZeRO-1's gather of new weights, which runs behind the next forward pass."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from ..comm.group import Group, TieredGroup, Traffic
from ..mesh import Mesh
from ..shards import Holders, Parameter
from ..timeline import Activity, Timeline
from .buckets import cut_into_slabs, gather_buckets, gather_weights
from .side_queue import SideQueue, Ticket


class WeightGather:
    """Gives every replica the rows that the others own. Whatever uses a `Parameter.data` must first wait for it.

    All buckets are queued at once, in the order of the forward pass. So every rank starts its collectives in one order,
    whatever micro-batches it has: the gather, then TP's, and the reduction behind the gather in the same queue.
    """

    def __init__(
        self, parameters: Sequence[Parameter], holders: Holders, mesh: Mesh, timeline: Timeline, queue: SideQueue
    ) -> None:
        """`parameters` are in the order of the forward pass. `holders` are those of the pieces that train."""
        self._parameters, self._timeline, self._queue = parameters, timeline, queue
        slabs = [slab for slab in cut_into_slabs(parameters) if slab.source in holders]
        self._buckets = gather_buckets(slabs) if mesh.data.size > 1 else []
        self._last_bucket = {slab.parameter: number for number, bucket in enumerate(self._buckets) for slab in bucket}
        self._awaited: deque[tuple[int, Ticket]] = deque()
        # The thread would count a gather's bytes partly in one step, and partly in the next or in an evaluation.
        self._traffic = Traffic(mesh.rank, mesh.node_of_rank)
        self._replicas = _counted_by(self._traffic, mesh.data)
        self._bytes_of_one = 0
        self.sent_bytes = 0  # to other nodes after updates, with each gather counted whole as it starts

    def after_loading(self) -> None:
        """Returns when all have arrived."""
        before = self._traffic.sent_bytes
        self._start(self._parameters)
        self.finish()
        self._bytes_of_one = self._traffic.sent_bytes - before

    def after_update(self) -> None:
        """Returns at once."""
        self._start(parameter for parameter in self._parameters if parameter.trains)
        self.sent_bytes += self._bytes_of_one

    def wait_for(self, parameters: Iterable[Parameter]) -> None:
        """The compute that follows sees their new values. On a GPU, the host does not wait."""
        if self._awaited:
            self._wait_until(max((self._last_bucket.get(parameter, -1) for parameter in parameters), default=-1))

    def wait_for_all(self) -> None:
        self._wait_until(len(self._buckets))

    def finish(self) -> None:
        """The host waits too, so that any thread may use the weights, or the process end."""
        self.wait_for_all()
        if self._buckets:
            self._queue.drain()

    def _start(self, changed: Iterable[Parameter]) -> None:
        assert not self._awaited, "the weights changed while they were gathered"
        for parameter in changed:
            parameter.forget_casts()
        next_bucket = partial(next, gather_weights(self._buckets, self._replicas))
        self._awaited.extend((number, self._queue.start(next_bucket)) for number in range(len(self._buckets)))

    def _wait_until(self, last: int) -> None:
        if self._awaited and self._awaited[0][0] <= last:
            with self._timeline.interrupted_by(Activity.GRADIENT_SYNC):
                while self._awaited and self._awaited[0][0] <= last:
                    self._awaited.popleft()[1].wait()


def _counted_by(traffic: Traffic, group: Group) -> Group:
    if isinstance(group, TieredGroup):
        return replace(group, within=_counted_by(traffic, group.within), between=_counted_by(traffic, group.between))
    return replace(group, traffic=traffic)
