"""Tiny models of Qwen3.5, Qwen3.6, Qwen3-VL and the mixtures of experts, in files like their publisher's.

`save_pretrained` would drop `mtp.*`, give all tensors one type, and respell the config.
"""

import json
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from .corpus import QWEN


class Release(NamedTuple):
    model_type: str
    tied: bool = False
    in_float32: tuple = ("A_log", "linear_attn.norm.weight")
    text_prefix: str = "model.language_model."
    experts: tuple = ()  # their layout in the decoder, and in the draft layer

    @property
    def has_tower(self):
        return self.model_type in ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")

    @property
    def is_hybrid(self):
        return self.model_type.startswith(("qwen3_5", "qwen3_next"))


RELEASES = {
    "qwen3_5": Release("qwen3_5"),
    "qwen3_5-tied": Release("qwen3_5", tied=True),
    "qwen3_6": Release("qwen3_5", in_float32=()),
    "qwen3_5_text": Release("qwen3_5_text", text_prefix="model."),
    "qwen3_5_text-nested": Release("qwen3_5_text", tied=True),
    "qwen3_vl": Release("qwen3_vl"),
    "qwen3_vl-tied": Release("qwen3_vl", tied=True),
    "qwen2_moe": Release("qwen2_moe", text_prefix="model.", experts=("separate",)),
    "qwen3_moe": Release("qwen3_moe", text_prefix="model.", experts=("separate",)),
    "qwen3_next": Release("qwen3_next", in_float32=(), text_prefix="model.", experts=("separate", "separate")),
    "qwen3_5_moe": Release("qwen3_5_moe", experts=("fused", "separate")),
    "qwen3_5_moe-separate": Release("qwen3_5_moe", experts=("separate", "fused")),
    "qwen3_5_moe_text": Release("qwen3_5_moe_text", experts=("fused", "fused")),
    "qwen3_vl_moe": Release("qwen3_vl_moe", experts=("transposed",)),
}
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json")
MEDIA_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}

_DECODER = {
    **{"vocab_size": 651, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 4, "hidden_act": "silu"},
    **{"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 24, "attention_bias": False},
    **{"eos_token_id": 637, "dtype": "bfloat16", "max_position_embeddings": 262144},
}
_HYBRID = {
    **{"layer_types": ["linear_attention"] * 3 + ["full_attention"]},
    **{"full_attention_interval": 4, "attn_output_gate": True, "mlp_only_layers": [], "mamba_ssm_dtype": "float32"},
    **{"linear_num_key_heads": 5, "linear_num_value_heads": 10, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 6},
    "rms_norm_eps": 1e-3,  # so few channels can all be near zero, where DeltaNet's norm would amplify rounding
    **{"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False},
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25},
        **{"mrope_interleaved": True, "mrope_section": [1, 1, 1]},
    },
}
_DENSE = {
    "rope_theta": 5000000,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 3, 3]},
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True}
_TOWER = {
    **{"depth": 3, "hidden_size": 32, "intermediate_size": 50, "num_heads": 2, "out_hidden_size": 48},
    **{"hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "num_position_embeddings": 36},
    **{"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2},
}


def save_published(folder, name, **text_changes):
    """The files of one of `RELEASES`."""
    release, tokenizer = RELEASES[name], AutoTokenizer.from_pretrained(QWEN)
    tokenizer.add_tokens(list(MEDIA_TOKENS.values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in MEDIA_TOKENS.items()}
    _write_json(folder / "config.json", _config(release, ids, text_changes))
    _write_weights(folder, _tensors(folder, release))
    if release.has_tower:
        _write_processor(folder)
    return folder


def load_published(folder, **options):
    """With the class that a user would take. It must find all of its tensors, and no others that it does not know."""
    model, report = _auto_class(folder).from_pretrained(
        folder, **{"dtype": torch.float32} | options, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def _auto_class(folder):
    has_tower = "vision_config" in json.loads((folder / "config.json").read_text())
    return AutoModelForImageTextToText if has_tower else AutoModelForCausalLM


def _config(release, ids, text_changes):
    kind, tied = release.model_type, {"tie_word_embeddings": release.tied}
    text = _DECODER | (_HYBRID if release.is_hybrid else _DENSE if release.has_tower else {})
    if release.experts:
        text |= _EXPERTS | ({"shared_expert_intermediate_size": 26} if release.is_hybrid or kind == "qwen2_moe" else {})
    text |= {"model_type": kind + "_text" * release.has_tower} | (tied if release.tied else {}) | text_changes
    if not release.has_tower:
        return {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]], **text, **tied}
    tower = {"model_type": kind, "deepstack_visual_indexes": [] if release.is_hybrid else [0, 1], **_TOWER}
    architecture = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[kind]
    return {
        **{"architectures": [architecture], "model_type": kind, "text_config": text, "vision_config": tower},
        **{"transformers_version": "4.57.0.dev0", **ids, **tied},
    }


def _tensors(folder, release):
    """Around transformers' initial values, so that norms of either kind stay near one."""
    torch.manual_seed(0)
    model = _auto_class(folder).from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    tensors = {}
    for name, value in model.named_parameters():
        if not release.has_tower and name.startswith("model."):
            name = release.text_prefix + name.removeprefix("model.")
        tensors[name] = value.detach()
    if release.is_hybrid:
        tensors |= _draft_layer(tensors, release.text_prefix)
    noisy = {
        name: value + torch.randn_like(value) / (50 if "patch_embed" in name else 10) for name, value in tensors.items()
    }
    typed = {name: value if name.endswith(release.in_float32) else value.bfloat16() for name, value in noisy.items()}
    return {key: part for name, value in typed.items() for key, part in _laid_out(name, value, release).items()}


def _laid_out(name, value, release):
    layout = release.experts[name.startswith("mtp.")] if ".experts." in name else "fused"
    if layout != "separate":
        return {name: value.mT.contiguous() if layout == "transposed" else value}
    module, _, kind = name.rpartition(".")
    projections = ("gate", "up") if kind == "gate_up_proj" else ("down",)
    return {
        f"{module}.{expert}.{projection}_proj.weight": part.clone()
        for expert, matrix in enumerate(value)
        for projection, part in zip(projections, matrix.chunk(len(projections)), strict=True)
    }


def _draft_layer(tensors, prefix):
    attending, width = f"{prefix}layers.3.", len(tensors[f"{prefix}norm.weight"])
    layer = {
        name.replace(attending, "layers.0."): value for name, value in tensors.items() if name.startswith(attending)
    }
    norms = {f"{name}.weight": torch.zeros(width) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    return {
        f"mtp.{name}": value for name, value in {"fc.weight": torch.zeros(width, 2 * width), **norms, **layer}.items()
    }


def _write_weights(folder, tensors):
    files = {name: f"model.safetensors-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file, {"format": "pt"})
    size = sum(value.nbytes for value in tensors.values())
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})


def _write_processor(folder):
    shared = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "processor_class": "Qwen3VLProcessor"}
    shared |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    own = [
        {
            "size": {"shortest_edge": 65536, "longest_edge": 16777216},
            "image_processor_type": "Qwen2VLImageProcessorFast",
        },
        {"size": {"shortest_edge": 4096, "longest_edge": 25165824}, "video_processor_type": "Qwen3VLVideoProcessor"},
    ]
    for name, values in zip(PROCESSOR_FILES, own, strict=True):
        _write_json(folder / name, shared | values)


def _write_json(path, values):
    path.write_text(json.dumps(values, indent=4))
