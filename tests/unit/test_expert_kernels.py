"""The experts' Triton kernels against plain loops and autograd in fp64, on memory that is full of NaN."""

import importlib

import pytest
import torch
import torch.nn.functional as F

from shardline.parallel.expert.dispatch import Dispatch

from support.kernels import DEVICE, ON_GPU, assert_rounded_once, every_dtype, exact, random

pytest.importorskip("triton")
dispatch, grouped, router, swiglu = (
    importlib.import_module(f"shardline.gpu_kernels.experts.{name}")
    for name in ("dispatch", "grouped", "router", "weighted_swiglu")
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),  # the interpreter's numpy, on NaN
    pytest.mark.usefixtures("dirty_memory"),
]
TOKENS = 1001 if ON_GPU else 150  # more than a tile, for an expert that gets them all


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def choices_of(experts, count, tokens=TOKENS):
    """Expert 2 gets every token, and expert 3 none."""
    logits = torch.randn(tokens, experts, device=DEVICE)
    logits[:, 2], logits[:, 3] = 9, -9
    return logits.topk(count).indices.int()


def dispatched(choices, own):
    """With too few programs for the tiles, so that some take several."""
    return Dispatch(*dispatch.sort_by_expert(choices, torch.rand(choices.shape, device=DEVICE), own), usual_rows=0)


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize(("experts", "count"), [(5, 5), (60, 4), (512, 10), (2, 1)])
def test_choose(experts, count, normalise):
    logits, weights_grad = 3 * random(torch.float32, 37, experts), random(torch.float32, 37, count)
    (x,) = exact(logits)
    expected, expected_choices = x.softmax(1).topk(count)
    expected = expected / expected.sum(1, keepdim=True) if normalise else expected
    expected.backward(weights_grad.double())
    choices, weights = router.choose(logits, count, normalise)
    assert torch.equal(choices, expected_choices.int())
    assert_rounded_once(weights, expected)
    router.choose_backward(logits, choices, weights, weights_grad, normalise, gradient := torch.empty_like(logits))
    torch.testing.assert_close(gradient.double(), x.grad, atol=2e-6, rtol=0)


def test_choices_stay_valid_after_an_overflow_which_their_weights_show():
    logits = torch.tensor([[torch.nan] * 5, [torch.inf] * 5, [-torch.inf] * 5, [1, 2, torch.nan, 3, 4]], device=DEVICE)
    choices, weights = router.choose(logits, 3, True)
    assert all(len(set(row) & set(range(5))) == 3 for row in choices.tolist())
    assert weights.isnan().any(1).all()


@pytest.mark.parametrize(
    ("experts", "count", "own", "tokens"),
    [(11, 3, range(11), TOKENS), (11, 4, range(1, 4), TOKENS), (7, 2, range(3, 4), 9), (300, 10, range(150), 1)],
)
def test_sort_and_combine(experts, count, own, tokens):
    choices, weights = choices_of(experts, count, tokens), torch.rand(tokens, count, device=DEVICE)
    ours = Dispatch(*dispatch.sort_by_expert(choices, weights, own), usual_rows=0)
    pairs = [(token, slot) for expert in own for token, slot in (choices == expert).nonzero().tolist()]
    assert ours.offsets.diff().tolist() == [int((choices == expert).sum()) for expert in own]
    assert ours.tokens[: len(pairs)].tolist() == [token for token, _ in pairs]
    assert [int(ours.rows[pair]) for pair in pairs] == list(range(len(pairs)))
    is_own = (choices >= own.start) & (choices < own.stop)
    assert torch.equal(ours.by_choice(ours.weights), weights * is_own)

    by_row, start = random(torch.float16, len(ours.tokens), 2100), random(torch.float16, tokens, 2100)
    by_row[len(pairs) :] = torch.nan
    expected = torch.zeros_like(start).double().index_add(0, ours.tokens[: len(pairs)], by_row[: len(pairs)].double())
    assert_rounded_once(dispatch.combine(by_row, ours.rows, None), expected)
    assert_rounded_once(dispatch.combine(by_row, ours.rows, start), expected + start)


@pytest.fixture(params=["WIDE", "NARROW", "SMALL"])
def half_tiles(request, monkeypatch):
    if request.param == "WIDE" and ON_GPU and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper's shared memory")
    monkeypatch.setattr(grouped, "tiles_for", lambda *_: getattr(grouped, request.param))


def check_grouped(dtype, height, width, by_token, rank):
    """A layer's three matmuls. Its inputs are by token, or else its outputs' gradient."""
    groups = dispatched(choices_of(7, 3), range(1, 6))
    ends, rows = groups.offsets.tolist(), len(groups.tokens)
    used, spans = ends[-1], list(map(slice, ends, ends[1:]))
    inputs, output_grad = (
        random(dtype, TOKENS if by_token else rows, width),
        random(dtype, rows if by_token else TOKENS, height),
    )
    matrices, thin, thin_matrices = (
        random(dtype, 5, height, width),
        random(dtype, rows, rank),
        random(dtype, 5, height, rank),
    )
    for by_row in (thin, output_grad if by_token else inputs):
        by_row[used:] = torch.nan
    x, w = exact(inputs[groups.tokens[:used]] if by_token else inputs[:used], matrices)
    expected = torch.cat(
        [
            x[span] @ own.T + thin[span].double() @ its.double().T
            for span, own, its in zip(spans, w, thin_matrices, strict=True)
        ]
    )
    expected.backward((output_grad[:used] if by_token else output_grad[groups.tokens[:used]]).double())

    update = (thin, thin_matrices.mT) if rank else None
    assert_rounded_once(grouped.grouped_matmul(inputs, matrices.mT, groups, by_token, 1.0, update)[:used], expected)
    later = grouped.grouped_matmul(inputs, matrices.mT, groups, by_token, 1.0, update, first_row=136)
    assert_rounded_once(later[136:used], expected[136:])
    assert_rounded_once(grouped.grouped_matmul(output_grad, matrices, groups, not by_token, 0.5)[:used], x.grad / 2)
    total = torch.empty_like(matrices, dtype=torch.float32)
    for times in (1, 2):
        grouped.add_grouped_products(total, output_grad, inputs, groups, (not by_token, by_token), keep=times > 1)
        assert_rounded_once(total, times * w.grad)
        assert not total[2].any()


@pytest.mark.usefixtures("half_tiles")
@pytest.mark.parametrize(
    ("height", "width", "by_token", "rank"), [(320, 192, True, 20), (192, 320, False, 0), (3, 70, True, 0)]
)
def test_grouped_matmuls(height, width, by_token, rank):
    check_grouped(torch.bfloat16 if ON_GPU else torch.float16, height, width, by_token, rank)


@pytest.mark.parametrize("by_token", [False, True])
def test_grouped_matmuls_in_fp32(by_token):
    check_grouped(torch.float32, 70, 45, by_token, 3)


@every_dtype
@pytest.mark.parametrize(("width", "kept_rows"), [(20, 0), (300, 8), (768, 29)])
def test_weighted_swiglu(dtype, width, kept_rows):
    gate_up, gradient, weights = random(dtype, 29, 2 * width), random(dtype, 29, width), torch.rand(29, device=DEVICE)
    used = 29 if kept_rows == 29 else 19
    count = torch.tensor([used], dtype=torch.int32, device=DEVICE) if used < 29 else None
    x, w = exact(gate_up[:used], weights[:used])
    expected = F.silu(x[:, :width]) * x[:, width:] * w[:, None]
    expected.backward(gradient[:used].double())
    assert_rounded_once(swiglu.weighted_swiglu(gate_up, weights, count)[:used], expected)
    kept = gate_up[:kept_rows].clone()
    gate_up[:kept_rows] = torch.nan
    weights_grad = swiglu.weighted_swiglu_backward(kept, gate_up, weights, count, gradient)
    for ours, theirs in ((weights_grad, w.grad), (gate_up, x.grad), (gradient, expected)):
        assert_rounded_once(ours[:used], theirs)
