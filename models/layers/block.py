"""The seam of a kind of layer: a `BlockKind` is what the config says, and a `Block` one TP rank's part of it.

Backward passes are written out. That launches less than autograd would, and can choose what to keep. A new inner
operation can start with `with_gradients`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from ...parallel.comm.group import Awaited
from ...parallel.context import ContextSplit
from ...parallel.tensor.fp8 import Operand
from ...parallel.tensor.linear import ColumnLinear, RowLinear
from ...parallel.tensor.sequence import TokenSplit
from ..balance import LoadBalance
from ..config.decoder import DecoderConfig
from ..micro_batch import MicroBatch
from ..segments import Cut
from .costs import Conditions, Costs, Size, Work, size_of, total
from .linear_costs import linear_costs, matmul_work, operand_share
from .norm import Norm
from .tensors import BlockTensors

Shared = TypeVar("Shared")
Backward = Callable[[Tensor], Tensor]  # from an output's gradient to the input's. It holds what it needs until dropped


@dataclass(frozen=True)
class Context:
    """Of one micro-batch, or one segment of it, in one block."""

    batch: MicroBatch  # the tokens of all CP ranks
    cp: ContextSplit
    split: TokenSplit  # of this CP rank's tokens
    mlp_chunk_tokens: int
    balance: LoadBalance | None = None  # in a training step of a model with experts
    before: Cut = field(default_factory=Cut)
    after: Cut = field(default_factory=Cut)
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[MicroBatch], Shared]) -> Shared:
        """What layers with the same `key` share, such as RoPE's angles."""
        if key not in self._shared:
            self._shared[key] = make(self.batch)
        return cast(Shared, self._shared[key])


class BlockKind(ABC):
    """A token mixer or a feed-forward block. A subclass is a frozen dataclass of all that decides what it computes."""

    @classmethod
    @abstractmethod
    def read(cls, config: DecoderConfig, layer: int) -> "BlockKind": ...

    @property
    @abstractmethod
    def max_tensor_ranks(self) -> int: ...

    @abstractmethod
    def shard(self, tensors: BlockTensors) -> "Block": ...

    @property
    def takes_segments(self) -> bool:
        """Of a token mixer: whether it hands what it needs across `Context.before` and `after`."""
        return False

    def max_context_ranks(self, tp: int) -> int:
        """Of a token mixer: over how many ranks it can share the heads of any TP rank, as a `Mixer`."""
        return 1

    @property
    def experts(self) -> int:
        """How many it routes its tokens to."""
        return 0

    def chunk_tokens(self, tp: int, fused: bool) -> int | None:
        """The `mlp_chunk_tokens` that suit it, if it can take long rows in chunks."""
        return None


@dataclass
class Block(ABC):
    """It takes this rank's share of the residual stream's tokens, and gives an update for them."""

    tensors: BlockTensors

    @abstractmethod
    def forward(
        self, stream: Tensor, update: Tensor | None, context: Context, recompute_cheap: bool
    ) -> tuple[Tensor, Tensor, Backward]:
        """Adds the last block's update to the stream, inside the norm's kernel, and gives both anew."""

    @abstractmethod
    def backward_from(self, stream: Tensor, update: Tensor | None, context: Context) -> Backward:
        """That of `forward`, for recomputation, which does not need the update."""

    @abstractmethod
    def costs(self, conditions: Conditions) -> Costs:
        """`again` is the work of `backward_from`."""

    @abstractmethod
    def temporary_bytes(self, tokens: int, conditions: Conditions) -> float:
        """The most that its backward pass needs, beside what was kept."""


class Inner(NamedTuple):
    """What comes of a block's inner operation."""

    features: Operand
    backward: Callable[[Tensor], Operand]
    again: Callable[[], Operand] | None = None  # gives the features once more, if that is cheap


@dataclass
class LinearBlock(Block):
    """A norm, a column-parallel linear layer, an inner operation on all tokens, and a row-parallel linear layer."""

    norm: Norm
    first: ColumnLinear
    last: RowLinear

    @abstractmethod
    def inner(self, features: Tensor, context: Context) -> Inner: ...

    @abstractmethod
    def inner_costs(self, conditions: Conditions) -> Costs: ...

    def forward(
        self, stream: Tensor, update: Tensor | None, context: Context, recompute_cheap: bool
    ) -> tuple[Tensor, Tensor, Backward]:
        stream, features, backward = self._up_to_last(stream, update, context, recompute_cheap)
        update, last_hidden = self.last.forward(features, context.split)
        return stream, update, partial(backward, last_hidden)

    def backward_from(self, stream: Tensor, update: Tensor | None, context: Context) -> Backward:
        _, features, backward = self._up_to_last(stream, update, context, recompute_cheap=False)
        return partial(backward, self.last.adapter_hidden(features, context.split))

    def costs(self, conditions: Conditions) -> Costs:
        share, norms = self.tensors.hidden_size / self.tensors.tp, int(self.first.keeps_inputs)
        normed = share * norms * operand_share(self.first, conditions)
        of_norm = Costs(  # only a share of its result is kept, so the weight gradients gather it again
            forward=Work(moved=4 * share, calls=1),
            input_gradient=Work(moved=6 * share, calls=2),
            weight_gradient=Work(collectives=norms),
            cheap_recompute=Work(moved=2 * share * norms, calls=norms),
            size=Size(saved=share + normed, cheap=normed),
        )
        linears = (linear_costs(linear, conditions) for linear in (self.first, self.last))
        costs = total([Costs(size=size_of(self.tensors.parameters)), of_norm, *linears, self.inner_costs(conditions)])
        return costs._replace(again=costs.forward.plus(matmul_work(self.last, calls=1, collectives=1), times=-1))

    def gate_costs(self, conditions: Conditions) -> Costs:
        """Of an inner operation's end that multiplies values by gates, and gives its result `again`."""
        width, kept = self.last.weight.shape[1], int(self.last.keeps_inputs)
        values = kept * width * operand_share(self.last, conditions)
        size = Size(saved=values, cheap=values, regained=values)
        gate = Work(moved=3 * width, calls=1)
        return Costs(gate, gate._replace(moved=4.5 * width), cheap_recompute=Work().plus(gate, kept), size=size)

    def _up_to_last(
        self, stream: Tensor, update: Tensor | None, context: Context, recompute_cheap: bool
    ) -> tuple[Tensor, Operand, Callable[[Tensor | None, Tensor], Tensor]]:
        norm, first, last, split = self.norm, self.first, self.last, context.split
        stream, normed = norm.forward_for(first, stream, update)
        widened, first_hidden = first.forward(normed, split)
        features, inner_backward, features_again = self.inner(widened, context)
        features = last.operand(features, is_input=True)

        def normed_again() -> Operand:
            return norm.forward_for(first, stream)[1]

        first_input = _for_later(normed, first.keeps_inputs, normed_again if recompute_cheap else None)
        last_input = _for_later(features, last.keeps_inputs, features_again if recompute_cheap else None)

        def gather_again() -> Awaited[Operand] | None:
            return None if (share := first_input()) is None else first.gather(share, split)

        def backward(last_hidden: Tensor | None, stream_grad: Tensor) -> Tensor:
            gradient = last.backward(stream_grad, last_input(), last_hidden, split)
            early = gather_again() if split.overlaps else None  # which takes memory beside the inner operation's
            widened_grad = inner_backward(gradient)
            del gradient
            gradient = first.backward(widened_grad, early or gather_again(), first_hidden, split)
            del early, widened_grad
            return norm.backward(stream, gradient, stream_grad)

        return stream, features, backward


def with_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
    """By autograd: the function's result, and what turns its gradient into the inputs'."""
    leaves = [x.detach().requires_grad_(torch.is_grad_enabled()) for x in inputs]
    output = function(*leaves)

    def backward(output_grad: Tensor) -> Sequence[Tensor]:
        with torch.autograd.set_multithreading_enabled(False):  # another thread takes longer to wake than to launch
            return torch.autograd.grad(output, leaves, output_grad.view_as(output))

    return output.detach(), backward


def _for_later(value: Operand, needed: bool, again: Callable[[], Operand] | None) -> Callable[[], Operand | None]:
    """Gives the value once, and then lets it go."""
    return (again or [value].pop) if needed else lambda: None
