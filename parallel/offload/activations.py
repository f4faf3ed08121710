"""Keeps tensors in host memory from a forward pass to its backward pass."""

import torch
from torch import Tensor

from ..copy_stream import CopyStream, Event

PAGE_BYTES = 2**24  # pages of one size serve tensors of any, and a power of two wastes no pinned memory


class ActivationOffload:
    """It keeps its pages. All copies share one stream, so a page is free as soon as its way back is queued."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.free_pages = CopyStream(device), list[Tensor]()

    def page(self) -> Tensor:
        return self.free_pages.pop() if self.free_pages else self.stream.host_buffer(PAGE_BYTES, torch.uint8)


class OffloadedActivation:
    """A tensor on its way to the host, there, or on its way back. Call `let_go`, and later `take`."""

    def __init__(self, offload: ActivationOffload, tensor: Tensor, earlier: "OffloadedActivation | None") -> None:
        """`earlier` is the next to be taken after this one, and comes back while this one is in use."""
        self._offload, self._earlier, tensor = offload, earlier, tensor.contiguous()
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        self._pages = [offload.page() for _ in _parts(tensor)]
        self._tensor: Tensor | None = tensor
        self._copied: Event = offload.stream.start(self._filled_pages(tensor), _parts(tensor))

    def let_go(self) -> None:
        """Frees the device's copy."""
        self._copied.wait()
        self._tensor = None

    def take(self) -> Tensor:
        tensor, self._tensor = self._fetch(), None
        self._copied.wait()
        if self._earlier:
            self._earlier._fetch()
        return tensor

    def _fetch(self) -> Tensor:
        if self._tensor is None:
            self._tensor = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            self._copied = self._offload.stream.start(_parts(self._tensor), self._filled_pages(self._tensor))
            self._offload.free_pages += self._pages
        return self._tensor

    def _filled_pages(self, tensor: Tensor) -> list[Tensor]:
        return [page[: len(part)] for page, part in zip(self._pages, _parts(tensor), strict=True)]


def _parts(tensor: Tensor) -> list[Tensor]:
    return list(tensor.view(-1).view(torch.uint8).split(PAGE_BYTES))
