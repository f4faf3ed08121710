"""The gated delta rule over a micro-batch, in chunks.

Each value head has a state `S`, which is zero where an example starts. For each token,
`S = decay * S`, then `S += beta * outer(key, value - key @ S)`, and the output is `query @ S`. Within a chunk that is
a triangular system, so only the step from one chunk to the next is sequential.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...parallel.device import to_device
from ..micro_batch import MicroBatch
from .block import with_gradients

CHUNK = 64


class Chunks(NamedTuple):
    """Each example starts a new one."""

    lengths: tuple[int, ...]  # of the examples
    places: Tensor  # int32: each token's, in its example

    @classmethod
    def of(cls, batch: MicroBatch) -> "Chunks":
        lengths = batch.examples.lengths
        places = torch.cat([torch.arange(length, dtype=torch.int32) for length in lengths])
        return cls(lengths, to_device(places, batch.ids.device))


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, rates: Tensor, chunks: Chunks
) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
    """The output, and what turns its gradient into the inputs'. Heads are `[tokens, heads, size]`.

    `rates` are beta and the decay's logarithm, as `[2, tokens, value heads]` in fp32.
    """
    inputs, run = (query, key, value, rates), partial(_in_torch, chunks.lengths)

    def backward(output_grad: Tensor) -> Sequence[Tensor]:
        with torch.enable_grad():  # autograd would keep twenty times the inputs, so it runs only now
            return with_gradients(run, inputs)[1](output_grad)

    return run(*inputs), backward


def _in_torch(lengths: Sequence[int], query: Tensor, key: Tensor, value: Tensor, rates: Tensor) -> Tensor:
    size, dtype = min(CHUNK, max(lengths)), value.dtype
    padding = [-length % size for length in lengths]
    real = torch.cat([torch.arange(length + more) < length for length, more in zip(lengths, padding, strict=True)])
    slots = to_device(real.nonzero()[:, 0], value.device)

    def in_chunks(x: Tensor) -> Tensor:
        """`[chunks, value heads, tokens, size]`. Padding neither writes nor decays."""
        padded = x.new_zeros(len(real), *x.shape[1:], dtype=torch.float32).index_copy(0, slots, x.float())
        return torch.unflatten(padded, 0, (-1, size)).transpose(1, 2).repeat_interleave(rates.shape[2] // x.shape[1], 1)

    query, key, value, beta, log_decay = map(in_chunks, (query, key, value, *rates[..., None]))
    # Each span is summed by itself: a difference of two running sums would lose the digits of a short one.
    between = log_decay.expand(-1, -1, -1, size).tril(-1).cumsum(-2).exp().tril()
    from_start, to_end = log_decay.cumsum(-2).exp(), between[..., -1, :, None]
    overlaps = beta * between * (key @ key.mT)
    targets = beta * torch.cat([value, key * from_start], -1)
    solved = torch.linalg.solve_triangular(overlaps, targets, upper=False, unitriangular=True)
    by_chunk = zip(*solved.tensor_split([value.shape[-1]], -1), (key * to_end).mT, from_start[..., -1:, :], strict=True)
    states, writes = [], []
    for length in lengths:
        state = key.new_zeros(key.shape[1], key.shape[-1], value.shape[-1])
        for _ in range(0, length, size):
            fresh, recalling, addresses, decay = next(by_chunk)
            states.append(state)
            writes.append(fresh - recalling @ state)
            state = decay * state + addresses @ writes[-1]
    output: Tensor = (query * from_start) @ torch.stack(states) + (between * (query @ key.mT)) @ torch.stack(writes)
    return output.transpose(1, 2).flatten(0, 1)[slots].to(dtype)
