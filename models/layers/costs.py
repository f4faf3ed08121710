"""What a block tells the planner: what it computes, moves and keeps on one rank."""

from collections.abc import Sequence
from typing import NamedTuple

from ...parallel.shards import Parameter
from ...parallel.tensor.fp8 import Fp8Parameter
from ...parallel.tensor.quantised import FourBitParameter, QuantisedParameter

EAGER_TEMPORARY_BYTES = 16  # for each value of an unfused operation


class Conditions(NamedTuple):
    """What a block's costs depend on, beside its own shapes."""

    value_bytes: int = 2
    fused: bool = True
    generation: int | None = None  # of the device. None counts only useful work, whatever a kernel must add
    mlp_chunk_tokens: int = 0
    mixed_rows: int = 0  # the longest, if they differ in length
    cut_rows: int = 0  # the longest, if they go in segments
    cp: int = 1

    @property
    def working_bytes(self) -> int:
        """For a value that passes through a pointwise operation."""
        return self.value_bytes if self.fused else EAGER_TEMPORARY_BYTES


class Work(NamedTuple):
    """One pass over some blocks, on one rank. Under CP, tokens are the rank's own, and examples are whole."""

    weights: float = 0  # that each token is multiplied by
    attention: float = 0  # FLOPs, over the square of an example's length
    moved: float = 0  # values a token that the operations between the large matmuls read or write
    calls: float = 0  # operations that Python starts
    collectives: float = 0  # under TP, each of a hidden state a token
    dequantised: float = 0  # of the weights
    scanned: float = 0  # steps that must follow each other, over an example's length
    unused: float = 0  # weights that are read too, for the other tokens' experts
    fp8: float = 0  # of the weights
    ringed: float = 0  # of the collectives, those that can go round a ring beside a matmul
    ringed_weights: float = 0  # those matmuls'
    exchanges: float = 0  # under CP
    exchanged: float = 0  # values a token that they send to other ranks
    revisited: float = 0  # values that a segment moves for each token before it

    def plus(self, other: "Work", times: float = 1) -> "Work":
        return Work(*(own + times * its for own, its in zip(self, other, strict=True)))

    def local(self) -> "Work":
        return self._replace(collectives=0, ringed=0, ringed_weights=0)


class Size(NamedTuple):
    weights: float = 0
    trained: float = 0
    saved: float = 0  # values a token, from the forward pass to the backward pass
    cheap: float = 0  # of those, the results of the norms and the gate
    regained: float = 0  # of those, what the backward pass computes again before it frees anything
    deferred: float = 0  # from the backward pass to weight gradients that come later
    four_bit: float = 0  # of the weights
    fp8: float = 0  # likewise
    quantised: float = 0  # of both kinds, those that are not also held in the run's precision
    quantised_bytes: float = 0
    carried: float = 0  # values a token that a row in segments keeps throughout, even if its layers run again

    def weight_bytes(self, value_bytes: int) -> float:
        return (self.weights - self.quantised) * value_bytes + self.quantised_bytes + 2 * self.fp8  # also transposed


class Costs(NamedTuple):
    forward: Work = Work()
    input_gradient: Work = Work()
    weight_gradient: Work = Work()
    cheap_recompute: Work = Work()
    again: Work = Work()  # what a layer that keeps only its input repeats
    size: Size = Size()


def total(parts: Sequence[Costs]) -> Costs:
    *passes, size = (map(sum, zip(*field, strict=True)) for field in zip(Costs(), *parts, strict=True))
    forward, input_gradient, weight_gradient, cheap_recompute, again = (Work(*sums) for sums in passes)
    return Costs(forward, input_gradient, weight_gradient, cheap_recompute, again, Size(*size))


def size_of(parameters: Sequence[Parameter]) -> Size:
    quantised = [parameter for parameter in parameters if isinstance(parameter, QuantisedParameter)]
    return Size(
        weights=sum(parameter.size for parameter in parameters),
        trained=sum(parameter.size for parameter in parameters if parameter.trains),
        four_bit=sum(parameter.size for parameter in parameters if isinstance(parameter, FourBitParameter)),
        fp8=sum(parameter.size for parameter in parameters if isinstance(parameter, Fp8Parameter)),
        quantised=sum(parameter.size for parameter in quantised),
        quantised_bytes=sum(parameter.stored_bytes for parameter in quantised),
    )
