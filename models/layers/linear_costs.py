"""What a linear layer adds to its block's costs."""

from ...parallel.tensor.fp8 import Fp8Parameter
from ...parallel.tensor.linear import Linear
from .costs import Conditions, Costs, Size, Work, size_of


def operand_share(linear: Linear, conditions: Conditions) -> float:
    """The bytes of one of its inputs, over those of a value in the run's precision."""
    return 1 / conditions.value_bytes if linear.takes_fp8 else 1


def matmul_work(linear: Linear, calls: int, collectives: int = 0) -> Work:
    """Of its weight alone, forward."""
    size = size_of([linear.weight])
    work = Work(size.weights, calls=calls, collectives=collectives, dequantised=size.four_bit, fp8=size.fp8)
    return work._replace(ringed=collectives, ringed_weights=size.weights * collectives)


def linear_costs(linear: Linear, conditions: Conditions) -> Costs:
    matrices, sides = [linear.weight], sum(linear.weight.shape)
    moved = calls = 0
    if adapter := linear.adapter:
        matrices, moved, calls = [linear.weight, adapter.down, adapter.up], sides, 2 + len(adapter.branches)
    size = size_of(matrices)
    forward = matmul_work(linear, 2 + calls + bool(size.four_bit), 1)._replace(weights=size.weights, moved=moved)
    input_gradient = forward._replace(ringed=0, ringed_weights=0)
    weight_gradient = Work(size.trained, 0, moved, sum(matrix.trains for matrix in matrices) + calls / 2)
    if isinstance(linear.weight, Fp8Parameter):
        # Most casts cost nothing where they are fused. An adapter's are passes of their own, and it reads the output.
        casts = Work(moved=sides * (1.25 if adapter else 0.05), calls=2)
        forward, input_gradient = forward.plus(casts), input_gradient.plus(casts)
        transposes = Work(moved=2 * sides / conditions.value_bytes, calls=6, fp8=size.fp8)
        weight_gradient = weight_gradient.plus(transposes, linear.weight.trains)
    deferred = Size(deferred=sides * linear.keeps_inputs * operand_share(linear, conditions))
    return Costs(forward, input_gradient, weight_gradient, size=deferred)
