"""Attention over padded rows against each row by itself in fp64. On the CPU, its own kernels stand in for the GPU's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from shardline.models.layers.attention import cudnn_rows
from shardline.models.layers.attention.earlier_keys import on_the_cpu
from shardline.models.micro_batch import MicroBatch
from shardline.parallel import device

from support.kernels import DEVICE, ON_GPU, exact, random

pytestmark = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (9, 0), reason="needs Hopper")
LONGEST = 1000


def causal(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def by_row(lengths, *inputs):
    rows = zip(*(x.split(list(lengths)) for x in inputs), strict=True)
    return torch.cat([causal(*(x.transpose(0, 1) for x in row)).transpose(0, 1) for row in rows])


def _as_a_kernel(function, inputs):
    @torch.enable_grad()
    def backward(kept):
        leaves = [x.detach().requires_grad_() for x in kept[:3]]
        return torch.autograd.grad(function(*leaves), leaves, kept[4])

    return function(*inputs), backward


@pytest.fixture
def shapes(monkeypatch):
    """Those that cuDNN was given, with their strides."""
    seen, cudnn = [], cudnn_rows.cudnn if ON_GPU else on_the_cpu(None)

    def noting(inputs, is_causal):
        seen.append(tuple((x.shape, x.stride()) for x in inputs))
        return cudnn(inputs, is_causal)

    def flash(offsets, longest, inputs):
        lengths = offsets.diff().tolist()
        assert longest == max(lengths)
        return _as_a_kernel(lambda *inputs: by_row(lengths, *inputs), inputs)

    monkeypatch.setattr(cudnn_rows, "cudnn", noting)
    monkeypatch.setattr(cudnn_rows, "_flash", cudnn_rows._flash if ON_GPU else flash)
    monkeypatch.setattr(cudnn_rows, "shortest_row", lambda heads: 200)
    monkeypatch.setattr(device, "_fusing", ON_GPU)
    cudnn_rows._build_plans.cache_clear()
    return seen


def test_rows_are_attended_to_by_themselves_with_the_plans_of_the_first_call(shapes):
    torch.manual_seed(0)
    dtype, limit, planned = torch.bfloat16 if ON_GPU else torch.float32, 6e-3 if ON_GPU else 2e-6, set()
    for lengths in ([3], [LONGEST], [257, 5, 199, 200, 512, 1], [30, 769, LONGEST + 1]):
        qkv, output_grad = random(dtype, sum(lengths), 8, 128), random(dtype, sum(lengths), 4, 128)
        inputs = [x.requires_grad_() for x in qkv.split([4, 2, 2], 1)]
        batch = MicroBatch.of([np.zeros(length, np.int32) for length in lengths], LONGEST, torch.device(DEVICE))
        output = cudnn_rows.AttendByRow.apply(*inputs, batch.examples)
        expected = by_row(lengths, *(leaves := exact(*(x.detach() for x in inputs))))
        ours = output, *torch.autograd.grad(output, inputs, output_grad)
        theirs = expected, *torch.autograd.grad(expected, leaves, output_grad.double())
        for own, its in zip(ours, theirs, strict=True):
            assert (own - its).norm() < limit * its.norm()
        planned = planned or set(shapes)
    assert (set(shapes), len(planned), len(shapes)) == (planned, 4, 9)


@pytest.mark.parametrize("longest", [1024, 1500, 8192, 20000, 2**17])
def test_few_lengths_pad_any_row_by_little(longest):
    lengths = cudnn_rows.padded_lengths(1024, longest)
    assert lengths[-1] == longest
    assert len(lengths) <= 1 + cudnn_rows.LENGTHS_AN_OCTAVE * np.log2(longest / 1024)
    for below, length in zip([1024, *lengths], lengths, strict=False):
        assert 0 <= length - below <= max(cudnn_rows.SMALLEST_STEP, below / cudnn_rows.LENGTHS_AN_OCTAVE)


def test_the_padding_kernel():
    kernel = pytest.importorskip("shardline.gpu_kernels.padding")
    for rows in (1, 5):
        values = random(torch.float16, rows, 25, 96)[:, 1:24]
        assert torch.equal(kernel.pad_rows(values, 7), cudnn_rows.pad_rows.__wrapped__(values, 7))
