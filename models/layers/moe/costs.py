"""What a block with experts tells the planner. Its memory holds for any routing, and its time for a usual one."""

from dataclasses import dataclass

from ....parallel.expert.grouped import GroupedLinear
from ....parallel.tensor.linear import Linear
from ..costs import Conditions, Costs, Work, size_of, total
from ..linear_costs import linear_costs
from ..tensors import BlockTensors
from .experts import KEPT_SKEW, RoutedExperts, SharedExpert
from .router import Router

USUAL_SKEW = 1.2  # the busiest rank's rows over the mean. The others wait for it
GROUPED_MATMUL_SHARE = 0.85  # of a dense layer's speed
WORDS_A_ROW = 4  # a dispatch's and a routing's, each of 4 bytes


@dataclass(frozen=True)
class MixtureCosts:
    tensors: BlockTensors
    router: Router
    routed: RoutedExperts
    shared: SharedExpert | None
    conditions: Conditions

    def total(self) -> Costs:
        hidden, share = self.tensors.hidden_size, self.tensors.hidden_size / self.tensors.tp
        rows, width, shared_width = self._rows(USUAL_SKEW), self._width, self._shared_width
        features, summed = rows * width + shared_width, (rows + 1) * hidden
        widening = [self._stack_costs(self.routed.gate_up), self._local_costs(self.router.linear)]
        narrowing = [self._stack_costs(self.routed.down)]
        if self.shared:
            widening += map(self._local_costs, (self.shared.weighing, self.shared.gate_up))
            narrowing.append(self._local_costs(self.shared.down))
        between = Costs(
            forward=Work(moved=4 * share + 3 * features + summed, calls=14, collectives=2),
            input_gradient=Work(moved=8 * share + 6 * features + summed, calls=11, collectives=2),
            weight_gradient=Work(collectives=1),  # the backward pass gathers its inputs again
        )
        costs = total([between, *widening, *narrowing])
        again = total(widening).forward.plus(Work(calls=7))
        size = size_of(self.tensors.parameters)._replace(saved=share)
        if self.conditions.mlp_chunk_tokens:
            return costs._replace(input_gradient=costs.input_gradient.plus(again), size=size)
        deferred = 3 * width * self._most_rows * any(stack.trained for stack in self.tensors.stacks)
        deferred += 3 * shared_width * any(linear.keeps_inputs for linear in self.tensors.linears)
        deferred += hidden * (2 if deferred else self.router.linear.keeps_inputs)
        return costs._replace(again=again, size=size._replace(saved=share + self._kept_values, deferred=deferred))

    def temporary_bytes(self, tokens: int) -> float:
        """If all tokens choose this rank's experts."""
        conditions, hidden, rows = self.conditions, self.tensors.hidden_size, self._most_rows
        chunk = min(tokens, conditions.mlp_chunk_tokens or tokens)
        in_place = self._rows(KEPT_SKEW) == rows and not conditions.mlp_chunk_tokens  # over the kept gate and up
        features = rows * self._width + self._shared_width
        by_row = features + rows * (hidden + 2 * self._width * (not in_place)) + hidden * bool(self.shared)
        eager = 0 if conditions.fused else 2 * features * conditions.working_bytes
        # Hidden states of all tokens: inputs and two gradients, and more to scatter or to join them.
        whole = 3 + (self.tensors.tp > 1) + (chunk < tokens)
        return chunk * (by_row * conditions.value_bytes + eager) + tokens * whole * hidden * conditions.value_bytes

    @property
    def _width(self) -> int:
        return self.routed.down.weight.shape[1]

    @property
    def _shared_width(self) -> int:
        return self.shared.down.weight.shape[1] if self.shared else 0

    @property
    def _most_rows(self) -> int:
        """For a token."""
        return min(self.router.count, len(self.routed.own))

    def _rows(self, skew: float) -> float:
        return min(self._most_rows, skew * self.router.count * len(self.routed.own) / self.routed.count)

    @property
    def _kept_values(self) -> float:
        words = self.routed.count + WORDS_A_ROW * self.router.count
        return 2 * (self._rows(KEPT_SKEW) * self._width + self._shared_width) + 4 * words / self.conditions.value_bytes

    def _stack_costs(self, stack: GroupedLinear) -> Costs:
        size, rows, conditions = size_of(stack.parameters()), self._rows(USUAL_SKEW), self.conditions
        used = rows / stack.experts / (GROUPED_MATMUL_SHARE if conditions.generation else 1)
        unused = 1 - rows / stack.experts
        calls = 2 if conditions.fused else stack.experts / 2
        moved = rows * (stack.weight.shape[0] / stack.experts + stack.weight.shape[1]) * bool(stack.adapter)
        either_way = Work(used * size.weights, 0, moved, calls * (1 + bool(stack.adapter)), 0, size.four_bit)
        either_way = either_way._replace(unused=unused * size.weights)
        weight_gradient = Work(used * size.trained, 0, moved, calls * len(stack.trained))
        return Costs(either_way, either_way, weight_gradient._replace(unused=unused * size.trained))

    def _local_costs(self, linear: Linear) -> Costs:
        """The block's collectives serve all of its layers at once."""
        costs = linear_costs(linear, self.conditions)
        return Costs(costs.forward.local(), costs.input_gradient.local(), costs.weight_gradient)
