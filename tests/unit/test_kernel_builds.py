"""Builds the kernels that multiply for an A10, which has the least shared memory of the cards that run them."""

import multiprocessing
from types import SimpleNamespace

import pytest
import torch

A10_CAPABILITY, A10_SHARED_BYTES = 86, 99 * 1024
HOPPER_CAPABILITY, HOPPER_SHARED_BYTES = 90, 227 * 1024


def build_instead_of_running(capability):
    """Gives the most shared bytes by kernel, as they are built. Needs a process without Triton's interpreter."""
    import triton
    from triton.backends.compiler import GPUTarget

    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)
    needs = {}

    def build_instead(kernel, grid):
        def build(*arguments, **options):
            built = kernel.warmup(*arguments, grid=grid, **options)
            needs[built.name] = max(needs.get(built.name, 0), built.metadata.shared)

        return build

    triton.JITFunction.__getitem__ = build_instead
    return needs


def low_rank_shared_bytes(capability):
    """The largest size of each tile, with masks, and adding where that takes more."""
    from shardline.gpu_kernels.low_rank import layer, tiles

    needs, hopper = build_instead_of_running(capability), capability == HOPPER_CAPABILITY
    tiles.OTHERS = tiles.HOPPER if hopper else tiles.OTHERS
    wide, keys = torch.zeros(1, 4096).half(), torch.zeros(4, 4096).int()
    shapes = [(32, 1), (128, 1), (128, 4), *([(64, 1), (16, 3), (64, 4), (128, 3)] if hopper else [(32, 4)])]
    for rank, modules in shapes:
        down, up = wide.new_zeros(modules * rank, 4096), wide.new_zeros(modules * 1024, rank)
        branches = [(index * rank, index * 1024, index * 1024, 1024) for index in range(modules)]
        kernels = layer.LowRankKernels(down, up, 4096, branches, 1.0, 0.1, keys)
        _, thin = kernels.backward(wide, keys[0], wide)
        if modules == 1:
            kernels.hidden(wide, keys[0])
            kernels.update(thin, wide[0], wide, keep=False)
            kernels.update(thin, None, wide, keep=True)
            for token_keys in (keys[0], None):
                kernels.weight_gradients(wide, thin, thin, wide, token_keys, (down.float(), up.float()), keep=True)
    return needs


def delta_rule_shared_bytes(capability):
    """With a state and without."""
    from shardline.models.layers.delta_rule import HeadSizes, Inputs, by_kernels

    needs, vector = build_instead_of_running(capability), torch.zeros(2).half()
    rule = by_kernels(HeadSizes(1, 2, 128, 128), [1], vector.device)
    for state in (None, torch.zeros(2, 128, 128)):
        inputs = Inputs(vector.new_zeros(1, 512), vector.new_zeros(1, 2, 2), vector, vector, state)
        output, final_state, backward = rule(inputs)
        backward(output, final_state)
    return needs


def shared_bytes_by_kernel():
    from shardline.gpu_kernels import alibi
    from shardline.gpu_kernels.experts import grouped

    needs = build_instead_of_running(A10_CAPABILITY)
    wide, thin = torch.zeros(1, 4096).half(), torch.zeros(1, 64).half()
    down, up = torch.zeros(64, 4096).half(), torch.zeros(4096, 64).half()

    common = (torch.zeros(1, 3 * 40, 128).half(), alibi.tile_table([1]), torch.zeros(40), alibi.OTHERS)
    output, normalisers = alibi.forward(*common)
    alibi.backward(*common, output, normalisers, output)

    grouped.tiles_for, places = lambda *_: grouped.NARROW, torch.zeros(4, dtype=torch.int32)
    groups, matrices = (
        SimpleNamespace(offsets=places, tokens=places, tiles=places, usual_rows=1),
        wide.new_zeros(1, 4096, 4096),
    )
    grouped.grouped_matmul(wide, matrices.mT, groups, True, 1.0, (thin, up[None].mT))
    grouped.grouped_matmul(wide, matrices, groups, False, 1.0, (thin, down[None]))
    grouped.add_grouped_products(matrices.float(), wide, wide, groups, (False, True), keep=True)
    return needs


@pytest.fixture
def process(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield pool


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "limit"), [(A10_CAPABILITY, A10_SHARED_BYTES), (HOPPER_CAPABILITY, HOPPER_SHARED_BYTES)]
)
def test_loras_tiles_fit_their_cards(process, capability, limit):
    needs = process.apply(low_rank_shared_bytes, [capability])
    assert set(needs) == {"_narrow", "_widen", "_weight_gradients"}
    assert 0 < min(needs.values()) <= max(needs.values()) <= limit, needs


@pytest.mark.parametrize(
    ("capability", "limit"),
    [(A10_CAPABILITY, A10_SHARED_BYTES), pytest.param(HOPPER_CAPABILITY, HOPPER_SHARED_BYTES, marks=pytest.mark.slow)],
)
def test_the_delta_rule_fits_its_cards(process, capability, limit):
    needs = process.apply(delta_rule_shared_bytes, [capability])
    del needs["_back_to_controls"]  # it multiplies nothing
    assert set(needs) == {"_prepare", "_scan", "_scan_back", "_within", "_across"}
    assert 0 < min(needs.values()) <= max(needs.values()) <= limit, needs


def test_the_largest_tiles_fit_an_a10(process):
    needs = process.apply(shared_bytes_by_kernel)
    assert {"_forward", "_query_gradient", "_key_gradient", "_grouped_matmul", "_grouped_products"} <= set(needs)
    assert 0 < min(needs.values()) <= max(needs.values()) <= A10_SHARED_BYTES, needs
