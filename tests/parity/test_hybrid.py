"""Qwen3.5's gated DeltaNet and gated attention in the engine, against transformers one example at a time."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer

from shardline.checkpoints_tools.stored_model import open_architecture
from shardline.errors import UserError
from shardline.models.module_names import additional_tensors
from shardline.models.random_weights import random_piece
from shardline.models.shards import fullest_shard, tensor_shapes
from shardline.models.tuning import FULL
from shardline.parallel.shards import Piece

from support.adapters import save_adapter, with_adapter
from support.engine import Setup, random_steps, shardline_trace
from support.plain import VOCABULARY, assert_same_training, load_model, plain_trace, save_model

# Shorter than the convolution, around a chunk's end, and of several chunks.
STEPS = random_steps([[3, 130, 1, 64, 2, 65], [200, 2, 17, 63], [4, 129, 30]], VOCABULARY)
TOGETHER = 300


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Some heads remember over several chunks, and others forget at once."""
    folder = save_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5", tie_word_embeddings=True)
    loaded = load_model(folder)
    for name, parameter in loaded.named_parameters():
        if name.endswith("A_log"):
            parameter.data.copy_(torch.linspace(-6, 2.5, len(parameter)))
    loaded.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def plain(model):
    return plain_trace(model, STEPS)


@pytest.mark.parametrize(
    "setup",
    [
        Setup(micro_batch_tokens=TOGETHER),
        Setup((3, 1, 1), TOGETHER, recompute_layers=1, cheap_layers=3),
        Setup((5, 1, 1), recompute_layers=4, mlp_chunk_tokens=50, offloaded_layers=2),
        Setup((1, 4, 1), 1, defer=True),
        Setup((2, 2, 2), TOGETHER, defer=True, offload_optimizer=True, buffer_size=600),
        Setup((4, 1, 2), TOGETHER, buffer_size=100),
    ],
    ids=str,
)
def test_full_training(model, plain, setup):
    ours = shardline_trace(model, STEPS, setup)
    largest = max(
        (a[name] - b[name]).abs().max() for a, b in zip(ours.gradients, plain.gradients, strict=True) for name in a
    )
    print(f"gradients within {largest:.1e}")
    assert_same_training(ours, plain)


@pytest.mark.parametrize(
    ("setup", "config"),
    [
        (Setup((2, 2, 2), TOGETHER, recompute_layers=1), {}),
        (Setup((3, 1, 1), cheap_layers=4), {"target_modules": ["in_proj_qkv", "in_proj_a", "q_proj"]}),
        (Setup((1, 2, 1)), {"target_modules": ["in_proj_z", "out_proj"], "modules_to_save": ["q_norm"]}),
    ],
    ids=["all", "some", "whole-norm"],
)
def test_lora(model, tmp_path, setup, config):
    adapter = save_adapter(tmp_path, model, **config)
    ours = shardline_trace(model, STEPS, replace(setup, adapter=adapter))
    assert_same_training(ours, plain_trace(model, STEPS, load=with_adapter(adapter)))


@pytest.mark.parametrize(
    "changes",
    [
        {"rms_norm_eps": 1e-6},
        {"linear_num_value_heads": 5, "linear_conv_kernel_dim": 2, "attention_bias": True},
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 32,
                "partial_rotary_factor": 0.5,
            }
        },
    ],
    ids=["published-epsilon", "other-shapes", "yarn"],
)
def test_one_step_of_other_configs(tmp_path, changes):
    folder = save_model(tmp_path, "qwen3_5", **changes)
    ours, theirs = shardline_trace(folder, STEPS[:1], Setup((2, 1, 1), TOGETHER)), plain_trace(folder, STEPS[:1])
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-5, rel=0)
    torch.testing.assert_close(ours.gradients, theirs.gradients, atol=1e-5, rtol=0)


def test_weight_decay_takes_the_tensors_that_trainer_takes(model):
    parameters = fullest_shard(open_architecture(model, None), 1, FULL).parameters()
    ours = {piece.name for parameter in parameters for piece in parameter.pieces if parameter.decays}
    assert "model.layers.0.linear_attn.A_log" in ours
    assert ours == set(Trainer.get_decay_parameter_names(None, load_model(model))) - {"lm_head.weight"}


def test_a_tensor_that_is_no_module_is_refused_with_the_name_that_trains_it(model):
    architecture = open_architecture(model, None)
    with pytest.raises(UserError, match=r"has `A_log`.* Use some of: (?!.*A_log).*linear_attn"):
        additional_tensors(architecture, ["A_log"])
    assert "model.layers.0.linear_attn.A_log" in additional_tensors(architecture, ["linear_attn"])


def test_from_scratch_it_starts_as_in_transformers(tmp_path):
    config = AutoConfig.from_pretrained(save_model(tmp_path, "qwen3_5", linear_num_value_heads=1000))
    architecture, theirs = open_architecture(tmp_path, None), AutoModelForCausalLM.from_config(config).state_dict()
    for name, shape in tensor_shapes(architecture).items():
        ours = random_piece(architecture, 0, Piece.of(name, shape))
        margin = 0.15 * theirs[name].std()
        assert max(abs(ours.mean() - theirs[name].mean()), abs(ours.std() - theirs[name].std())) <= margin, name
        assert torch.equal(random_piece(architecture, 0, Piece.of(name, shape, range(2, 5))), ours[2:5])
