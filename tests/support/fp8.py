"""FP8 for transformers' models, without the product's casts: values keep 4 significant bits, and any exponent."""

import re

import torch
import torch.nn.functional as F

from shardline.checkpoints_tools.stored_model import open_architecture
from shardline.models.shards import piece_holders, shard_model

from .plain import load_model


def four_bits(values):
    mantissas, exponents = torch.frexp(values.double())
    return torch.ldexp((16 * mantissas).round() / 16, exponents).to(values.dtype)


def around_its_largest(values):
    """Which stays as it is."""
    scales = values.double().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 1.75
    return (four_bits(values / scales) * scales).to(values.dtype)


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, weight, widths):
        inputs, weight = (
            torch.cat([around_its_largest(part) for part in inputs.split(widths, -1)], -1),
            four_bits(weight),
        )
        context.save_for_backward(four_bits(inputs), weight)
        return F.linear(inputs, weight)

    @staticmethod
    def backward(context, output_grad):
        (inputs, weight), gradient = context.saved_tensors, four_bits(output_grad)
        return gradient @ weight, gradient.flatten(0, -2).T @ inputs.flatten(0, -2), None


def _weigh_before_rounding(block):
    """Shardline's shared expert weighs its features, and transformers' its output."""
    expert, weighing = block.shared_expert, block.shared_expert_gate
    weights = weighing.forward
    expert.forward = lambda x: expert.down_proj(F.silu(expert.gate_proj(x)) * expert.up_proj(x) * weights(x).sigmoid())
    weighing.forward = lambda x: x.new_full((len(x), 1), torch.inf)


def in_fp8(folder, dtype, load=load_model, tp=1):
    """Each TP rank rounds its own columns of an input."""
    architecture = open_architecture(folder, None)
    pieces = piece_holders(shard_model(architecture, [architecture.layers], tp))

    def forward_of(name, linear):
        path = (
            re.sub(r"\.(base_layer|modules_to_save.*|original_module)", "", name[name.index(".layers.") :]) + ".weight"
        )
        widths = [len(part) for part in dict.fromkeys(piece.box[1] for piece in pieces if piece.name.endswith(path))]
        return lambda x: _Rounded.apply(x, linear.weight, widths) + (0 if linear.bias is None else linear.bias)

    model = load(folder, dtype)
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear and ".layers." in name and "lora_" not in name and module.out_features > 1:
            module.forward = forward_of(name, module)
        elif hasattr(module, "shared_expert_gate"):
            _weigh_before_rounding(module)
    return model
