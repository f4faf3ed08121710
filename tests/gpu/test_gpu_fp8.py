"""FP8, padded rows and overlapped collectives in the tuned path."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from support.adapters import save_adapter, with_adapter
from support.engine import random_steps, relative_errors, shardline_trace, trace_rank_on_dirty_memory
from support.fp8 import in_fp8
from support.plain import load_model, plain_trace
from support.wide import LONG_ROWS, MIXED_ROWS, WIDE, check_gradient_error, tuned, wide_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="needs a GPU with FP8"
)


def check_fp8_gradient_error(folder, setup, load=load_model):
    """Against fp32: each tensor's error is at most twice that of transformers in fp32 with rounded operands."""
    steps = random_steps([MIXED_ROWS], WIDE["vocab_size"])
    exact, rounded = (plain_trace(folder, steps, "cuda", load=each) for each in (load, partial(in_fp8, load=load)))
    ours = shardline_trace(folder, steps, replace(setup, fp8=True), trace_rank_on_dirty_memory)
    theirs, own = (relative_errors(trace.gradients[0], exact.gradients[0]) for trace in (rounded, ours))
    usual = np.median([*theirs.values()])  # a tensor of one row may have a small error by chance
    means, worst = (
        [np.mean([*each.values()]) for each in (own, theirs)],
        max(own[name] / max(theirs[name], usual) for name in own),
    )
    print(f"FP8's mean error {means[0]:.4f} against {means[1]:.4f}; worst ratio {worst:.2f}")
    assert worst <= 2
    assert means[0] == pytest.approx(means[1], rel=0.2)


@needs_fp8
@pytest.mark.parametrize(
    ("kind", "changes", "setup"),
    [
        ("llama", {}, tuned(cheap_layers=2)),
        ("llama-biases", {"num_attention_heads": 8}, tuned((2, 1, 1), recompute_layers=3, **LONG_ROWS)),
        ("qwen3_5", {}, tuned((2, 2, 1), tp_comm_overlap=True, defer=True)),
        ("qwen2_moe", {"num_experts_per_tok": 13}, tuned()),
        ("qwen3_5", {}, replace(tuned(cp=2, token_pipelining=True), micro_batch_tokens=100)),
    ],
    ids=str,
)
def test_gradient_error_in_fp8(tmp_path, kind, changes, setup):
    check_fp8_gradient_error(wide_model(tmp_path, kind, **changes), setup)


@needs_fp8
def test_gradient_error_of_lora_in_fp8(tmp_path):
    model = wide_model(tmp_path, "qwen2-tied")
    adapter = save_adapter(tmp_path / "adapter", model, 0.02, r=16)
    check_fp8_gradient_error(model, tuned((2, 1, 1), adapter=adapter, tp_comm_overlap=True), with_adapter(adapter))


def test_gradient_error_with_overlapped_collectives(tmp_path):
    setup = tuned((3, 1, 1), rank_order=(2, 0, 1), tp_comm_overlap=True)
    check_gradient_error(wide_model(tmp_path, "llama"), MIXED_ROWS, setup, rank_function=trace_rank_on_dirty_memory)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_gradient_error_with_long_rows_of_mixed_lengths(tmp_path, kind):
    setup, lengths = replace(tuned(recompute_layers=1), micro_batch_tokens=9000), [4500, 3700, *MIXED_ROWS[:3]]
    check_gradient_error(wide_model(tmp_path, kind), lengths, setup, rank_function=trace_rank_on_dirty_memory)
