"""Attention for a segment, which also sees the keys and values of the segments before it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....parallel.device import fused
from ..block import Context, with_gradients

# Of `[1, heads, tokens, head size]`. From the query, key and value, and whether they are causal, it gives the output,
# the logarithms of the softmax's divisors, and a backward pass. That takes all five, and the output's gradient.
Kernel = Callable[
    [Sequence[Tensor], bool], tuple[Tensor, Tensor, Callable[[Sequence[Tensor], Tensor], Sequence[Tensor]]]
]


def with_earlier_keys(
    attend: Callable[..., Tensor], inputs: Sequence[Tensor], context: Context
) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
    """`with_gradients` of a query, key and value. In a segment, the last two begin at the example's start.

    They lie in buffers for the whole example. Their gradients are summed in fp32, from the last segment to the first.
    """
    segment, before, after, (query, *own) = context.batch.examples.segment, context.before, context.after, inputs
    if segment is None:
        return with_gradients(attend, inputs)
    start, stop = segment.positions.start, segment.positions.stop
    # A first segment makes them, and finds them again if it is recomputed.
    after.values = before.values or after.values or [x.new_empty(segment.example_length, *x.shape[1:]) for x in own]
    for buffer, part in zip(after.values, own, strict=True):
        buffer.data[start:stop] = part  # unseen by autograd, which has saved only the rows before
    output, back_through_attention = with_gradients(attend, [query, *(buffer[:stop] for buffer in after.values)])

    def backward(output_grad: Tensor) -> Sequence[Tensor]:
        query_grad, *gradients = back_through_attention(output_grad)
        if segment.is_last:
            sums = [gradient.contiguous().float() for gradient in gradients]
        else:
            sums = list(map(accumulate, after.gradients, gradients))
        before.gradients = [total[:start] for total in sums]
        return [query_grad, *(total[start:].to(query_grad.dtype) for total in sums)]

    return output, backward


class AttendInTwoParts(torch.autograd.Function):
    """For kernels whose causal mask must be square: the segment's own keys with it, and the earlier ones without.

    Given the merged output and divisors, each part's backward pass gives its exact share of the gradients.
    """

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel) -> Tensor:
        own, *earlier = _parts(query, key, value)
        output, normalisers, backward = kernel(own, True)
        context.backwards = [backward]
        for inputs in earlier:
            other, other_normalisers, backward = kernel(inputs, False)
            context.backwards.append(backward)
            weights = (other_normalisers - normalisers).sigmoid().view(*output.shape[:-1], 1)
            output = _by_head(merge_outputs(*map(_by_token, (output, other, weights))))
            normalisers = normalisers.logaddexp(other_normalisers)
        context.save_for_backward(query, key, value, output, normalisers)
        return _by_token(output)

    @staticmethod
    def backward(context: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, normalisers = context.saved_tensors
        parts = zip(context.backwards, _parts(query, key, value), strict=True)
        kept = output, _by_head(output_grad)
        own, *earlier = ([*map(_by_token, backward([*inputs, *kept], normalisers))] for backward, inputs in parts)
        for query_grad, key_grad, value_grad in earlier:
            own = [query_grad + own[0], torch.cat([key_grad, own[1]]), torch.cat([value_grad, own[2]])]
        return *own, None


def on_the_cpu(scale: float | None) -> Kernel:
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

    def kernel(inputs: Sequence[Tensor], causal: bool) -> tuple[Tensor, Tensor, Callable[..., Sequence[Tensor]]]:
        output, normalisers = forward(*inputs, 0.0, causal, scale=scale)
        return output, normalisers, lambda kept, merged: backward(kept[4], *kept[:4], merged, 0.0, causal, scale=scale)

    return kernel


@fused("earlier_keys")
def merge_outputs(own: Tensor, earlier: Tensor, weights: Tensor) -> Tensor:
    """`weights` is `[tokens, heads, 1]`: the earlier keys' part of each softmax. `own` may be overwritten."""
    return own.float().lerp(earlier.float(), weights).to(own.dtype)


@fused("earlier_keys")
def accumulate(total: Tensor, term: Tensor) -> Tensor:
    """Into a contiguous sum in fp32."""
    return total.add_(term)


def _parts(query: Tensor, key: Tensor, value: Tensor) -> list[list[Tensor]]:
    start = len(key) - len(query)
    runs = [slice(start, None), *[slice(start)] * (start > 0)]
    return [[_by_head(x) for x in (query, key[rows], value[rows])] for rows in runs]


def _by_head(values: Tensor) -> Tensor:
    return values.transpose(0, 1)[None]


def _by_token(values: Tensor) -> Tensor:
    return values[0].transpose(0, 1)
