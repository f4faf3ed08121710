"""Models that are wide enough for the GPU's tuned kernels, and the check of their gradients in half precision."""

import shutil

import numpy as np
import torch
from safetensors.torch import save_file

from .baichuan import stored_tensors
from .engine import Setup, random_steps, relative_errors, shardline_trace
from .jobs import GOLDEN, change_config
from .plain import MODELS, load_model, plain_trace, save_model

WIDE = {"hidden_size": 512, "intermediate_size": 1408, "vocab_size": 4099, "head_dim": 128, "deviation": 0.03}
WIDE_HYBRID = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "rms_norm_eps": 1e-6}
WIDE_HYBRID |= {"linear_num_key_heads": 8, "linear_num_value_heads": 24}
WIDE_EXPERTS = {"num_experts": 13, "num_experts_per_tok": 4, "moe_intermediate_size": 320}
EQUAL_ROWS, MIXED_ROWS = [256] * 4, [256, 31, 190, 1, 77, 130]
LONG_ROWS = {"mlp_chunk_tokens": 100, "offloaded_layers": 2, "buffer_size": 300_000}


def wide_model(tmp_path, kind, **changes):
    shape = WIDE | (WIDE_HYBRID if "full_attention_interval" in MODELS[kind] else {})
    shape |= WIDE_EXPERTS if "num_experts" in MODELS[kind] else {}
    shape |= {"shared_expert_intermediate_size": 384} if "shared_expert_intermediate_size" in MODELS[kind] else {}
    model = load_model(save_model(tmp_path / "fp32", kind, **shape | changes), torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # some heads remember for many chunks, and others forget at once
            parameter.data.copy_(torch.linspace(-6, 2, len(parameter)))
        elif "conv1d" in name:
            parameter.data.mul_(10)
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def wide_baichuan(tmp_path):
    shape = {"num_attention_heads": 4, "num_key_value_heads": 4, "pad_token_id": 0}
    tensors = stored_tensors(save_model(tmp_path / "llama", "llama", **WIDE, **shape))
    for prefix in (f"model.layers.{index}.self_attn." for index in range(4)):
        tensors[f"{prefix}W_pack.weight"] = torch.cat([tensors.pop(f"{prefix}{x}_proj.weight") for x in "qkv"])
    save_file({name: value.bfloat16() for name, value in tensors.items()}, tmp_path / "model.safetensors")
    shutil.copy(GOLDEN / "baichuan2-13b" / "config.json", tmp_path)
    change_config(tmp_path, **WIDE, **shape, z_loss_weight=2e-4)
    return tmp_path


def check_gradient_error(folder, lengths, setup, load=load_model, **options):
    """Against fp32 transformers: each tensor's error is at most twice that of transformers in bf16."""
    steps = random_steps([lengths], WIDE["vocab_size"])
    exact = plain_trace(folder, steps, "cuda", load=load, aux=setup.aux).gradients[0]
    theirs = relative_errors(plain_trace(folder, steps, "cuda", torch.bfloat16, load, setup.aux).gradients[0], exact)
    ours = relative_errors(shardline_trace(folder, steps, setup, **options).gradients[0], exact)
    ratios = {name: ours[name] / theirs[name] for name in exact}
    print(f"mean error {np.mean([*ours.values()]):.4f} against {np.mean([*theirs.values()]):.4f}", end="; ")
    print(f"worst ratio {max(ratios.values()):.2f}")
    assert max(ratios.values()) <= 2, ratios


def tuned(layout=(1, 1, 1), dtype=torch.bfloat16, **plan):
    return Setup(layout, micro_batch_tokens=512, dtype=dtype, gpu=True, **plan)
