"""Times one peer on the job: `python benchmarks peers NAME RESULT.json`.

Every peer computes in bf16, keeps fp32 master weights, clips, and takes AdamW steps without recomputation.
"""

import functools
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.job import CONFIG, LEARNING_RATE, ROW_TOKENS, STEP_ROWS, STEPS

Step = Callable[[list[Tensor]], None]
USUAL_ROWS = 2  # of a micro-batch. With 4, transformers' logits do not fit


class SdpaCore(torch.nn.Module):
    """Takes the place of Transformer Engine's attention. Megatron's own fallback stores every score."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        query, key, value = (x.movedim(0, 2) for x in (query, key, value))  # it puts the sequence first
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return output.movedim(2, 0).flatten(2)


def megatron(apex: bool) -> Step:
    """With apex it has FusedAdam, and adds weight gradients straight into fp32."""
    if not apex:
        sys.modules.update(dict.fromkeys(["apex", "amp_C", "fused_weight_gradient_mlp_cuda"], None))  # type: ignore[arg-type]
    import megatron.core.optimizer as optimizers
    from megatron.core import distributed, parallel_state, tensor_parallel, transformer
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    precision = {"bf16": True, "params_dtype": torch.bfloat16}
    config = transformer.TransformerConfig(
        num_layers=CONFIG["num_hidden_layers"],
        hidden_size=CONFIG["hidden_size"],
        ffn_hidden_size=CONFIG["intermediate_size"],
        num_attention_heads=CONFIG["num_attention_heads"],
        num_query_groups=CONFIG["num_key_value_heads"],
        normalization="RMSNorm",
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        bias_activation_fusion=True,
        cross_entropy_loss_fusion=True,
        gradient_accumulation_fusion=apex,
        **precision,
    )
    layer = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm")
    layer.submodules.self_attention.submodules.core_attention = SdpaCore
    # Left to itself it would end on apex's norm, which is not an RMSNorm.
    layers = TransformerBlockSubmodules([layer] * config.num_layers, layer_norm=layer.submodules.input_layernorm)
    bare = GPTModel(config, layers, CONFIG["vocab_size"], ROW_TOKENS, position_embedding_type="rope")
    in_fp32 = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    model = distributed.DistributedDataParallel(config, in_fp32, bare.to("cuda", torch.bfloat16))
    optimizer_config = optimizers.OptimizerConfig(lr=LEARNING_RATE, weight_decay=0.0, clip_grad=1.0, **precision)
    optimizer = optimizers.get_megatron_optimizer(optimizer_config, [model])
    if not apex:
        for group in optimizer.param_groups:
            group["fused"] = True
    positions = torch.arange(ROW_TOKENS, device="cuda")

    def step(micro_batches: list[Tensor]) -> None:
        optimizer.zero_grad()
        model.zero_grad_buffer()
        for ids in micro_batches:
            token_losses = model(ids, positions.expand_as(ids), None, labels=ids.roll(-1, dims=1))
            (token_losses.mean() / len(micro_batches)).backward()
        model.finish_grad_sync()
        optimizer.step()

    return step


def transformers_model(dtype: torch.dtype) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG, use_cache=False), dtype=dtype).train()


def compiled_fsdp() -> Step:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = transformers_model(torch.float32)
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for layer in model.model.layers:
        layer.compile()
        fully_shard(layer, mp_policy=policy, reshard_after_forward=False)
    fully_shard(model, mp_policy=policy, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.0, fused=True)

    def step(micro_batches: list[Tensor]) -> None:
        for ids in micro_batches:
            (model(ids, labels=ids).loss / len(micro_batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def zero(stage: int) -> Step:
    import deepspeed

    model = transformers_model(torch.bfloat16)
    config = {
        "zero_optimization": {"stage": stage},
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "gradient_accumulation_steps": STEP_ROWS // USUAL_ROWS,
        "train_micro_batch_size_per_gpu": USUAL_ROWS,
    }
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.0, fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(micro_batches: list[Tensor]) -> None:
        for ids in micro_batches:
            engine.backward(engine(ids, labels=ids).loss)
            engine.step()

    return step


# Each with the rows of a micro-batch that it is tried with.
PEERS: dict[str, tuple[Callable[[], Step], tuple[int, ...]]] = {
    "megatron": (functools.partial(megatron, apex=False), (1, 2, 4)),
    "megatron-apex": (functools.partial(megatron, apex=True), (2, 4)),
    "fsdp2-compile": (compiled_fsdp, (USUAL_ROWS,)),
    "zero3": (functools.partial(zero, 3), (USUAL_ROWS,)),
}


def time_steps(step: Step, rows: int) -> tuple[list[float], int] | None:
    """Each step's seconds and the peak bytes, or None if memory runs out."""
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(STEPS):
        ids = torch.randint(CONFIG["vocab_size"], (STEP_ROWS // rows, rows, ROW_TOKENS), device="cuda")
        torch.cuda.synchronize()
        start = time.perf_counter()
        try:
            step(list(ids))
        except torch.OutOfMemoryError:
            return None
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return seconds, torch.cuda.max_memory_allocated()


def main(name: str, result: str) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    build, sizes = PEERS[name]
    step = build()
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        Path(result).write_text(json.dumps({rows: time_steps(step, rows) for rows in sizes}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
