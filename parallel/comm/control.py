"""Messages among all ranks outside the training step: JSON and host tensors, never pickle."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import UserError

# Ranks wait here while another tokenises or exports, which can take longer than any sensible collective timeout.
PATIENCE = timedelta(days=7)


class Control:
    def __init__(self, timeout: timedelta) -> None:
        """`timeout` is for connecting: gloo notices a dead peer at once when connected, but not before."""
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._group.set_timeout(PATIENCE)

    def share(self, value: object, source: int = 0) -> Any:
        """The `source` rank's value, on every rank."""
        encoded = _encode(value if self.rank == source else None)
        length = torch.tensor(len(encoded))
        dist.broadcast(length, source, self._group)
        if self.rank != source:
            encoded = torch.empty(int(length), dtype=torch.uint8)
        dist.broadcast(encoded, source, self._group)
        return json.loads(encoded.numpy().tobytes())

    def gather(self, value: object) -> list[Any]:
        """Every rank's value, in rank order."""
        encoded = _encode(value)
        longest = torch.tensor(len(encoded))
        dist.all_reduce(longest, dist.ReduceOp.MAX, self._group)
        padded = torch.nn.functional.pad(encoded, (0, int(longest) - len(encoded)), value=ord(" "))
        everyone = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(everyone, padded, self._group)
        return [json.loads(message.numpy().tobytes()) for message in everyone]

    def first(self, value: object) -> Any:
        """That of the lowest rank whose value is not None, on every rank."""
        have = self.gather(value is not None)
        return self.share(value, have.index(True)) if any(have) else None

    @contextmanager
    def together(self) -> Iterator[None]:
        """Ends with all ranks at one point, or with a `UserError` from any of them raised on all."""
        message = None
        try:
            yield
        except UserError as error:
            message = str(error)
        messages = self.gather(message)
        for rank, found in enumerate(messages):
            if found is not None:
                raise UserError(found, None if all(other == found for other in messages) else rank)

    def send(self, tensor: Tensor, destination: int) -> None:
        _wait(dist.isend(tensor.cpu().contiguous(), destination, self._group))

    def receive(self, shape: tuple[int, ...], dtype: torch.dtype, source: int) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype)
        _wait(dist.irecv(tensor, source, self._group))
        return tensor


def sum_over_world(values: Tensor) -> list[float]:
    """Sums a few numbers over all ranks in fp64. Waits for the device."""
    total = values.to("cpu", torch.float64)
    dist.all_reduce(total)
    return total.tolist()


def _wait(transfer: dist.Work | None) -> None:
    """Unlike a collective, a transfer would keep the timeout that its group connected with."""
    assert transfer is not None
    transfer.wait(PATIENCE)


def _encode(value: object) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
