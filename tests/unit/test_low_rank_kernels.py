"""LoRA's kernels against autograd in fp64."""

import importlib
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from shardline.models.tuning import Lora, adapter_for
from shardline.parallel.shards import Parameter, Piece
from shardline.parallel.tensor import low_rank

from support.engine import soil_new_memory
from support.kernels import DEVICE, HALF_DTYPES, ON_GPU, assert_rounded_once, exact, random

pytest.importorskip("triton")
dropout = importlib.import_module("shardline.gpu_kernels.dropout")
layer, narrow, widen, gradients, tiles = (
    importlib.import_module(f"shardline.gpu_kernels.low_rank.{name}")
    for name in ("layer", "narrow", "widen", "gradients", "tiles")
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # the interpreter's numpy, on overflow

SCALE, SHARE = 0.7, 0.3
LAYERS = {  # the rank, the inputs, the outputs, and each branch's module, first output and number of outputs
    "qkv": (8, 600, 736, [(0, 0, 544), (1, 544, 96), (2, 640, 96)]),
    "with-a-gap": (3, 77, 99, [(0, 0, 37), (1, 70, 29)]),
    "one-module": (64, 136, 420, [(0, 0, 130), (0, 140, 130), (0, 290, 130)]),
    "modules-take-turns": (40, 72, 160, [(0, 0, 40), (1, 40, 24), (0, 64, 40), (1, 104, 56)]),
    "one-matmul": (72, 40, 50, [(0, 0, 50)]),
    "deltanet": (128, 80, 264, [(0, 0, 136), (1, 136, 64), (2, 200, 32), (3, 232, 32)]),
}


@pytest.fixture(autouse=True)
def _seeded_and_soiled(monkeypatch):
    torch.manual_seed(0)
    soil_new_memory(monkeypatch.setattr)


def random_keys(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=DEVICE)


def check(dtype, name, tokens, drops, keep):
    rank, features, width, runs = LAYERS[name]
    modules, rows = max(runs)[0] + 1, [0, *accumulate(count for *_, count in runs)]
    branches = [(module * rank, row, at, count) for (module, at, count), row in zip(runs, rows, strict=False)]
    down, up = random(dtype, modules * rank, features), random(dtype, rows[-1], rank)
    inputs, output_grad = random(dtype, tokens, features), random(dtype, tokens, width)
    keys, column_keys = random_keys(tokens + 1)[1:] if drops else None, random_keys(modules, features)
    bias, start = (None, random(dtype, tokens, features)) if keep else (random(dtype, width), None)
    buffer = random(dtype, tokens + 2, width)
    expected, expected_start = buffer.double(), start.double() if keep else 0

    kernels = layer.LowRankKernels(down, up, width, branches, SCALE, SHARE, column_keys)
    hidden = kernels.hidden(inputs, keys)
    kernels.update(hidden, bias, buffer[1:-1], keep)
    input_grad, hidden_grad = kernels.backward(output_grad, keys, start)
    grads = [torch.full_like(matrix, torch.nan, dtype=torch.float32) for matrix in (down, up)]
    for continues in (False, True):
        kernels.weight_gradients(inputs, hidden, hidden_grad, output_grad, keys, grads, continues)
    assert torch.equal(kernels.hidden(inputs, keys), hidden)
    assert input_grad is start or not keep

    # The hidden values and their gradient are rounded, so each matmul is held against its own inputs.
    x, a, b, h = exact(inputs, down, up, hidden)
    for own, row, at, count in branches:
        if not keep:
            expected[1:-1, at : at + count] = bias[at : at + count]
        expected[1:-1, at : at + count] += h[:, own : own + rank] @ b[row : row + count].T
    expected[1:-1].backward(output_grad.double())
    masks = [low_rank.drop(torch.ones_like(x), keys, row, SHARE) > 0 if drops else 1 for row in column_keys]
    narrowed = torch.cat([x * mask @ part.T for mask, part in zip(masks, a.split(rank), strict=True)], 1)
    narrowed.backward(hidden_grad.double())
    scale = SCALE / (1 - SHARE) if drops else SCALE
    theirs = (scale * narrowed, expected, scale * h.grad, 2 * a.grad, 2 * b.grad)
    for pair in zip((hidden, buffer, hidden_grad, *grads), theirs, strict=True):
        assert_rounded_once(*pair)
    if keep and not drops and len(down) > layer.MOST_JOINED:  # cuBLAS, which may round its product before it adds
        limits = torch.finfo(dtype).eps * (x.grad.abs() + expected_start.abs()) + 3e-6 * x.grad.abs().max()
        assert ((input_grad - (expected_start + x.grad)).abs() <= limits).all()
    else:
        assert_rounded_once(input_grad, expected_start + x.grad)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("keep", [False, True], ids=["fills", "adds"])
@pytest.mark.parametrize("drops", [False, True], ids=["whole", "dropped"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_pass(dtype, name, drops, keep):
    check(dtype, name, 150, drops, keep)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize(("name", "tokens"), [("qkv", 1), ("with-a-gap", 300), ("modules-take-turns", 200)])
def test_programs_that_share_a_sum(monkeypatch, dtype, name, tokens):
    """Some get nothing to add, and some sums have more terms than are read at once."""
    for module in (narrow, widen, gradients):
        monkeypatch.setattr(module, "multiprocessors", lambda device: 100)
        monkeypatch.setattr(module, "_grid", module._grid.__wrapped__)  # uncached
    monkeypatch.setattr(narrow, "LEAST_SPAN", 32)
    monkeypatch.setattr(gradients, "LEAST_TOKENS", 32)
    check(dtype, name, tokens, drops=True, keep=False)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("name", ["qkv", "one-module", "deltanet"])
@pytest.mark.skipif(ON_GPU, reason="there the other tests run the card's own tiles")
def test_hoppers_tiles(monkeypatch, dtype, name):
    monkeypatch.setattr(tiles, "OTHERS", tiles.HOPPER)
    for module in (narrow, widen, gradients):
        monkeypatch.setattr(module, "_grid", module._grid.__wrapped__)
    check(dtype, name, 150, drops=True, keep=True)


def adapter_results(dtype, rank, keys, keep):
    """Of a layer whose middle module has no adapter."""
    torch.manual_seed(1)
    weight = Parameter(tuple(Piece.of(f"{name}.weight", (24, 48)) for name in "qkv"))
    adapter, split = adapter_for(weight, Lora(frozenset("qv"), rank, SCALE, SHARE)), SimpleNamespace(dropout_keys=keys)
    for matrix in (adapter.down, adapter.up):
        matrix.data, matrix.grad = random(dtype, *matrix.shape), random(torch.float32, *matrix.shape)
    inputs, start, output, output_grad = (random(dtype, 20, width) for width in (48, 48, 72, 72))
    hidden = adapter.forward(inputs, None if keep else random(dtype, 72), split, output, keep)
    input_grad, hidden_grad = adapter.backward(output_grad, split, start if keep else None)
    adapter.weight_gradients(inputs, hidden, hidden_grad, output_grad, split)
    return bool(adapter._kernels), [hidden, output, input_grad, adapter.down.grad, adapter.up.grad]


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("keep", [False, True], ids=["fills", "adds"])
@pytest.mark.parametrize("drops", [False, True], ids=["whole", "dropped"])
@pytest.mark.parametrize("rank", [4, 128])
def test_an_adapter_gives_the_same_with_and_without_the_kernels(monkeypatch, dtype, rank, drops, keep):
    keys = random_keys(20) if drops else None
    fused_before, plain = adapter_results(dtype, rank, keys, keep)
    monkeypatch.setattr(low_rank, "fusing", lambda: True)
    monkeypatch.setattr(low_rank, "gpu_generation", lambda device: 8)
    fused, ours = adapter_results(dtype, rank, keys, keep)
    assert (fused_before, fused) == (False, True)
    for one, other in zip(ours, plain, strict=True):
        assert (one.float() - other).norm() <= torch.finfo(dtype).eps * other.float().norm()


@pytest.mark.parametrize("share", [0, 1e-9, 0.05, 0.1, 0.3, 0.5, 0.5001, 0.9, 1 - 1e-9])
def test_the_least_kept_hash_parts_them_as_fp32_does(share):
    least = dropout.least_kept(share)
    hashes = torch.arange(max(least - 300, -(2**31)), min(least + 300, 2**31)).int()
    assert torch.equal(hashes >= least, hashes.float() >= (share - 0.5) * 2**32)
