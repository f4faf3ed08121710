"""FP8's casts and matmuls against plain rounding, and their kernels against the plain casts."""

import importlib

import pytest
import torch

from shardline.models.layers import pointwise
from shardline.parallel import device
from shardline.parallel.shards import Piece
from shardline.parallel.tensor import fp8

from support.fp8 import around_its_largest, four_bits
from support.kernels import DEVICE, HALF_DTYPES, ON_GPU, random

pytestmark = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8")
HALF = HALF_DTYPES[0]
SHAPES = [(1, 16, 16), (37, 70, 48), (50, 48, 54), (301, 1408, 512)]  # tokens, outputs and inputs
# Hopper's tensor cores sum FP8 products with about 14 bits.
SUM_ERROR = 2e-3 if ON_GPU else 2e-5


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(device, "_fusing", ON_GPU)


def kernels(name):
    return importlib.import_module(f"shardline.gpu_kernels.{name}")


def uneven_rows(rows, width, octaves):
    return (random(torch.float32, rows, width) * (octaves * torch.rand(rows, 1, device=DEVICE)).neg().exp2()).bfloat16()


def error(ours, exact):
    return float((ours.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e30])
def test_a_cast_keeps_four_bits_of_all_but_a_rows_tiniest_values(size):
    values = uneven_rows(40, 300, 8) * size
    values[0], values[1, 7], values[2] = 0, 1e4 * size, 1.75
    cast, amax = fp8.in_fp8(values), values.float().abs().amax(1, keepdim=True)
    large = values.abs() >= amax * 2**-13
    assert torch.equal(cast.values()[large], four_bits(values.float())[large])
    assert ((cast.values() - values).abs() <= amax * 2**-17)[~large].all()
    assert cast.scales[2] == 2**-8


def test_an_input_keeps_its_largest_values():
    values = uneven_rows(40, 300, 8).float()
    cast = fp8.in_fp8(values, is_input=True).values()
    torch.testing.assert_close(cast.abs().amax(1), values.abs().amax(1), rtol=1e-6, atol=0)
    assert 0.02 < error(cast, values.double()) < 0.03


@pytest.mark.parametrize("is_input", [False, True])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_what_is_not_finite_stays_so(bad, is_input):
    """Or a step that should be skipped would train."""
    values, total = uneven_rows(32, 32, 1), torch.empty(32, 32, device=DEVICE)
    good = fp8.in_fp8(values)
    values[3, 5] = bad
    output = fp8.fp8_matmul(cast := fp8.in_fp8(values, is_input), good, torch.empty_like(values))
    assert output.isfinite().all(1).tolist() == [row != 3 for row in range(32)]
    fp8.add_outer_products(total, *((good, cast) if is_input else (cast, good)), keep=False)
    assert not total.isfinite().all()


def test_zeros_give_zeros():
    zeros = fp8.in_fp8(torch.zeros(16, 16, dtype=torch.bfloat16, device=DEVICE))
    fp8.add_outer_products(total := torch.ones(16, 16, device=DEVICE), zeros, zeros, keep=False)
    assert not total.any()
    assert not fp8.fp8_matmul(zeros, zeros, total.add(1).bfloat16()).any()


@pytest.mark.parametrize(("tokens", "outputs", "width"), SHAPES)
def test_the_three_matmuls_are_those_of_the_rounded_operands(tokens, outputs, width):
    weight = fp8.Fp8Parameter((Piece.of("w", (outputs, width)),))
    weight.data, bias = uneven_rows(outputs, width, 3), random(torch.bfloat16, outputs)
    inputs, gradient = uneven_rows(tokens + 1, width, 3), uneven_rows(tokens + 1, outputs, 3) * 1e-9
    inputs = inputs.float().mul(1 + 1e-3 * random(torch.float32, tokens + 1, width))  # bf16's ratios have ties
    x, w, g = around_its_largest(inputs[1:].double()), four_bits(weight.data.double()), four_bits(gradient[1:].double())
    inputs, gradient = fp8.in_fp8(inputs, is_input=True)[1:], fp8.in_fp8(gradient)[1:]
    output, input_grad = bias.new_empty(tokens, outputs), bias.new_empty(tokens, width)
    assert error(fp8.fp8_matmul(inputs, weight.cast, output, bias), x @ w.T + bias) < 3e-3  # bf16's own
    assert error(fp8.fp8_matmul(gradient, weight.transposed, input_grad), g @ w) < 3e-3
    total = torch.full((outputs, width), torch.nan, device=DEVICE)
    for count in (1, 2):
        fp8.add_outer_products(total, gradient, inputs, keep=count > 1)
        assert error(total, count * g.T @ four_bits(x)) < SUM_ERROR


def test_an_outlier_leaves_the_other_tokens_in_a_weights_gradient():
    """One scale for the whole input would flush most of their values to zero."""
    inputs, gradient = uneven_rows(64, 64, 0), uneven_rows(64, 32, 0)
    inputs[0], inputs[0, 0] = 0, 1e6
    fp8.add_outer_products(
        total := torch.empty(32, 64, device=DEVICE), fp8.in_fp8(gradient), fp8.in_fp8(inputs, True), False
    )
    assert error(total[:, 1:], gradient.double().T @ inputs[:, 1:].double()) < 0.05


@pytest.fixture
def _exact_conversions(monkeypatch):
    """Triton's interpreter rounds to FP8 wrongly."""

    def convert(values, source, target, rounding):
        values = torch.from_numpy(values.copy())
        if target.is_fp8():
            return values.to(fp8.E4M3).view(torch.uint8).numpy()
        return values.view(fp8.E4M3).to({16: torch.float16, 32: torch.float32}[target.primitive_bitwidth]).numpy()

    monkeypatch.setattr(pytest.importorskip("triton.runtime.interpreter"), "_convert_float", convert)


def assert_same_codes(ours, plain):
    assert torch.equal(ours.view(fp8.E4M3).float(), plain.view(fp8.E4M3).float())


@pytest.mark.usefixtures("_exact_conversions")
@pytest.mark.parametrize("width", [54, 576, 3584, 14336])
def test_fused_casts_are_those_of_the_unfused_results(width):
    norm, swiglu, tokens = kernels("norm"), kernels("swiglu"), 67 if ON_GPU else 3
    stream, update, gate_up = (random(HALF, tokens, times * width) for times in (1, 1, 2))
    stream[0] = update[0] = gate_up[0] = 0
    arguments = stream, update, random(HALF, width), 0.01
    (total, *cast), (plain_total, normed) = norm.add_and_norm_to_fp8(*arguments), norm.add_and_norm(*arguments)
    assert torch.equal(total, plain_total)
    for (codes, scales), *arguments in (
        (cast, normed, True),
        (kernels("fp8").cast_rows(stream), stream),
        (kernels("fp8").cast_rows(stream, True), stream, True),
        (swiglu.swiglu_to_fp8(gate_up), swiglu.swiglu(gate_up), True),
        (swiglu.swiglu_backward_to_fp8(gate_up, update), swiglu.swiglu_backward(gate_up, update)),
    ):
        expected_codes, expected_scales = pointwise.cast_rows.__wrapped__(*arguments)
        assert torch.equal(scales, expected_scales)
        assert_same_codes(codes, expected_codes)


@pytest.mark.usefixtures("_exact_conversions")
@pytest.mark.parametrize(("tokens", "width"), [(1, 16), (130, 54), (8200 if ON_GPU else 144, 272)])
def test_transposing_kernels(tokens, width):
    left, right = (fp8.in_fp8(uneven_rows(tokens, width, 20), is_input) for is_input in (False, True))
    shifts = kernels("fp8").share_shifts(left.scales, right.scales)
    torch.testing.assert_close(shifts, fp8.share_shifts.__wrapped__(left.scales, right.scales), atol=0, rtol=0)
    assert torch.equal(shifts[0] * shifts[1] * shifts[2], left.scales * right.scales)
    ours = kernels("fp8").transpose(right.codes, shifts[1])
    assert not ours[:, tokens:].any()
    assert_same_codes(ours, fp8.transpose.__wrapped__(right.codes, shifts[1]))
