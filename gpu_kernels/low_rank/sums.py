"""Sums that several programs share, so that a thin result still fills the card.

Adding atomically would vary the order, and a second launch costs the host. So each program stores its term and counts
itself in, and whichever comes last adds all of them in their fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import power_of_two
from .tiles import Grid


class SharedSums:
    """For launches that follow each other on one stream. Each leaves the counts at zero."""

    def __init__(self, device: torch.device) -> None:
        self._no_terms = torch.zeros(1, dtype=torch.float32, device=device)
        self._arrivals, self._room = torch.zeros(1, dtype=torch.int32, device=device), 1

    def buffers(self, grid: Grid) -> tuple[Tensor, Tensor]:
        """Room for each program's term, and the counts."""
        if not grid.term_size:
            return self._no_terms, self._arrivals
        if self._room < grid.programs:
            self._room = power_of_two(grid.programs)
            self._arrivals = self._arrivals.new_zeros(self._room)
        return self._no_terms.new_empty(grid.programs * grid.term_size), self._arrivals


@triton.jit
def store_sum(
    term: tl.tensor,
    targets: tl.tensor,
    inside: tl.tensor,
    keep: tl.tensor,
    terms: tl.tensor,
    arrivals: tl.tensor,
    first: tl.tensor,
    parts: tl.tensor,
    SIZE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Of the terms of the `parts` programs from `first` on. With `keep`, it is added to what the targets hold."""
    if parts == 1:
        _store(term, targets, inside, keep)
    else:
        offsets = tl.arange(0, term.shape[0])[:, None] * term.shape[1] + tl.arange(0, term.shape[1])[None, :]
        tl.store(terms + tl.program_id(0).to(tl.int64) * SIZE + offsets, term, inside)
        tl.debug_barrier()  # one thread counts, and must publish the stores of all
        if tl.atomic_add(arrivals + first, 1, sem="acq_rel") == parts - 1:
            tl.store(arrivals + first, 0)
            terms += first.to(tl.int64) * SIZE
            total = tl.zeros(term.shape, tl.float32)
            for start in range(0, parts, AT_ONCE):
                for step in tl.static_range(AT_ONCE):
                    at = (start + step) * SIZE + offsets
                    total += tl.load(terms + at, inside & (at < parts * SIZE), 0.0, cache_modifier=".cg")
            _store(total, targets, inside, keep)


@triton.jit
def _store(total: tl.tensor, targets: tl.tensor, inside: tl.tensor, keep: tl.tensor) -> None:
    if keep != 0:
        total += tl.load(targets, inside)
    tl.store(targets, total, inside)


def terms_at_once(size: int, warps: int) -> int:
    """As many as fit 64 registers a thread: the card waits while the last programs read."""
    return max(1, min(8, 64 * 32 * warps // size))
