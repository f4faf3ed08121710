"""DeltaNet's operations, in torch and as kernels, against autograd on their definitions in fp64."""

import importlib
import random
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from shardline.errors import UserError
from shardline.models.layers import delta_rule
from shardline.models.layers.delta_rule import HeadSizes, Inputs, by_kernels, check_kernels, in_torch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # the interpreter's numpy, on overflow

ON_GPU = torch.cuda.device_count() > 0
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
HALF_DTYPES = [torch.bfloat16, torch.float16] if ON_GPU else [torch.float16]  # Triton's interpreter has no bf16
EPSILON = 0.01  # large enough to be missed


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["models.layers", "gpu_kernels"])
def package(request):
    if request.param == "gpu_kernels":
        pytest.importorskip("triton")
    return f"shardline.{request.param}"


def drawn(dtype, *shape):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def exact(*tensors):
    return [tensor.double().requires_grad_() for tensor in tensors]


def error(ours, expected):
    return float((ours.double() - expected.detach()).norm() / expected.detach().norm())


def token_by_token(sizes, lengths, mixed, controls, log_rates, step_bias, initial=None):
    """Gives the output, and the last state."""
    query, key, value = mixed.split(sizes.widths, 1)
    query, key = (
        x.unflatten(1, (-1, sizes.key_size)).repeat_interleave(sizes.heads // sizes.key_heads, 1) for x in (query, key)
    )
    decays = (-log_rates.exp() * F.softplus(controls[:, 1] + step_bias)).exp()
    tokens = zip(query, key, value.unflatten(1, (sizes.heads, -1)), controls[:, 0].sigmoid(), decays, strict=True)
    outputs = []
    for length in lengths:
        state = mixed.new_zeros(sizes.heads, sizes.key_size, sizes.value_size) if initial is None else initial
        for _ in range(length):
            q, k, v, beta, decay = next(tokens)
            state = decay[:, None, None] * state
            state = state + k[..., None] * (beta[:, None] * (v - (k[..., None] * state).sum(1)))[:, None]
            outputs.append((q[..., None] * state).sum(1))
    return torch.stack(outputs), state


def drawn_inputs(sizes, tokens, dtype, log_rate_range, alike=0.0):
    """With `alike`, keys point nearly the same way."""
    both = drawn(torch.float32, tokens, 2 * sizes.key_heads, sizes.key_size) + alike
    mixed = torch.cat([F.normalize(both, dim=2).flatten(1).to(dtype), drawn(dtype, tokens, sizes.widths[2])], 1)
    log_rates = torch.linspace(*log_rate_range, sizes.heads, device=DEVICE).to(dtype)
    return Inputs(mixed, 2 * drawn(dtype, tokens, 2, sizes.heads) + alike, log_rates, drawn(dtype, sizes.heads))


def parts(sizes, output, mixed_grad, controls_grad, *others):
    return output, *mixed_grad.split(sizes.widths, 1), *controls_grad.unbind(1), *others


def rule_errors(rule, sizes, lengths, dtype, alike=0.0):
    """Heads forget at rates from almost never to within a token."""
    tokens = sum(lengths)
    inputs = drawn_inputs(sizes, tokens, dtype, (-6, 2), alike)
    inputs.controls[-1, :, 0] = -100  # it neither writes nor forgets
    output_grad, leaves = drawn(dtype, tokens, sizes.heads, sizes.value_size), exact(*inputs[:4])
    expected, _ = token_by_token(sizes, lengths, *leaves)
    expected.backward(output_grad.double())

    output, final_state, backward = rule(inputs)
    ours, right = (output, *backward(output_grad, None)), (expected, *(leaf.grad for leaf in leaves))
    assert (final_state, len(ours)) == (None, len(right))
    return list(map(error, parts(sizes, *ours), parts(sizes, *right)))


def segment_errors(rule_for, sizes, lengths, dtype, from_zero):
    """Of a row in segments of these lengths. Unless `from_zero`, it has a state before it and a gradient after it."""
    tokens = sum(lengths)
    row = drawn_inputs(sizes, tokens, dtype, (-5, -4))  # slow, so that a state outlives several segments
    output_grad = drawn(dtype, tokens, sizes.heads, sizes.value_size)
    ends = drawn(torch.float32, 2, sizes.heads, sizes.value_size, sizes.key_size).mT  # not contiguous
    state, state_grad = ends * (0 if from_zero else 0.3)
    leaves = exact(row.mixed, row.controls, *(vector.expand(tokens, -1) for vector in row[2:4]), state)
    expected, expected_state = token_by_token(sizes, [tokens], *leaves)
    torch.autograd.backward([expected, expected_state], [output_grad.double(), state_grad.double()])

    outputs, backwards, grads = [], [], []
    for mixed, controls in zip(row.mixed.split(lengths), row.controls.split(lengths), strict=True):
        inputs, before = Inputs(mixed, controls, row.log_rates, row.step_bias, state), state.clone()
        output, state, backward = rule_for([len(mixed)])(inputs)
        assert torch.equal(inputs.state, before)  # a segment may run again
        outputs.append(output)
        backwards.append(backward)
    for backward, own_grad in zip(backwards[::-1], output_grad.split(lengths)[::-1], strict=True):
        *others, state_grad = backward(own_grad, state_grad)
        grads.insert(0, others)
    assert state.dtype == state_grad.dtype == torch.float32
    mixed_grads, controls_grads, *vectors = zip(*grads, strict=True)
    ours = *map(torch.cat, (outputs, mixed_grads, controls_grads)), *map(torch.stack, vectors), state_grad, state
    # By segment: over the whole row, these few sums can cancel to little more than their rounding.
    shares = (torch.stack([own.sum(0) for own in leaf.grad.split(lengths)]) for leaf in leaves[2:4])
    right = expected, leaves[0].grad, leaves[1].grad, *shares, leaves[4].grad, expected_state
    return list(map(error, parts(sizes, *ours), parts(sizes, *right)))


def random_segments(chance, tokens):
    """Their lengths. At least one is a single token."""
    single = chance.randrange(tokens)
    cuts = {0, single, single + 1, *chance.sample(range(tokens), 2), tokens}
    return [stop - start for start, stop in pairwise(sorted(cuts))]


@pytest.mark.parametrize("seed", range(8))
def test_chunks_of_any_examples_give_the_recurrence(seed):
    chance = random.Random(seed)
    lengths = [chance.choice([1, 2, 63, 64, 65, 128, chance.randint(3, 200)]) for _ in range(chance.randint(1, 4))] + [
        9
    ]
    key_heads = chance.randint(1, 3)
    sizes = HeadSizes(key_heads, key_heads * chance.randint(1, 3), chance.randint(2, 9), chance.randint(1, 9))
    assert max(rule_errors(in_torch(sizes, lengths), sizes, lengths, torch.float32)) < 1e-5


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("sizes", "lengths", "alike"),
    [
        (HeadSizes(1, 3, 128, 128), [130, 1, 65], 0.0),
        (HeadSizes(2, 2, 64, 128), [3, 128, 64], 0.0),
        (HeadSizes(1, 2, 128, 64), [150], 2.0),
    ],
    ids=["three-to-a-key", "whole-chunks", "keys-alike"],
)
def test_the_rules_kernels(dtype, sizes, lengths, alike):
    pytest.importorskip("triton")
    errors = rule_errors(by_kernels(sizes, lengths, DEVICE), sizes, lengths, dtype, alike)
    print("errors", *(f"{value:.1e}" for value in errors))
    assert max(errors) < 4 * torch.finfo(dtype).eps, errors


@pytest.mark.parametrize("seed", range(8))
def test_segments_give_the_whole_row(seed):
    chance = random.Random(seed)
    lengths, key_heads = random_segments(chance, chance.randint(3, 300)), chance.randint(1, 3)
    sizes = HeadSizes(key_heads, key_heads * chance.randint(1, 3), chance.randint(16, 32), chance.randint(1, 9))
    errors = segment_errors(lambda own: in_torch(sizes, own), sizes, lengths, torch.float32, from_zero=seed % 2)
    assert all(value < 1e-5 for value in errors), errors


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("sizes", "lengths", "from_zero"),
    [
        (HeadSizes(1, 3, 128, 128), random_segments(random.Random(0), 260), True),
        (HeadSizes(1, 3, 128, 128), [1, 64, 65, 1], False),
        (HeadSizes(2, 2, 64, 128), [128, 63, 2], False),
        (HeadSizes(1, 2, 128, 64), random_segments(random.Random(1), 200), False),
    ],
    ids=["from-zero", "single-ends", "whole-chunks", "narrow-values"],
)
def test_the_kernels_segments_give_the_whole_row(dtype, sizes, lengths, from_zero):
    pytest.importorskip("triton")
    errors = segment_errors(lambda own: by_kernels(sizes, own, DEVICE), sizes, lengths, dtype, from_zero)
    print(lengths, "errors", *(f"{value:.1e}" for value in errors))
    assert all(value < 4 * torch.finfo(dtype).eps for value in errors), errors


def test_kernels_that_compute_wrongly_are_refused(monkeypatch):
    pytest.importorskip("triton")
    arguments = (HeadSizes(1, 1, 64, 64), HALF_DTYPES[0], DEVICE, False)
    check_kernels.__wrapped__(*arguments)
    monkeypatch.setattr(
        delta_rule, "by_kernels", lambda sizes, lengths, device: by_kernels(sizes, [sum(lengths)], device)
    )
    with pytest.raises(UserError, match="Triton builds DeltaNet's kernels to wrong results"):
        check_kernels.__wrapped__(*arguments)


@pytest.mark.parametrize("lost", ["final state", "state's gradient"])
def test_kernels_that_lose_a_state_are_refused_only_for_segments(monkeypatch, lost):
    pytest.importorskip("triton")
    sizes = HeadSizes(1, 1, 64, 64)
    arguments = (sizes, [1], HALF_DTYPES[0], DEVICE)
    monkeypatch.setattr(delta_rule, "fusing", lambda: True)
    monkeypatch.setattr(delta_rule, "has_kernel", lambda *_: True)
    monkeypatch.setattr(delta_rule, "check_kernels", check_kernels.__wrapped__)
    delta_rule.delta_rule(*arguments, carries=True)

    def losing(lengths, inputs):
        output, state, backward = by_kernels(sizes, lengths, DEVICE)(inputs)
        if state is None:
            return output, state, backward
        if lost == "final state":
            return output, 0 * state, backward
        return output, state, lambda *grads: (*backward(*grads)[:4], 0 * state)

    monkeypatch.setattr(delta_rule, "by_kernels", lambda _, lengths, device: lambda inputs: losing(lengths, inputs))
    delta_rule.delta_rule(*arguments, carries=False)
    with pytest.raises(UserError, match="Triton builds DeltaNet's kernels to wrong results"):
        delta_rule.delta_rule(*arguments, carries=True)


@pytest.mark.parametrize("dtype", [*HALF_DTYPES, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("sizes", "width", "lengths"),
    [
        (HeadSizes(1, 2, 128, 128), 4, [2, 130, 1, 5]),
        (HeadSizes(1, 2, 6, 5), 7, [56, 3, 1, 3, 9]),  # examples begin where two of the kernel's runs overlap
        (HeadSizes(2, 2, 256, 5), 1, [3, 6]),
    ],
    ids=str,
)
def test_convolution(package, dtype, sizes, width, lengths):
    module, channels = importlib.import_module(f"{package}.convolution"), sum(sizes.widths)
    features, taps = drawn(dtype, sum(lengths), channels + 8), drawn(dtype, channels, 1, width)
    qkv, mixed_grad = features[:, :channels], drawn(dtype, sum(lengths), channels)
    x, w = exact(qkv, taps)
    by_example = [F.conv1d(F.pad(each.T, (width - 1, 0)), w, groups=channels).T for each in x.split(lengths)]
    *both, value = F.silu(torch.cat(by_example)).split(sizes.widths, 1)
    heads = (each.unflatten(1, (-1, sizes.key_size)) for each in both)
    query, key = ((each / (each.square().sum(2, keepdim=True) + EPSILON).sqrt()).flatten(1) for each in heads)
    expected = torch.cat([query / sizes.key_size**0.5, key, value], 1)
    expected.backward(mixed_grad.double())

    places = torch.cat([torch.arange(length, dtype=torch.int32, device=DEVICE) for length in lengths])
    arguments, features_grad = (qkv, taps, places, sizes.key_heads, sizes.key_size, EPSILON), torch.zeros_like(features)
    taps_grad = module.convolve_backward(*arguments, mixed_grad, features_grad[:, :channels])
    assert not features_grad[:, channels:].any()
    for ours, right in [(module.convolve(*arguments), expected), (features_grad[:, :channels], x.grad)]:
        assert max(map(error, ours.split(sizes.widths, 1), right.split(sizes.widths, 1))) < max(
            1e-6, torch.finfo(dtype).eps
        )
    assert error(taps_grad, w.grad) < 1e-6


@pytest.mark.parametrize("dtype", [*HALF_DTYPES, torch.float32], ids=str)
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("count", "size"), [(6, 128), (1, 5)])
def test_output_gate(package, dtype, normed, count, size):
    module = importlib.import_module(f"{package}.{'output_gate' if package.endswith('kernels') else 'pointwise'}")
    heads, around, norm = drawn(dtype, 5, count, size), 3 * drawn(dtype, 5, 2 * count + 1, size), drawn(dtype, size)
    output_grad, around_grad = drawn(dtype, 5, count * size), torch.zeros_like(around)
    x, all_gates, gain = exact(heads, around, norm)
    gates = all_gates[:, 1::2]
    expected = (F.rms_norm(x, [size], gain, EPSILON) * F.silu(gates) if normed else x * gates.sigmoid()).flatten(1)
    expected.backward(output_grad.double())

    arguments = (heads, around[:, 1::2], norm if normed else None, EPSILON)
    heads_grad, norm_grad = module.gate_heads_backward(*arguments, output_grad, around_grad[:, 1::2])
    pairs = [(module.gate_heads(*arguments), expected), (heads_grad, x.grad), (around_grad, all_gates.grad)]
    assert max(error(*pair) for pair in pairs + [(norm_grad, gain.grad)] * normed) < max(1e-6, torch.finfo(dtype).eps)
