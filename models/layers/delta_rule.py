"""The gated delta rule over a micro-batch, in chunks.

Each value head has a state `S`, which is zero where an example starts. A token's controls `b` and `a` give
`beta = sigmoid(b)` and `decay = exp(-exp(log_rate) * softplus(a + step_bias))`. Then `S = decay * S`, next
`S += beta * outer(key, value - key @ S)`, and the output is `query @ S`. Within a chunk that is a triangular system,
so only the step from one chunk to the next is sequential.

An example can also run in segments, cut anywhere. Each starts from the final state of the one before it, and hands
that state's gradient back.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import UserError
from ...parallel.device import fusing, gpu_generation, to_device

CHUNK = 64
KERNEL_HEAD_SIZES = {64, 128}
CHECKED_LENGTHS, CHECKED_SEGMENT = (200, 3, 64), (150,)
CHECK_TOLERANCE = 0.05  # rounding gives a tenth of it


class HeadSizes(NamedTuple):
    key_heads: int
    heads: int  # of values
    key_size: int
    value_size: int

    @property
    def widths(self) -> list[int]:
        """Of query, key and value."""
        return [self.key_heads * self.key_size] * 2 + [self.heads * self.value_size]


class Inputs(NamedTuple):
    mixed: Tensor  # `[tokens, query, key and value]`
    controls: Tensor  # `[tokens, b and a, heads]`
    log_rates: Tensor
    step_bias: Tensor
    state: Tensor | None = None  # before a lone example's first token: `[heads, key size, value size]` in fp32


# From the gradients of the output and the final state, to those of the inputs that are not None.
Backward = Callable[[Tensor, Tensor | None], Sequence[Tensor]]
# Gives `[tokens, heads, size]` and, if it got a state, a new one for after the last token.
Rule = Callable[[Inputs], tuple[Tensor, Tensor | None, Backward]]


def has_kernel(generation: int, value_bytes: int, sizes: HeadSizes) -> bool:
    return generation >= 8 and value_bytes == 2 and {sizes.key_size, sizes.value_size} <= KERNEL_HEAD_SIZES


def delta_rule(
    sizes: HeadSizes, lengths: Sequence[int], dtype: torch.dtype, device: torch.device, carries: bool
) -> Rule:
    """For examples of these lengths. Only a rule that `carries` may be given a state."""
    if not (fusing() and has_kernel(gpu_generation(device), dtype.itemsize, sizes)):
        return in_torch(sizes, lengths)
    for with_state in {False, carries}:
        check_kernels(sizes, dtype, device, with_state)
    return by_kernels(sizes, lengths, device)


def in_torch(sizes: HeadSizes, lengths: Sequence[int]) -> Rule:
    chunked = functools.partial(_chunked, sizes, lengths)

    def backward(inputs: Inputs, output_grad: Tensor, final_state_grad: Tensor | None) -> Sequence[Tensor]:
        given = [inputs.mixed, *(each.float() for each in inputs[1:] if each is not None)]
        leaves = [each.detach().requires_grad_() for each in given]
        # Autograd would keep twenty times the inputs, so it runs only now.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            results = [each for each in chunked(*leaves) if each is not None]
            grads = [each for each in (output_grad, final_state_grad) if each is not None]
            return torch.autograd.grad(results, leaves, grads)

    return lambda inputs: (*chunked(*inputs), functools.partial(backward, inputs))


def by_kernels(sizes: HeadSizes, lengths: Sequence[int], device: torch.device) -> Rule:
    from ...gpu_kernels.delta_rule import backward, chunks, forward

    offsets = to_device(torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32), device)
    table = to_device(chunks.chunk_table(lengths), device)

    def rule(inputs: Inputs) -> tuple[Tensor, Tensor | None, Backward]:
        mixed, controls, log_rates, step_bias, state = inputs
        assert state is None or len(lengths) == 1
        state = None if state is None else state.contiguous()
        operands = chunks.Operands(
            mixed, controls.contiguous(), log_rates, step_bias, state, offsets, table, chunks.Sizes(*sizes)
        )
        output, final_state, prepared = forward.forward(operands)
        return output, final_state, functools.partial(backward.backward, operands, prepared)

    return rule


@functools.cache
def check_kernels(sizes: HeadSizes, dtype: torch.dtype, device: torch.device, with_state: bool) -> None:
    """Some versions of Triton have compiled kernels of this kind to wrong gradients, without any error."""
    lengths = CHECKED_SEGMENT if with_state else CHECKED_LENGTHS
    tokens, generator = sum(lengths), torch.Generator().manual_seed(0)

    def drawn(*shape: int, mean: float = 0, deviation: float = 1) -> Tensor:
        return torch.normal(mean, deviation, shape, generator=generator).to(device, dtype)

    mixed, output_grad = drawn(tokens, sum(sizes.widths), deviation=0.08), drawn(tokens, sizes.heads, sizes.value_size)
    inputs = Inputs(
        mixed,
        drawn(tokens, 2, sizes.heads),
        drawn(sizes.heads, mean=-4, deviation=0.3),
        drawn(sizes.heads, deviation=0.3),
    )
    final_state_grad = None
    if with_state:
        shape = sizes.heads, sizes.key_size, sizes.value_size
        inputs, final_state_grad = inputs._replace(state=drawn(*shape, deviation=0.08).float()), drawn(*shape).float()
    results = []
    for rule in (by_kernels(sizes, lengths, device), in_torch(sizes, lengths)):
        output, final_state, backward = rule(inputs)
        mixed_grad, controls_grad, _, _, *state_grad = backward(output_grad, final_state_grad)
        parts = output, final_state, *mixed_grad.split(sizes.widths, 1), *controls_grad.unbind(1), *state_grad
        results.append([part.float() for part in parts if part is not None])
    if not all((ours - exact).norm() <= CHECK_TOLERANCE * exact.norm() for ours, exact in zip(*results, strict=True)):
        raise UserError(
            "On this GPU, the installed Triton builds DeltaNet's kernels to wrong results. Install another version of "
            "torch, which brings its own Triton."
        )


def _chunked(
    sizes: HeadSizes,
    lengths: Sequence[int],
    mixed: Tensor,
    controls: Tensor,
    log_rates: Tensor,
    step_bias: Tensor,
    initial: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    assert initial is None or len(lengths) == 1
    size = min(CHUNK, max(lengths))
    real = torch.cat([torch.arange(length + -length % size) < length for length in lengths])
    slots = to_device(real.nonzero()[:, 0], mixed.device)

    def in_chunks(values: Tensor, heads: int) -> Tensor:
        """`[chunks, value heads, tokens, size]`. Padding neither writes nor decays."""
        padded = values.new_zeros(len(real), values.shape[1]).index_copy(0, slots, values)
        return (
            padded.view(len(real) // size, size, heads, -1).transpose(1, 2).repeat_interleave(sizes.heads // heads, 1)
        )

    write, step = controls.float().unbind(1)
    rates = write.sigmoid(), -log_rates.float().exp() * F.softplus(step + step_bias)
    heads = [sizes.key_heads] * 2 + [sizes.heads] * 3
    query, key, value, beta, log_decay = map(in_chunks, (*mixed.float().split(sizes.widths, 1), *rates), heads)
    # Each span is summed by itself: a difference of two running sums would lose the digits of a short one.
    between = log_decay.expand(-1, -1, -1, size).tril(-1).cumsum(-2).exp().tril()
    from_start, to_end = log_decay.cumsum(-2).exp(), between[..., -1, :, None]
    overlaps, targets = beta * between * (key @ key.mT), beta * torch.cat([value, key * from_start], -1)
    solved = torch.linalg.solve_triangular(overlaps, targets, upper=False, unitriangular=True)
    by_chunk = zip(
        *solved.tensor_split([sizes.value_size], -1), (key * to_end).mT, from_start[..., -1:, :], strict=True
    )
    states, writes = [], []
    for length in lengths:
        state = key.new_zeros(sizes.heads, sizes.key_size, sizes.value_size) if initial is None else initial
        for _ in range(0, length, size):
            fresh, recalling, addresses, decay = next(by_chunk)
            states.append(state)
            writes.append(fresh - recalling @ state)
            state = decay * state + addresses @ writes[-1]
    output: Tensor = (query * from_start) @ torch.stack(states) + (between * (query @ key.mT)) @ torch.stack(writes)
    return output.transpose(1, 2).flatten(0, 1)[slots].to(mixed.dtype), None if initial is None else state
