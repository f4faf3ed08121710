"""Datagrams between every two nodes, on the interface that training uses. Heartbeats only cover the route to node 0."""

import socket
from contextlib import suppress


class Pings:
    def __init__(self, descriptor: int, token: str, rank: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(False)
        self._token, self._rank = token, rank
        self.addresses: dict[str, tuple[str, int]] = {}  # of one rank on each other node
        self.heard: dict[int, float] = {}  # a rank that was never heard does not count: a firewall may drop UDP

    def exchange(self, now: float) -> None:
        for address in self.addresses.values():
            with suppress(OSError):
                self._socket.sendto(self._ping_of(self._rank), tuple(address))
        senders = {self._ping_of(rank): int(rank) for rank in self.addresses}
        with suppress(OSError):
            for _ in range(16 * len(senders)):
                if (sender := senders.get(self._socket.recv(256))) is not None:
                    self.heard[sender] = now

    def _ping_of(self, rank: int | str) -> bytes:
        return f"{self._token} {rank}".encode()
