"""Compares Shardline's FP8 recipe with the usual ones: the error of each matmul, and on a GPU its speed.

python benchmarks fp8_recipes MODEL TEXT_FILE

The operands are those of a model such as SmolLM2-135M in transformers, on the text's first 1,024 tokens. An error is
relative, against fp32. AdamW scales each weight's step by its own gradients, so the weight's gradient is also scored
by its worst row. Speeds are of the MLP's first matmul in Llama-3-8B, on 16,384 tokens, without the casts.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.parallel.cublas import add_fp8_matmul
from shardline.parallel.shards import Piece
from shardline.parallel.tensor.fp8 import E4M3, Fp8Parameter, add_outer_products, fp8_matmul, in_fp8

TOKENS = 1024
Three = tuple[Tensor, Tensor, Tensor]  # the input, weight and output's gradient; or the results of the three matmuls


def rounded(values: Tensor, rows: int, columns: int, dtype: torch.dtype = E4M3) -> Tensor:
    """With a scale for each block of that size. 0 stands for a whole side."""
    (height, width), block = values.shape, (rows or len(values), columns or values.shape[1])
    amax = F.max_pool2d(values.abs()[None], block, ceil_mode=True)[0].clamp(min=1e-30) / torch.finfo(dtype).max
    scales = amax.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:height, :width]
    return (values / scales).to(dtype).float() * scales


def per_tensor(x: Tensor, w: Tensor, g: Tensor) -> Three:
    x, w, g = rounded(x, 0, 0), rounded(w, 0, 0), rounded(g, 0, 0, torch.float8_e5m2)
    return x @ w.T, g @ w, g.T @ x


def blockwise(x: Tensor, w: Tensor, g: Tensor) -> Three:
    w = rounded(w, 128, 128)
    return rounded(x, 1, 128) @ w.T, rounded(g, 1, 128) @ w, rounded(g, 128, 1).T @ rounded(x, 128, 1)


def shardline(x: Tensor, w: Tensor, g: Tensor) -> Three:
    weight = Fp8Parameter((Piece.of("", tuple(w.shape)),))
    weight.data, (output, input_grad, weight_grad) = w, map(torch.empty_like, (g, x, w))
    add_outer_products(weight_grad, in_fp8(g), inputs := in_fp8(x, is_input=True), keep=False)
    return fp8_matmul(inputs, weight.cast, output), fp8_matmul(in_fp8(g), weight.transposed, input_grad), weight_grad


def operands(folder: str, text: str) -> Iterator[Three]:
    """With Q, K and V as one matmul, and gate and up as another."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[:, :TOKENS]
    seen: dict[Any, tuple[Tensor, Tensor]] = {}

    def note(module: Any, inputs: Any, output: Tensor) -> None:
        output.retain_grad()
        seen[module] = inputs[0], output

    groups = []
    for layer in model.requires_grad_(False).model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        groups += [[attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]]
        groups += [[mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]
    for module in (module for group in groups for module in group):
        module.register_forward_hook(note)
    model(inputs_embeds=model.model.embed_tokens(ids).requires_grad_(), labels=ids).loss.backward()
    for group in groups:
        gradients: list[Any] = [seen[module][1].grad for module in group]
        yield seen[group[0]][0][0].detach(), torch.cat([each.weight for each in group]), torch.cat(gradients, 2)[0]


def errors(recipe: Callable[[Tensor, Tensor, Tensor], Three], x: Tensor, w: Tensor, g: Tensor) -> Tensor:
    pairs = [(own - exact, exact) for own, exact in zip(recipe(x, w, g), (x @ w.T, g @ w, g.T @ x), strict=True)]
    by_row = pairs[2][0].norm(dim=1) / pairs[2][1].norm(dim=1).clamp(min=1e-30)
    return torch.stack([*(error.norm() / exact.norm() for error, exact in pairs), by_row.max()])


def print_speeds() -> None:
    from triton.testing import do_bench

    tokens, height, width = 16384, 28672, 4096
    shapes = (tokens, width), (height, width), (height, tokens), (width, tokens)
    x, w, g_t, x_t = (in_fp8(torch.randn(shape, device="cuda", dtype=torch.bfloat16)) for shape in shapes)
    output, total = x.scales.new_empty(tokens, height, dtype=x.dtype), x.scales.new_zeros(height, width)
    one = x.scales.new_ones(())
    by_tensor = functools.partial(torch._scaled_mm, scale_a=one, scale_b=one)
    forward, outer = ((a.codes.view(E4M3), b.codes.view(E4M3).T) for a, b in ((x, w), (g_t, x_t)))
    for name, run in {
        "Forward, a scale a row": lambda: fp8_matmul(x, w, output),
        "Forward, a scale a tensor": lambda: by_tensor(*forward, out_dtype=x.dtype, use_fast_accum=True),
        "The weight's gradient, added by cuBLAS": lambda: add_fp8_matmul(total, g_t.codes, x_t.codes, one, keep=True),
        "The same, added by torch": lambda: total.add_(by_tensor(*outer, out_dtype=total.dtype)),
    }.items():
        print(f"{name}: {2 * tokens * height * width / do_bench(run, 100, 300) / 1e9:,.0f} TFLOP/s", flush=True)


def main(folder: str, text: str) -> int:
    if torch.cuda.is_available():
        print_speeds()
    matmuls = list(operands(folder, Path(text).read_text()))
    print("| Mean error | Output | Input's gradient | Weight's gradient | Its worst row |\n" + "|---" * 5 + "|")
    for recipe in (shardline, per_tensor, blockwise):
        means = torch.stack([errors(recipe, *each) for each in matmuls]).mean(0)
        print(f"| {recipe.__name__} | {' | '.join(f'{mean:.1%}' for mean in means.tolist())} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
