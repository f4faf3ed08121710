"""The feed-forward block with experts. TP ranks hold whole routed experts, and columns of the shared one.

It has the collectives of a dense MLP: each rank gathers all tokens, and the ranks' sums for them are added up.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from pydantic import AliasChoices, BaseModel, Field, PositiveInt
from torch import Tensor

from ....parallel.partition import chunk_length, partition, partition_aligned
from ....parallel.tensor.linear import Linear
from ....parallel.tensor.sequence import TokenSplit
from ...config.decoder import DecoderConfig, require
from ...config.families import EXPERTS_DOWN, EXPERTS_GATE_UP
from ...config.sizes import Choices, Experts, MlpWidth
from ..block import Backward, Block, BlockKind, Context
from ..costs import Conditions, Costs
from ..mlp import EAGER_CHUNK_VALUES, FUSED_CHUNK_VALUES, Mlp
from ..norm import Norm
from ..tensors import BlockTensors
from . import auxiliary_loss
from .costs import MixtureCosts
from .experts import RoutedExperts, RoutedKept, SharedExpert, SharedKept, WeightGradients
from .router import Router, Routing

ROUTER, SHARED = "mlp.gate", "mlp.shared_expert"


class _Keys(BaseModel):
    num_experts: Experts = Field(validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: Choices
    moe_intermediate_size: MlpWidth
    shared_expert_intermediate_size: MlpWidth | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] = []


@dataclass(frozen=True)
class Mixture(BlockKind):
    routed_experts: int
    experts_per_token: int
    expert_size: int
    shared_expert_size: int | None
    normalised_routing: bool

    @classmethod
    def read(cls, config: DecoderConfig, layer: int) -> BlockKind:
        keys = _Keys.model_validate(config.keys.model_extra)
        require(keys.num_experts_per_tok <= keys.num_experts, "num_experts_per_tok must not exceed num_experts")
        if layer in keys.mlp_only_layers or (layer + 1) % keys.decoder_sparse_step:
            return Mlp.read(config, layer)
        sizes = keys.moe_intermediate_size, keys.shared_expert_intermediate_size
        return cls(keys.num_experts, keys.num_experts_per_tok, *sizes, keys.norm_topk_prob)

    @property
    def experts(self) -> int:
        return self.routed_experts

    @property
    def max_tensor_ranks(self) -> int:
        return min(self.experts, self.shared_expert_size or self.experts)

    def shard(self, tensors: BlockTensors) -> "MixtureBlock":
        hidden, own = tensors.hidden_size, partition(self.experts, tensors.tp, tensors.tensor_index)
        norm = tensors.norm(tensors.names.mlp_norm, hidden)
        scores = Linear(tensors.plain(f"{ROUTER}.weight", (self.experts, hidden)))
        shared = None
        if size := self.shared_expert_size:
            columns = (size, partition_aligned(size, tensors.tp, tensors.tensor_index))
            shared = SharedExpert(
                tensors.column([(f"{SHARED}_gate", 1, range(1))], bias=False),
                tensors.column([(f"{SHARED}.{name}_proj", *columns) for name in ("gate", "up")], bias=False),
                tensors.row(f"{SHARED}.down_proj", *columns, bias=False),
            )
        gate_up = tensors.grouped(EXPERTS_GATE_UP, self.experts, own, (2 * self.expert_size, hidden), widens=True)
        down = tensors.grouped(EXPERTS_DOWN, self.experts, own, (hidden, self.expert_size), widens=False)
        router = Router(scores, self.experts_per_token, self.normalised_routing)
        return MixtureBlock(tensors, norm, router, RoutedExperts(gate_up, down, own, self.experts), shared)

    def chunk_tokens(self, tp: int, fused: bool) -> int:
        rows = min(self.experts_per_token, -(-self.experts // tp))
        return chunk_length(FUSED_CHUNK_VALUES if fused else EAGER_CHUNK_VALUES, 2 * self.expert_size * rows)


class _Kept(NamedTuple):
    routed: RoutedKept
    shared: SharedKept | None


@dataclass
class MixtureBlock(Block):
    """Its backward pass always computes the norm again. With chunks, it keeps nothing but its input."""

    norm: Norm
    router: Router
    routed: RoutedExperts
    shared: SharedExpert | None

    def forward(
        self, stream: Tensor, update: Tensor | None, context: Context, recompute_cheap: bool
    ) -> tuple[Tensor, Tensor, Backward]:
        split, keep = context.split, torch.is_grad_enabled() and not context.mlp_chunk_tokens
        stream, inputs = self.norm.forward(stream, update)
        inputs = split.gather(inputs).wait()
        routing, outputs, kept = self.router.route(inputs), [], []
        auxiliary_loss.add_loss(routing.logits, routing.choices, context)
        for rows, chunk in split.chunks(context.mlp_chunk_tokens or split.tokens):
            routed, shared = self._begin(inputs, routing, rows, chunk)
            output = self.shared.forward(shared, chunk) if self.shared and shared else None
            output, routed = self.routed.forward(inputs[rows], routed, output, keep)
            if context.balance and context.cp.own:
                context.balance.add_loads(self.tensors.layer, self.routed.own, routed.dispatch.offsets)
            outputs.append(output)
            kept += [_Kept(routed, shared)] * keep
        del inputs
        update = split.sum_and_scatter(_joined(outputs)).wait()
        return stream, update, partial(self._backward, stream, context, routing if keep else None, kept)

    def backward_from(self, stream: Tensor, update: Tensor | None, context: Context) -> Backward:
        return partial(self._backward, stream if update is None else stream + update, context, None, [])

    def costs(self, conditions: Conditions) -> Costs:
        return MixtureCosts(self.tensors, self.router, self.routed, self.shared, conditions).total()

    def temporary_bytes(self, tokens: int, conditions: Conditions) -> float:
        return MixtureCosts(self.tensors, self.router, self.routed, self.shared, conditions).temporary_bytes(tokens)

    def _begin(self, inputs: Tensor, routing: Routing, rows: slice, chunk: TokenSplit) -> _Kept:
        routed = self.routed.begin(inputs[rows], routing.choices[rows], routing.weights[rows])
        return _Kept(routed, self.shared.begin(inputs[rows], chunk) if self.shared else None)

    def _backward(
        self, stream: Tensor, context: Context, routing: Routing | None, kept: list[_Kept], stream_grad: Tensor
    ) -> Tensor:
        split = context.split
        gathering = split.gather(self.norm.forward(stream)[1])
        output_grad, inputs = split.overlap(split.gather(stream_grad)), gathering.wait()
        routing, input_grads, weights_grads = routing or self.router.route(inputs), [], []
        for rows, chunk in split.chunks(context.mlp_chunk_tokens or split.tokens):
            own = kept.pop() if kept else self._begin(inputs, routing, rows, chunk)
            input_grad, weights_grad, pending = self._back_through_experts(inputs[rows], own, output_grad[rows], chunk)
            input_grads.append(input_grad)
            weights_grads.append(weights_grad)
            (chunk if context.mlp_chunk_tokens else split).weight_gradients.extend(pending)
            chunk.compute_weight_gradients()
            del own, pending
        for linear in self.tensors.projections:
            split.weight_gradients.append(linear.announce_weight_gradients)
        input_grad = _joined(input_grads)
        self.router.backward(inputs, routing, _joined(weights_grads), input_grad, context)
        del gathering, inputs, output_grad
        return self.norm.backward(stream, split.overlap(split.sum_and_scatter(input_grad)), stream_grad)

    def _back_through_experts(
        self, inputs: Tensor, kept: _Kept, output_grad: Tensor, split: TokenSplit
    ) -> tuple[Tensor, Tensor, list[WeightGradients]]:
        """The gradients of the inputs and of the router's weights, and what is left to do for what trains."""
        input_grad, pending = None, []
        if self.shared and kept.shared:
            input_grad, of_shared = self.shared.backward(inputs, kept.shared, output_grad, split)
            pending += [of_shared] * any(linear.keeps_inputs for linear in self.tensors.linears)
        input_grad, weights_grad, of_routed = self.routed.backward(inputs, kept.routed, output_grad, input_grad)
        return input_grad, weights_grad, pending + [of_routed] * any(stack.trained for stack in self.tensors.stacks)


def _joined(chunks: list[Tensor]) -> Tensor:
    """It empties the list."""
    whole = torch.cat(chunks) if chunks[1:] else chunks[0]
    chunks.clear()
    return whole
