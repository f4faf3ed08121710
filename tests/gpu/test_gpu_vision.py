"""Vision models on the CUDA path."""

import functools
from dataclasses import replace

import pytest
import torch

from support.adapters import save_adapter
from support.engine import Setup, relative_errors, shardline_trace
from support.jobs import logged, run_job
from support.plain import assert_same_training, plain_trace
from support.vision import NEWER, OLDER, ROWS, inputs_of, load_vision_model, opened, save_vision_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WIDE_TOWERS = {  # with the published heads of 80 and 72
    "qwen2_vl": {"embed_dim": 160, "hidden_size": 512},
    "qwen2_5_vl": {"hidden_size": 160, "intermediate_size": 430, "out_hidden_size": 512},
    **{name: {"hidden_size": 144, "intermediate_size": 536, "out_hidden_size": 512} for name in NEWER},
}
WIDE_HEADS = {
    **{name: {"rope_scaling": {"type": "mrope"}} for name in OLDER},
    "qwen3_vl": {"head_dim": 128, "rope_scaling": None},
    "qwen3_5": {
        **{"head_dim": 256, "partial_rotary_factor": 0.25, "rope_scaling": None},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    },
}


def one_step(model, data):
    """Ours and theirs."""
    found, corpus = opened(model, dataset=data)
    ours, theirs = [example for (example,) in corpus.train], [inputs_of(row, data.parent, model) for row in ROWS]
    return found.vision_processor, [ours], [theirs]


@pytest.mark.parametrize(
    ("generation", "setup"),
    [
        ("qwen2_vl", Setup((2, 2, 2), 200)),
        ("qwen2_5_vl", Setup((1, 1, 1), 200)),
        ("qwen3_vl", Setup((2, 2, 1), 200, recompute_layers=1, offloaded_layers=1, layers_per_stage=(1, 3))),
        ("qwen3_5", Setup((1, 1, 1), 200)),
        ("qwen3_vl", Setup((1, 2, 1), 20, token_pipelining=True, cp=2, layers_per_stage=(1, 3))),
    ],
    ids=str,
)
def test_exact_in_fp32(vision_model, data_for, generation, setup):
    model = vision_model(generation)
    vision_processor, ours, theirs = one_step(model, data_for(generation))
    trace = shardline_trace(model, ours * 2, replace(setup, gpu=True, vision_processor=vision_processor))
    assert_same_training(trace, plain_trace(model, theirs * 2, load=load_vision_model))


@pytest.mark.parametrize(
    ("generation", "layout"),
    [("qwen2_vl", (1, 1, 1)), ("qwen2_5_vl", (2, 2, 1)), ("qwen3_vl", (2, 2, 1)), ("qwen3_5", (1, 1, 1))],
)
def test_gradient_error_in_bf16(tmp_path, data_for, generation, layout):
    """Against fp32 transformers: each tensor's error is at most twice that of transformers in bf16."""
    wide = {"hidden_size": 512, "intermediate_size": 1408, **WIDE_HEADS[generation]}
    model = save_vision_model(tmp_path, generation, 0.03, WIDE_TOWERS[generation], **wide)
    load_vision_model(model, torch.bfloat16).save_pretrained(model)
    vision_processor, ours, theirs = one_step(model, data_for(generation))
    plain = functools.partial(plain_trace, model, theirs, load=load_vision_model)
    exact = plain().gradients[0]
    setup = Setup(layout, 512, dtype=torch.bfloat16, gpu=True, vision_processor=vision_processor)
    own, other = (
        relative_errors(trace.gradients[0], exact)
        for trace in (shardline_trace(model, ours, setup), plain("cuda", torch.bfloat16))
    )
    ratios = {name: own[name] / other[name] for name in exact}
    print(f"worst ratio {max(ratios.values()):.2f}")
    assert max(ratios.values()) <= 2, ratios


def test_lora_in_the_tower_drops_the_same_values_as_on_the_cpu(tmp_path, vision_model, vision_data):
    model = vision_model("qwen2_5_vl")
    adapter = save_adapter(tmp_path, model, load=load_vision_model, target_modules=["qkv", "up_proj"], lora_dropout=0.3)
    vision_processor, steps, _ = one_step(model, vision_data)
    setup = Setup(micro_batch_tokens=200, adapter=adapter, vision_processor=vision_processor)
    assert_same_training(*(shardline_trace(model, steps, replace(setup, gpu=gpu)) for gpu in (True, False)))


@pytest.mark.parametrize(
    ("generation", "keys"),
    [
        ("qwen2_5_vl", {"bf16": True}),
        ("qwen2_5_vl", {"fp16": True, "freeze_vision_tower": False}),
        ("qwen3_vl", {"bf16": True, "freeze_vision_tower": False, "pipeline_compression": "int8"}),
    ],
    ids=str,
)
def test_a_whole_job(tmp_path, vision_model, data_for, generation, keys):
    vision_data = data_for(generation)
    job = {"model_name_or_path": vision_model(generation), "dataset": vision_data, "stage": "sft", "max_steps": 12}
    job |= {"eval_dataset": vision_data, "eval_strategy": "steps", "eval_steps": 5, "learning_rate": 3e-3}
    outcome = run_job((2, 2, 1), **job, **keys, global_batch_size=8, use_cpu=False, output_dir=tmp_path)
    assert "fits in memory" in outcome.output
    assert logged(tmp_path, "loss")[-1] < logged(tmp_path, "loss")[0] - 0.5
