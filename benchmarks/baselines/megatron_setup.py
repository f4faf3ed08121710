"""Megatron-Core with Transformer Engine on one GPU, with its fusions, fp32 gradients and fp32 master weights."""

import gc
import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from baselines.peer_steps import Step, join_alone
from harness.jobs import job

PRECISION = {"bf16": True, "params_dtype": torch.bfloat16}


def transformer_config(shape: Mapping[str, Any], **keys: object) -> Any:
    """From a config of transformers, and Megatron's own keys."""
    from megatron.core.transformer import TransformerConfig

    return TransformerConfig(
        num_layers=shape["num_hidden_layers"],
        hidden_size=shape["hidden_size"],
        ffn_hidden_size=shape["intermediate_size"],
        num_attention_heads=shape["num_attention_heads"],
        num_query_groups=shape["num_key_value_heads"],
        kv_channels=shape.get("head_dim"),
        normalization="RMSNorm",
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        gradient_accumulation_fusion=True,
        apply_rope_fusion=True,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te",
        **PRECISION,
        **keys,
    )


def model_and_step(config: Any, vocabulary: int, **layer_options: object) -> tuple[Any, Step]:
    """Once in a process."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    join_alone()
    from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    _stand_in_for_apex(tensor_parallel.layers)
    layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**layer_options)
    bare = GPTModel(config, layer, vocabulary, job.ROW_TOKENS, position_embedding_type="rope")
    if not config.fp8_param:  # a cast could replace the weights that are in FP8
        bare.to("cuda", torch.bfloat16)
    sharded = {"use_distributed_optimizer": config.fp8_param}  # no other optimizer writes weights in FP8
    replicas = distributed.DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, fp8_param_gather=config.fp8_param, **sharded
    )
    model = distributed.DistributedDataParallel(config, replicas, bare)
    recipe = config.fp8_recipe if config.fp8_param else None
    adamw_config = optimizer.OptimizerConfig(
        lr=job.LEARNING_RATE, weight_decay=0.0, clip_grad=1.0, fp8_recipe=recipe, **PRECISION, **sharded
    )
    adamw = optimizer.get_megatron_optimizer(adamw_config, [model])
    positions = torch.arange(job.ROW_TOKENS, device="cuda")
    gc.freeze()  # for what its `--manual-gc` does: full collections stall a step that waits for the host

    def step(batches: Tensor) -> Tensor:
        adamw.zero_grad()
        model.zero_grad_buffer()
        bare.set_is_first_microbatch()  # which casts the weights to FP8 for all of the step
        for ids in batches:
            loss: Tensor = model(ids, positions.expand_as(ids), None, labels=ids.roll(-1, dims=1)).mean()
            (loss / len(batches)).backward()
        model.finish_grad_sync()
        adamw.step()
        return loss.detach()

    return bare, step


def _stand_in_for_apex(layers: Any) -> None:
    """The head adds its gradient straight into fp32 through apex. Without apex, torch makes the same cuBLAS call."""

    def accumulate(inputs: Tensor, output_grad: Tensor, total: Tensor) -> None:
        torch.addmm(total, output_grad.T, inputs, out_dtype=torch.float32, out=total)

    if not layers._grad_accum_fusion_available:
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)
        layers._grad_accum_fusion_available = True
