"""Segments and context parallelism on the CUDA path."""

from dataclasses import replace

import pytest
import torch

from shardline.models.layers.attention import cudnn_rows, sdpa

from support.baichuan import PlainBaichuan13B
from support.cuts import cut_at_random
from support.engine import Setup, random_steps, shardline_trace, trace_rank_on_dirty_memory
from support.plain import VOCABULARY, assert_same_training, plain_trace
from support.wide import check_gradient_error, tuned, wide_baichuan, wide_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ROWS = [1500, 700, 31, 1, 190]


def cut(layout=(1, 1, 1), **plan):
    return tuned(layout, token_pipelining=True, **plan)


def with_cudnn_for_any_size(*arguments):
    cudnn_rows.LEAST_SCORES = cudnn_rows.FEWEST_TOKENS = 256
    cudnn, masks = sdpa.cudnn, set()
    sdpa.cudnn = lambda inputs, causal: masks.add(causal) or cudnn(inputs, causal)
    trace = trace_rank_on_dirty_memory(*arguments)
    assert masks == ({False, True} if torch.cuda.get_device_capability() >= (9, 0) else set())
    return trace


@pytest.mark.parametrize(
    ("kind", "setup", "rank_function"),
    [
        pytest.param("llama", cut(), with_cudnn_for_any_size, id="cudnn"),
        pytest.param("qwen3", cut(cp=2, recompute_layers=2), with_cudnn_for_any_size, id="cudnn-cp"),
        pytest.param("qwen2-window", cut(), cut_at_random, id="window"),
        pytest.param("qwen3_5", cut(recompute_layers=1, cheap_layers=2), cut_at_random, id="hybrid"),
        pytest.param("qwen3_next", cut((1, 2, 1), cp=2, defer=True, aux=0.1), trace_rank_on_dirty_memory, id="experts"),
        pytest.param("llama", tuned(cp=4, rank_order=(2, 0, 3, 1)), trace_rank_on_dirty_memory, id="shared-kv-heads"),
        pytest.param("qwen2-tied", cut((2, 2, 1), cp=2, buffer_size=300_000), cut_at_random, id="tp-cp-pp"),
    ],
)
def test_gradient_error(tmp_path, kind, setup, rank_function):
    check_gradient_error(wide_model(tmp_path, kind), ROWS, setup, rank_function=rank_function)


def test_gradient_error_with_alibi(tmp_path):
    check_gradient_error(wide_baichuan(tmp_path), ROWS, cut(cp=2, family="baichuan2"), PlainBaichuan13B)


@pytest.mark.parametrize("kind", ["qwen2-window", "qwen3_5"])
def test_fp32_is_exact(tiny_model, kind):
    steps, setup = random_steps([[150, 7, 1, 33]], VOCABULARY), Setup(micro_batch_tokens=10, token_pipelining=True)
    ours = shardline_trace(tiny_model(kind), steps, replace(setup, gpu=True), cut_at_random)
    assert_same_training(ours, plain_trace(tiny_model(kind), steps))
