"""Mixtures of experts in the engine, against transformers and PEFT one example at a time."""

import functools
from dataclasses import replace

import pytest
import torch

from shardline.parallel.tensor import quantised

from support.adapters import quantised_with_adapter, save_adapter, with_adapter
from support.engine import Setup, random_steps, shardline_trace, trace_rank, trace_rank_on_dirty_memory
from support.plain import VOCABULARY, assert_same_training, plain_trace, save_model, skew_routers

KINDS = ("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe")
# With two replicas, the long row is one micro-batch and the others are several. The last step leaves one without any.
STEPS = random_steps([[3, 30, 1, 17, 2, 25], [70, 20, 21, 19], [2]], VOCABULARY)
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
AUX = 0.5


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda kind: save_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def plain(models):
    return functools.cache(lambda kind, aux: plain_trace(models(kind), STEPS[:2], aux=aux))


def check(ours, theirs):
    largest = max(
        (a[name] - b[name]).abs().max() for a, b in zip(ours.gradients, theirs.gradients, strict=True) for name in a
    )
    print(f"gradients within {largest:.1e}")
    assert_same_training(ours, theirs)
    for reported, found in zip(ours.metrics, theirs.metrics, strict=True):
        loads = found["loads"].double()
        assert reported["expert_imbalance"] == pytest.approx((loads.amax(1) / loads.mean(1)).mean())
        assert reported["idle_experts"] == pytest.approx((loads == 0).double().mean())
        assert reported.get("aux_loss", found["aux_loss"]) == pytest.approx(found["aux_loss"], abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "setup",
    [
        Setup(),
        Setup((3, 1, 1), 100, recompute_layers=1, cheap_layers=3, aux=AUX),
        Setup((2, 2, 2), 25, defer=True, buffer_size=600, aux=AUX),
    ],
    ids=str,
)
def test_full_training(models, plain, kind, setup):
    check(shardline_trace(models(kind), STEPS[:2], setup), plain(kind, setup.aux))


@pytest.mark.parametrize(
    "setup",
    [
        Setup(micro_batch_tokens=1),
        Setup((8, 1, 1), 100),
        Setup((2, 1, 1), 100, mlp_chunk_tokens=13, recompute_layers=2, offloaded_layers=1),
        Setup((1, 4, 1), 1, defer=True, mlp_chunk_tokens=16),
        Setup((1, 1, 5), 25, offload_optimizer=True, buffer_size=900),
    ],
    ids=str,
)
def test_the_auxiliary_loss_is_the_same_in_every_layout(models, plain, setup):
    ours = shardline_trace(models("qwen2_moe"), STEPS[:2], replace(setup, aux=AUX))
    assert "aux_loss" in ours.metrics[0]
    check(ours, plain("qwen2_moe", AUX))


@pytest.mark.parametrize("kind", KINDS)
def test_idle_experts_and_ranks_and_one_that_gets_every_token(tmp_path, kind):
    folder = skew_routers(save_model(tmp_path, kind))
    theirs = plain_trace(folder, STEPS)
    assert not any(each["loads"][:, 4:].any() for each in theirs.metrics)
    ours = shardline_trace(folder, STEPS, Setup((3, 1, 2), 25), trace_rank_on_dirty_memory)
    check(ours, theirs)
    for name in STACKS:
        assert not ours.gradients[-1][f"model.layers.0.{name}"].view(11, -1)[4:].any()


def test_an_expert_that_falls_idle_loses_its_last_gradient(models):
    theirs = plain_trace(models("qwen3_moe"), STEPS[1:])
    busy, later = (each["loads"] > 0 for each in theirs.metrics)
    assert (busy & ~later).any()
    check(shardline_trace(models("qwen3_moe"), STEPS[1:], Setup((2, 1, 1))), theirs)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen2_moe", {"qkv_bias": False, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5, "decoder_sparse_step": 2}),
        ("qwen3_moe", {"num_experts_per_tok": 1, "norm_topk_prob": False, "tie_word_embeddings": True}),
        ("qwen3_next", {"num_experts_per_tok": 11, "mlp_only_layers": [0, 3], "linear_num_value_heads": 5}),
        ("qwen3_5_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": [1]}),
    ],
)
def test_one_step_of_other_configs(tmp_path, kind, changes):
    folder = save_model(tmp_path, kind, **changes)
    check(shardline_trace(folder, STEPS[:1], Setup((2, 1, 1), aux=AUX)), plain_trace(folder, STEPS[:1], aux=AUX))


LINEAR = ["q_proj", "o_proj", "in_proj_qkvz", "in_proj_ba", "shared_expert_gate"]
MLP = ["gate_proj", "up_proj", "down_proj"]


@pytest.mark.parametrize(
    ("kind", "setup", "config"),
    [
        ("qwen3_next", Setup((2, 2, 2), 25, defer=True), {"target_modules": LINEAR + MLP, "use_rslora": True}),
        ("qwen2_moe", Setup((3, 1, 1), mlp_chunk_tokens=20), {"target_modules": LINEAR + MLP}),
        (
            "qwen3_moe",
            Setup((4, 1, 1), recompute_layers=2),
            {"target_modules": ["q_proj"], "modules_to_save": ["gate"]},
        ),
        ("qwen3_moe", Setup((1, 2, 1)), {"target_modules": [], "target_parameters": STACKS[:1]}),
        ("qwen3_5_moe", Setup((2, 1, 1)), {"target_modules": MLP, "target_parameters": STACKS[1:]}),
        ("qwen3_5_moe", Setup((2, 1, 1)), {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
    ],
    ids=["all", "chunks", "router", "gate-up", "down", "whole-experts"],
)
def test_lora(models, tmp_path, kind, setup, config):
    adapter = save_adapter(tmp_path, models(kind), **config)
    ours = shardline_trace(models(kind), STEPS[:2], replace(setup, adapter=adapter))
    theirs = plain_trace(models(kind), STEPS[:2], load=with_adapter(adapter))
    assert_same_training(ours, theirs)


def quantising_a_few_at_a_time(*arguments):
    quantised.SOURCE_ELEMENTS = 3000
    return trace_rank(*arguments)


@pytest.mark.parametrize(("kind", "layout"), [("qwen3_moe", (3, 1, 1)), ("qwen3_next", (2, 2, 1))], ids=str)
def test_qlora(models, tmp_path, kind, layout):
    adapter, nf4 = save_adapter(tmp_path, models(kind), target_modules=LINEAR + MLP), quantised.Quantisation()
    setup = Setup(layout, adapter=adapter, quantisation=nf4, recompute_layers=1)
    ours = shardline_trace(models(kind), STEPS[:2], setup, quantising_a_few_at_a_time)
    assert_same_training(ours, plain_trace(models(kind), STEPS[:2], load=quantised_with_adapter(adapter, nf4)))


def test_in_bf16_a_small_auxiliary_gradient_is_kept_on_average(tmp_path):
    """It is far below the rounding of the chosen experts' own gradients."""
    folder, steps = save_model(tmp_path, "qwen3_moe", num_hidden_layers=1), random_steps([[200] * 40], VOCABULARY)

    def router_gradient(aux):
        trace = shardline_trace(folder, steps, Setup(micro_batch_tokens=8000, dtype=torch.bfloat16, aux=aux))
        return trace.gradients[0]["model.layers.0.mlp.gate.weight"].flatten().double()

    without, small, large = map(router_gradient, (0, 1e-4, 1))
    whole = large - without
    assert (small - without) @ whole / (whole @ whole) == pytest.approx(1e-4, rel=0.1)
