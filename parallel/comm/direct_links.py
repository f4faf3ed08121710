"""Tries whether pairs of ranks can write into each other's GPU, and links those that can.

Containers forbid it, and some PCIe hosts lose or garble the data without an error. So a checksummed message first
fills the ring each way. All ranks hear how every step went, and so come to the same verdict.
"""

import os
import threading
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

import numpy as np
import torch

from ...errors import UserError, first_line
from ..copy_stream import CopyStream
from .control import Control
from .cuda_ipc import CudaMemory
from .ring import SLOTS, PeerMemory, Ring, ring_bytes

VARIABLE = "SHARDLINE_STAGE_LINK"
STEP_SECONDS = 15.0  # for each of the trial's three steps

Pair = tuple[int, int]

# By type of device.
PEER_MEMORY: dict[str, Callable[[torch.device], PeerMemory]] = {"cuda": CudaMemory}


class DirectLinks:
    """All ranks build it together, with the same pairs."""

    def __init__(self, pairs: Sequence[Pair], device: torch.device, control: Control) -> None:
        self.pairs = pairs
        self.failures: dict[Pair, str] = {}  # the same on all ranks
        self.stuck = False  # a copy never ended, and may hang whatever waits for the whole GPU
        self.inbound: dict[int, Ring] = {}  # by peer
        self.outbound: dict[int, Ring] = {}
        self._device, self._control, self._rank = device, control, control.rank
        self._unwanted = _why_unwanted()
        handles = self._on_both_ends(self._offer)
        checksums = self._on_both_ends(lambda peer: self._write(peer, handles[peer]))
        self._on_both_ends(lambda peer: self._check(peer, checksums[peer]))
        self.release(list(self.failures))

    def joins(self, peer: int) -> bool:
        """Whether this rank's link to that one has passed."""
        return any(peer == other and pair not in self.failures for pair, other in self._peers(self.pairs).items())

    def release(self, pairs: Sequence[Pair]) -> None:
        """All ranks call it together. Where a copy may still be under way, its memory is left alone."""
        peers = self._peers(pairs)
        outbound = [self.outbound.pop(peer) for peer in peers.values() if peer in self.outbound]
        inbound = [self.inbound.pop(peer) for peer in peers.values() if peer in self.inbound]
        if pairs and not self.stuck:
            wait([_in_a_thread(ring.memory.close, ring.address) for ring in outbound], STEP_SECONDS)
            self._control.gather(None)  # none may be freed while it is mapped
            wait([_in_a_thread(ring.memory.free, ring.address) for ring in inbound], STEP_SECONDS)

    def describe(self) -> str:
        if not self.failures:
            return "Stages in one node pass activations from GPU to GPU."
        (first, second), reason = min(self.failures.items())
        failed, count = len(self.failures), len(self.pairs)
        share = f" on {failed} of {count} links, and from GPU to GPU on the rest" * (failed < count)
        line = f"Stages in one node pass activations through host memory{share}. Ranks {first} and {second}: {reason}."
        return f"Warning: {line} If the job now hangs, set {VARIABLE}=host." if self.stuck else line

    def _peers(self, pairs: Sequence[Pair]) -> dict[Pair, int]:
        return {pair: sum(pair) - self._rank for pair in pairs if self._rank in pair}

    def _on_both_ends(self, step: Callable[[int], str]) -> dict[int, str]:
        """Runs it for each peer that has passed so far. Gives, by peer, what that peer's step gave for this rank."""
        left = [pair for pair in self.pairs if pair not in self.failures]
        running = {peer: _in_a_thread(step, peer) for peer in self._peers(left).values()}
        wait(running.values(), STEP_SECONDS)
        everyone = self._control.gather({peer: _outcome(future) for peer, future in running.items()})
        for pair in left:
            for rank, peer in (pair, pair[::-1]):
                outcome = everyone[rank][str(peer)]
                if outcome is None:
                    self.stuck = True
                    self.failures[pair] = f"the trial message got no further in {STEP_SECONDS:g} s"
                elif "error" in outcome:
                    self.failures.setdefault(pair, outcome["error"])
        passed = self._peers([pair for pair in left if pair not in self.failures])
        return {peer: everyone[peer][str(self._rank)]["value"] for peer in passed.values()}

    def _offer(self, peer: int) -> str:
        if self._unwanted:
            raise RuntimeError(self._unwanted)
        memory = PEER_MEMORY[self._device.type](self._device)
        ring = self.inbound[peer] = Ring(memory, memory.allocate(ring_bytes()))
        return memory.export(ring.address).hex()

    def _write(self, peer: int, handle: str) -> str:
        copies, memory = self._copies(), self.inbound[peer].memory
        ring = self.outbound[peer] = Ring(memory, memory.open(bytes.fromhex(handle)))
        random, checksum = np.random.default_rng(), 0  # unseeded, so that what an earlier trial left cannot pass
        for number in range(SLOTS):
            values = random.integers(2**64, size=ring_bytes() // SLOTS // 8, dtype=np.uint64).view(np.uint8)
            part, checksum = torch.from_numpy(values), zlib.crc32(values.data, checksum)
            if copies.stream is not None:  # a sender copies from both kinds of memory
                part = part.to(self._device) if number else part.pin_memory()
                copies.stream.wait_stream(torch.cuda.current_stream())
            ring.write(number, part, copies)
            copies.mark().synchronize()
        return str(checksum)

    def _check(self, peer: int, sent: str) -> str:
        copies, checksum = self._copies(), 0
        part = torch.empty(ring_bytes() // SLOTS, dtype=torch.uint8, device=self._device)
        if copies.stream is not None:
            copies.stream.wait_stream(torch.cuda.current_stream())  # which may have used that memory
        for number in range(SLOTS):
            self.inbound[peer].read(number, part, copies)
            copies.mark().synchronize()
            checksum = zlib.crc32(part.cpu().numpy().data, checksum)
        if str(checksum) != sent:
            raise RuntimeError("the trial message arrived with a wrong checksum")
        return sent

    def _copies(self) -> CopyStream:
        copies = CopyStream(self._device)
        copies.use_its_device()
        return copies


def _why_unwanted() -> str | None:
    wish = os.environ.get(VARIABLE, "").strip()
    if wish not in ("", "auto", "host"):
        raise UserError(f"{VARIABLE} is `{wish}`. Set it to `auto` or `host`.")
    if wish == "host":
        return f"{VARIABLE} is `host`"
    if not wish and os.environ.get("NCCL_P2P_DISABLE", "").strip() == "1":  # the usual cure for a host that is broken
        return "NCCL_P2P_DISABLE is 1"
    return None


def _in_a_thread(function: Callable[..., object], *arguments: object) -> Future[object]:
    """A call into the driver cannot be interrupted. Unlike a pool's thread, this one can be left behind."""
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _outcome(future: Future[object]) -> dict[str, object] | None:
    if not future.done():
        return None
    if (error := future.exception()) is not None:
        return {"error": first_line(error) or type(error).__name__}
    return {"value": future.result()}
