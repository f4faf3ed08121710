"""Builds the kernels that multiply for an A10, which has the least shared memory of the cards that run them."""

import multiprocessing
from types import SimpleNamespace

import pytest
import torch

A10_CAPABILITY, A10_SHARED_BYTES = 86, 99 * 1024


def shared_bytes_by_kernel():
    """In a process of its own, as Triton's interpreter builds nothing. No kernel runs."""
    import triton
    from triton.backends.compiler import GPUTarget

    from shardline.gpu_kernels import alibi, low_rank
    from shardline.gpu_kernels.experts import grouped
    from shardline.models.layers.delta_rule import HeadSizes, Inputs, by_kernels

    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", A10_CAPABILITY, 32),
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

    wide, thin = torch.zeros(1, 4096).half(), torch.zeros(1, 64).half()
    down, up = torch.zeros(64, 4096).half(), torch.zeros(4096, 64).half()
    kernels = low_rank.LowRankKernels(down, up, 4096, [(0, 0, 0, 4096)], 1.0)
    kernels.forward(wide, wide[0], thin, wide)
    kernels.backward(wide)
    kernels.weight_gradients(wide, thin, thin, wide, down.float(), up.float(), keep=True)

    common = (torch.zeros(1, 3 * 40, 128).half(), alibi.tile_table([1]), torch.zeros(40), alibi.OTHERS)
    output, normalisers = alibi.forward(*common)
    alibi.backward(*common, output, normalisers, output)

    rule = by_kernels(HeadSizes(1, 2, 128, 128), [1], wide.device)
    output, backward = rule(Inputs(wide[:, :512], torch.zeros(1, 2, 2).half(), thin[0, :2], thin[0, :2]))
    backward(output)

    grouped.tiles_for, places = lambda *_: grouped.NARROW, torch.zeros(4, dtype=torch.int32)
    groups, matrices = (
        SimpleNamespace(offsets=places, tokens=places, tiles=places, usual_rows=1),
        wide.new_zeros(1, 4096, 4096),
    )
    grouped.grouped_matmul(wide, matrices.mT, groups, True, 1.0, (thin, up[None].mT))
    grouped.grouped_matmul(wide, matrices, groups, False, 1.0, (thin, down[None]))
    grouped.add_grouped_products(matrices.float(), wide, wide, groups, (False, True), keep=True)
    return needs


def test_the_largest_tiles_fit_an_a10(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with multiprocessing.get_context("spawn").Pool(1) as process:
        needs = process.apply(shared_bytes_by_kernel)
    assert {"_narrow", "_widen", "_weight_gradients", "_forward", "_query_gradient", "_key_gradient"} <= set(needs)
    assert {"_prepare", "_scan", "_scan_back", "_within", "_across", "_grouped_matmul", "_grouped_products"} <= set(
        needs
    )
    del needs["_back_to_controls"]  # it multiplies nothing
    assert 0 < min(needs.values()) <= max(needs.values()) <= A10_SHARED_BYTES, needs
