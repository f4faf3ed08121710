"""FP8 for transformers' models, without the product's code: values keep 4 significant bits, and any exponent."""

import torch
import torch.nn.functional as F

from .plain import load_model


def four_bits(values):
    mantissas, exponents = torch.frexp(values.double())
    return torch.ldexp((16 * mantissas).round() / 16, exponents).to(values.dtype)


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, weight):
        context.save_for_backward(*(rounded := (four_bits(inputs), four_bits(weight))))
        return F.linear(*rounded)

    @staticmethod
    def backward(context, output_grad):
        (inputs, weight), gradient = context.saved_tensors, four_bits(output_grad)
        return gradient @ weight, gradient.flatten(0, -2).T @ inputs.flatten(0, -2)


def _weigh_before_rounding(block):
    """Shardline's shared expert weighs its features, and transformers' its output."""
    expert, weighing = block.shared_expert, block.shared_expert_gate
    weights = weighing.forward
    expert.forward = lambda x: expert.down_proj(F.silu(expert.gate_proj(x)) * expert.up_proj(x) * weights(x).sigmoid())
    weighing.forward = lambda x: x.new_full((len(x), 1), torch.inf)


def in_fp8(folder, dtype, load=load_model):
    def forward_of(linear):
        return lambda x: _Rounded.apply(x, linear.weight) + (0 if linear.bias is None else linear.bias)

    model = load(folder, dtype)
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear and ".layers." in name and "lora_" not in name and module.out_features > 1:
            module.forward = forward_of(module)
        elif hasattr(module, "shared_expert_gate"):
            _weigh_before_rounding(module)
    return model
