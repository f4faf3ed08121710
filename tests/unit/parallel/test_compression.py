"""int8 between stages."""

import math

import pytest
import torch

from shardline.parallel.mesh import Layout
from shardline.parallel.pipeline.compression import BLOCK, compress, compressed_bytes, compressed_links, decompress

from support.engine import random_steps
from support.jobs import logged, run_job, run_on_nodes, write_examples
from support.plain import VOCABULARY

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def arrived(tensor):
    message = compress(tensor)
    assert (message.dtype, message.shape) == (torch.uint8, (compressed_bytes(tensor.shape),))
    result = decompress(message, tensor.shape, tensor.dtype)
    assert (result.dtype, result.shape, result.is_contiguous()) == (tensor.dtype, tensor.shape, True)
    return result


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_within_half_a_level(tensor):
    """Of its own block, whose scale bf16 rounds up by at most 1/128. The result is then rounded to its dtype."""
    kind = torch.finfo(tensor.dtype)
    for sent, got in zip(tensor.double().split(BLOCK, -1), arrived(tensor).double().split(BLOCK, -1), strict=True):
        half_a_level = sent.abs().amax(-1, keepdim=True) * (1 + 1 / 128) / 254
        assert ((got - sent).abs() <= half_a_level + kind.eps * (got.abs() + kind.tiny)).all()


@each_dtype
@pytest.mark.parametrize("shape", [(1, 1), (3, 31), (1, 33), (7, 48), (5, 577), (64, 896)], ids=str)
def test_each_value_is_within_half_a_level_of_its_block(shape, dtype):
    for seed in range(5):
        magnitudes = (2 * normal(shape[0], 1, seed=seed + 100)).exp()
        assert_within_half_a_level((normal(*shape, seed=seed) * magnitudes).to(dtype))


@each_dtype
def test_an_outlier_costs_only_its_own_block(dtype):
    plain = normal(4, 576).to(dtype)
    spiked = plain.clone()
    spiked[1, 70] = 30_000
    changed = arrived(spiked) != arrived(plain)
    assert changed[1, 64:96].any()
    changed[1, 64:96] = False
    assert not changed.any()
    assert_within_half_a_level(spiked)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e-37), (torch.bfloat16, 1e-37), (torch.float16, 1e-6)])
def test_tiny_gradients_survive(dtype, size):
    tensor = (normal(8, 64) * size).to(dtype)
    assert (arrived(tensor).double() - tensor.double()).norm() < 0.01 * tensor.double().norm()


@each_dtype
def test_the_largest_numbers_stay_finite(dtype):
    tensor = normal(2, 40).to(dtype)
    tensor[0, 3], tensor[1, 39] = torch.finfo(dtype).max, torch.finfo(dtype).min
    assert arrived(tensor).isfinite().all()
    assert_within_half_a_level(tensor)


@each_dtype
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_what_is_not_finite_arrives_so(dtype, value):
    tensor = normal(3, 70).to(dtype)
    tensor[0, 5] = tensor[2, 69] = value
    finite = arrived(tensor).isfinite()
    assert (finite[0, 5], finite[2, 69], finite[1].all()) == (False, False, True)


@each_dtype
def test_zeros_stay_zeros(dtype):
    tensor = normal(3, 70).to(dtype)
    tensor[0], tensor[1, ::3] = 0, 0
    assert (arrived(tensor)[tensor == 0] == 0).all()


@each_dtype
def test_a_token_arrives_the_same_in_any_company(dtype):
    tensor = normal(9, 77).to(dtype)
    assert torch.equal(torch.cat([arrived(part) for part in tensor.split([1, 5, 3])]), arrived(tensor))


def test_a_value_takes_at_most_1_1_bytes():
    assert all(width < compressed_bytes((1, width)) <= 1.1 * width for width in range(40, 20_000))


@pytest.mark.parametrize(
    ("layout", "nodes", "links"),
    [
        (Layout(1, 1, 2, (0, 1)), (0, 1), ()),
        (Layout(1, 3, 1, (0, 1, 2)), (0, 0, 0), (True, True)),
        (Layout(1, 4, 1, (0, 1, 2, 3)), (0, 0, 1, 1), (False, True, False)),
        (Layout(1, 4, 1, (0, 2, 3, 1)), (0, 0, 1, 1), (True, False, True)),
        (Layout(1, 3, 2, (0, 1, 2, 3, 4, 5)), (0, 0, 0, 1, 0, 1), (True, False)),
        (Layout(2, 3, 1, (0, 1, 2, 3, 4, 5)), (0, 0, 0, 0, 0, 1), (False, True)),
    ],
)
def test_links_between_nodes_are_compressed_or_else_all(layout, nodes, links):
    assert compressed_links(layout, nodes) == links


@pytest.mark.parametrize("stages", [2, 4])
def test_a_run_sends_a_byte_a_value_and_follows_the_exact_one(tiny_model, tmp_path, stages):
    rows = write_examples(tmp_path / "rows.jsonl", random_steps([[40, 22, 30, 8]], VOCABULARY)[0])
    job = {"model_name_or_path": tiny_model("llama"), "dataset": rows, "global_batch_size": 4, "max_steps": 5}
    job |= {"micro_batch_tokens": 40, "learning_rate": 1e-3, "save_strategy": "no"}
    for name in ("none", "int8"):
        run_on_nodes([tmp_path] * 2, (1, stages, 1), output_dir=name, pipeline_compression=name, **job)
    assert logged(tmp_path / "none", "sent_bytes") == [100 * 48 * 4] * 5
    assert logged(tmp_path / "int8", "sent_bytes") == [100 * (48 + 2 * 2)] * 5
    for key in ("loss", "grad_norm"):
        exact, rounded = (logged(tmp_path / name, key) for name in ("none", "int8"))
        assert rounded != exact
        assert rounded == pytest.approx(exact, rel=0.01)


def test_dpo_still_starts_at_ln_2(chat_job, tmp_path):
    job = chat_job | {"stage": "dpo", "dataset": "pairs_alpaca", "max_steps": 2, "pipeline_compression": "int8"}
    run_job((2, 2, 1), output_dir=tmp_path, **job)
    assert logged(tmp_path, "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
