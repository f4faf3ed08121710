"""Makes the gather of new weights as late as it may be, so that whatever does not wait for it reads NaN."""

import threading
from functools import partial

import torch

from shardline.models.decoder import DecoderPass
from shardline.parallel.data import weights
from shardline.parallel.data.side_queue import SideQueue, Ticket
from shardline.parallel.data.weights import WeightGather

from .engine import shardline_trace, trace_rank

GPU_DELAY_CYCLES = 40_000_000  # about 20 ms for each bucket, in which a small model's whole pass could run


def gather_at_once():
    """As if nothing overlapped."""
    after_update = WeightGather.after_update

    def and_wait(gather):
        after_update(gather)
        gather.finish()

    WeightGather.after_update = and_wait


def gather_late():
    """The weights are NaN until their bucket arrives. On the CPU, it leaves only once it is waited for.

    Gives the buckets that have not left.
    """
    gather_weights, start, wait, drain = weights.gather_weights, SideQueue.start, Ticket.wait, SideQueue.drain
    after_update, held, holding = WeightGather.after_update, {}, []

    def spoiled(buckets, replicas):
        own = [[(rows := slab.owned(replicas).data, rows.clone()) for slab in bucket] for bucket in buckets]
        for slab in (slab for bucket in buckets for slab in bucket):
            slab.data.fill_(torch.nan)

        def one_by_one():
            for bucket, kept in zip(buckets, own, strict=True):
                on_gpu = bucket[0].data.is_cuda
                if on_gpu:
                    torch.cuda._sleep(GPU_DELAY_CYCLES)
                for rows, values in kept:
                    rows.copy_(values)
                    if on_gpu:
                        values.record_stream(torch.cuda.current_stream())
                yield from gather_weights([bucket], replicas)

        return one_by_one()

    def start_when_awaited(queue, work):
        if not holding or queue._stream is not None:
            return start(queue, work)
        awaited = threading.Event()
        ticket = start(queue, lambda: awaited.wait() and work())
        held[ticket] = awaited
        return ticket

    def release(last=None):
        for ticket in list(held) if last is None or last in held else ():
            held.pop(ticket).set()
            if ticket is last:
                return

    def after_update_late(gather):
        holding.append(True)
        after_update(gather)
        holding.clear()

    weights.gather_weights, SideQueue.start, WeightGather.after_update = spoiled, start_when_awaited, after_update_late
    Ticket.wait = lambda ticket: release(ticket) or wait(ticket)
    SideQueue.drain = lambda queue: release() or drain(queue)
    return held


def skip_waits_for(name):
    """Passes no longer wait for the part whose first tensor has this in its name."""
    forward = DecoderPass.forward

    def careless(decoder, activation):
        wait_for = decoder.wait_for
        decoder.wait_for = lambda parameters: name in parameters[0].pieces[0].name or wait_for(parameters)
        return forward(decoder, activation)

    DecoderPass.forward = careless


def after(preparations, function, *arguments):
    for prepare in preparations:
        prepare()
    return function(*arguments)


def check_late_weights_change_no_bit(folder, steps, setup):
    ways = (partial(after, [way], trace_rank) for way in (gather_at_once, gather_late))
    at_once, late = (shardline_trace(folder, steps, setup, way) for way in ways)
    assert (late.losses, late.grad_norms) == (at_once.losses, at_once.grad_norms)
    torch.testing.assert_close((late.gradients, late.weights), (at_once.gradients, at_once.weights), atol=0, rtol=0)
