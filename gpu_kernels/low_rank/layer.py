"""One layer's adapter, as the kernels' passes."""

from collections.abc import Sequence

from torch import Tensor

from ..dropout import least_kept
from .gradients import add_gradients
from .narrow import narrow
from .sides import NO_MASKS, Branch, Masks, Side
from .sums import SharedSums
from .widen import widen

MOST_JOINED = 128  # without masks, the kernels take up to so many hidden values as those of one module
MOST_NARROWED = 64  # with more, cuBLAS narrows faster where one matmul does it


class LowRankKernels:
    """Its methods drop inputs if they get `keys`, those of the tokens."""

    def __init__(
        self,
        down: Tensor,
        up: Tensor,
        outputs: int,
        branches: Sequence[Branch],
        scale: float,
        dropout: float,
        column_keys: Tensor | None,
    ) -> None:
        """A branch's first factor is a row of `up`. With dropout, `column_keys` has a row for each module."""
        self._down, self._up, self._sums = down, up, SharedSums(down.device)
        (hidden, inputs), rank = down.shape, up.shape[1]

        def input_side(rank: int) -> Side:
            runs = [(own, own * inputs, 0, inputs) for own in range(0, hidden, rank)]
            return Side.of(inputs, hidden, rank, (1, inputs), runs)

        placed = [(own, row * rank, feature, count) for own, row, feature, count in branches]
        self._outputs = Side.of(outputs, hidden, rank, (rank, 1), placed)
        self._undropped = input_side(hidden if hidden <= MOST_JOINED else rank), NO_MASKS, scale
        self._modules, self._column_keys = input_side(rank), column_keys
        self._least_kept, self._dropped_scale = least_kept(dropout), scale / (1 - dropout)

    def hidden(self, inputs: Tensor, keys: Tensor | None) -> Tensor:
        side, masks, scale = self._inputs(keys)
        if masks is NO_MASKS and side.hidden > MOST_NARROWED:
            return _matmul(inputs, self._down.T, scale)
        return narrow(inputs, self._down, side, masks, scale, self._sums)

    def update(self, hidden: Tensor, bias: Tensor | None, output: Tensor, keep: bool) -> None:
        """Fills the branches' part of `output` or, with `keep`, adds to it."""
        widen(hidden, self._up, bias, output, self._outputs, NO_MASKS, keep)

    def backward(self, output_grad: Tensor, keys: Tensor | None, start: Tensor | None) -> tuple[Tensor, Tensor]:
        """The gradient of the inputs, added to `start` in place, and that of the matmul with `down`."""
        (side, masks, scale), outputs, keep = self._inputs(keys), self._outputs, start is not None
        if side.hidden > MOST_NARROWED and outputs.branches == ((0, 0, 0, outputs.width),):
            hidden_grad = _matmul(output_grad, self._up, scale)
        else:
            hidden_grad = narrow(output_grad, self._up, outputs, NO_MASKS, scale, self._sums)
        input_grad = output_grad.new_empty(output_grad.shape[0], side.width) if start is None else start
        if masks is NO_MASKS and side.hidden > MOST_JOINED:
            input_grad.addmm_(hidden_grad, self._down, beta=int(keep))
        else:
            widen(hidden_grad, self._down, None, input_grad, side, masks, keep)
        return input_grad, hidden_grad

    def weight_gradients(
        self,
        inputs: Tensor,
        hidden: Tensor,
        hidden_grad: Tensor,
        output_grad: Tensor,
        keys: Tensor | None,
        grads: tuple[Tensor, Tensor],
        keep: bool,
    ) -> None:
        """`grads` are those of `down` and `up`."""
        side, masks, _ = self._inputs(keys)
        tensors = (inputs.contiguous(), hidden_grad, grads[0], output_grad.contiguous(), hidden, grads[1])
        add_gradients(tensors, side, self._outputs, masks, keep, self._sums)

    def _inputs(self, keys: Tensor | None) -> tuple[Side, Masks, float]:
        """Also the scale of the hidden values and of their gradient, which makes up for what is dropped."""
        if keys is None or self._column_keys is None:
            return self._undropped
        return self._modules, Masks(keys, self._column_keys, self._least_kept), self._dropped_scale


def _matmul(wide: Tensor, factors: Tensor, scale: float) -> Tensor:
    return wide.new_empty(wide.shape[0], factors.shape[1]).addmm_(wide, factors, beta=0, alpha=scale)
