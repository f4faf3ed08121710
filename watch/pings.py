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

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self) -> None:
        for address in self.addresses.values():
            with suppress(OSError):
                self._socket.sendto(f"{self._token} {self._rank}".encode(), tuple(address))

    def receive(self, now: float) -> None:
        with suppress(OSError):
            token, _, rank = self._socket.recv(256).decode(errors="replace").partition(" ")
            if token == self._token and rank in self.addresses:
                self.heard[int(rank)] = now

    def stop(self) -> None:
        self.addresses, self.heard = {}, {}
