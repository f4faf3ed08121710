"""Counts the bytes that one rank sends to other nodes."""

import threading
from collections.abc import Sequence


class Traffic:
    """Any thread may count."""

    def __init__(self, rank: int, node_of_rank: Sequence[int]) -> None:
        self._node, self._node_of_rank = node_of_rank[rank], node_of_rank
        self._lock = threading.Lock()
        self.sent_bytes = 0  # so far

    def count(self, destination: int, size: int) -> None:
        if self._node_of_rank[destination] != self._node:
            with self._lock:
                self.sent_bytes += size
