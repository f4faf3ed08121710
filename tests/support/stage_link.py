"""Traffic between stages, and a stand-in for GPUs that lets ranks on the CPU take the direct way."""

import ctypes
import mmap
import os
import threading
import time
import uuid
from collections import Counter
from pathlib import Path

import torch

from shardline.parallel.comm import direct_links, ring
from shardline.parallel.mesh import Layout, Mesh
from shardline.runtime.world import join_world

calls = Counter()  # of this rank's memory


class FileMemory:
    """A `PeerMemory` of mapped files. Its `fault` is in what this rank does to a peer's memory."""

    def __init__(self, folder, fault, device):
        self.device, self._folder, self._fault = device, folder, fault
        self._maps, self._paths, self._opened = {}, {}, range(0)

    def allocate(self, size):
        path = Path(self._folder, uuid.uuid4().hex + ".ring")
        path.write_bytes(bytes(size))
        return self._map(path)

    def free(self, address):
        self._paths[address].unlink()
        self._maps.pop(address).close()

    def export(self, address):
        return bytes(self._paths[address])

    def open(self, handle):
        if self._fault == "refuses":
            raise RuntimeError("no peer access")
        address = self._map(Path(handle.decode()))
        self._opened = range(address, address + len(self._maps[address]))
        return address

    def close(self, address):
        self._maps.pop(address).close()

    def copy(self, target, source, size, stream):
        fault = self._fault if target in self._opened else None
        calls["writes" if target in self._opened else "reads"] += 1
        if fault == "hangs":
            threading.Event().wait()
        if fault == "fails once" and calls["writes"] == ring.SLOTS + 2:
            raise RuntimeError("the copy failed")
        if fault != "drops":
            ctypes.memmove(target, source, size)
        if fault == "corrupts" and target + size == self._opened.stop:  # only the ring's very last bit
            ctypes.c_ubyte.from_address(target + size - 1).value ^= 1

    def _map(self, path):
        with path.open("r+b") as file:
            mapped = mmap.mmap(file.fileno(), 0)
        address = ctypes.addressof(ctypes.c_ubyte.from_buffer(mapped))
        self._maps[address], self._paths[address] = mapped, path
        return address


def share_files(folder, faults=None):
    """Call it in each rank. `faults` are by rank."""
    fault = (faults or {}).get(int(os.environ["RANK"]))
    direct_links.PEER_MEMORY["cpu"] = lambda device: FileMemory(folder, fault, device)
    ring.SLOT_BYTES = 4096


def pipeline(gpu=False):
    world = join_world(use_cpu=not gpu, timeout_seconds=60)
    stages = world.control.size
    return Mesh(Layout(1, stages, 1, tuple(range(stages))), world.device, world.timeout, world.cluster.node_of_rank)


def messages(sender, receiver, device):
    """From nothing to more than the whole ring, and together many times the ring."""
    slot, random = ring.SLOT_BYTES // 2, torch.Generator(device).manual_seed(10 * sender + receiver)
    shapes = [(3, 5), (slot,), (0, 7), (slot + 1,), (1,), (ring.SLOTS + 1, slot + 3), (), *[(2, slot // 3)] * 6]
    made = [torch.randn(shape, generator=random, dtype=torch.bfloat16, device=device) for shape in shapes]
    return [*made, made[0].T]


def exchange(mesh):
    """All stages send everything before any receives, and read slowly. Gives the kind of sender to each neighbour."""
    own, device = mesh.coordinate.stage, mesh.device
    peers = [peer for peer in (own - 1, own + 1) if 0 <= peer < mesh.layout.pp]
    outboxes = {peer: mesh.sender(peer) for peer in peers}
    inboxes = {peer: mesh.receiver(peer, torch.bfloat16) for peer in peers}
    for _ in range(2):
        for peer in peers:
            for message in messages(own, peer, device):
                if message.is_cuda:
                    torch.cuda._sleep(10**7)  # so that `send` comes long before its tensor is computed
                outboxes[peer].send(-message)
        for peer in peers:
            wanted, received = messages(peer, own, device), []
            inboxes[peer].expect(tuple(message.shape) for message in wanted)
            for _ in wanted:
                time.sleep(0.005)
                received.append(-inboxes[peer].receive())
            assert all(map(torch.equal, received, wanted))
        for outbox in outboxes.values():
            outbox.flush()
    torch.distributed.barrier()
    return {peer: type(outbox).__name__ for peer, outbox in outboxes.items()}
