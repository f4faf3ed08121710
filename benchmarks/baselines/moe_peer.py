"""Times a peer on the job with experts: `python benchmarks moe_peer PEER RESULT.json`.

transformers        full training with grouped matrix products under FSDP2, eager and compiled
megatron            full training by Megatron-Core with Transformer Engine
unsloth             LoRA on attention and the routed experts
unsloth_attention   LoRA on attention alone

Routing is real, with no auxiliary loss. Nothing is recomputed unless a setting's name says so.
A setting that fails is left out of the result, which is written again after each.
"""

import functools
import gc
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from baselines.peer_steps import (
    Step,
    Timing,
    adamw_step,
    cudnn_attention,
    fsdp_model,
    import_unsloth,
    join_alone,
    time_steps,
    unsloth_model,
)
from harness import job
from harness.moe_job import CONFIG, LORA_CONFIG, LORA_RANK, LORA_ROW_TOKENS

VOCABULARY = CONFIG["vocab_size"]
ATTENTION, EXPERTS = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
MOST_FAILURES_IN_A_ROW = 2  # each costs a start, and after so many the peer itself is broken


class Setting(NamedTuple):
    name: str
    rows: int  # of a micro-batch
    prepare: Callable[[], Step]  # a process builds its peer's model once, and then only switches it
    length: int = job.ROW_TOKENS
    survives_out_of_memory: bool = True


@functools.cache
def _transformers() -> tuple[Any, Step]:
    join_alone()
    model = fsdp_model(CONFIG, experts_implementation="grouped_mm")

    def announce(last: bool) -> None:
        # Otherwise each micro-batch casts all experts anew, and copies their gradients through the reduction.
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last)

    return model, adamw_step(model, announce=announce)


def with_transformers(compiled: bool) -> Step:
    model, step = _transformers()
    if compiled:
        for layer in model.model.layers:
            layer.compile(dynamic=False)
    return step


def _megatron_config() -> Any:
    from megatron.core import transformer, utils

    return transformer.TransformerConfig(
        num_layers=CONFIG["num_hidden_layers"],
        hidden_size=CONFIG["hidden_size"],
        ffn_hidden_size=CONFIG["intermediate_size"],
        num_attention_heads=CONFIG["num_attention_heads"],
        num_query_groups=CONFIG["num_key_value_heads"],
        kv_channels=CONFIG["head_dim"],
        num_moe_experts=CONFIG["num_experts"],
        moe_router_topk=CONFIG["num_experts_per_tok"],
        moe_ffn_hidden_size=CONFIG["moe_intermediate_size"],
        moe_router_load_balancing_type="none",
        moe_router_dtype="fp32",
        # The first weights decide how evenly tokens are routed, so they are drawn as transformers draws them.
        output_layer_init_method=utils.init_method_normal(0.02),
        normalization="RMSNorm",
        layernorm_epsilon=1e-6,
        qk_layernorm=True,
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        moe_grouped_gemm=True,
        moe_permute_fusion=True,
        moe_router_fusion=True,
        gradient_accumulation_fusion=True,
        apply_rope_fusion=True,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te",
    )


@functools.cache
def _megatron() -> tuple[Any, Step]:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    join_alone()
    from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer.moe import moe_utils

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    # The all-gather dispatcher counts its tokens in a tensor on the CPU, which a Triton kernel cannot take.
    permute = moe_utils.fused_permute
    moe_utils.fused_permute = lambda tokens, routes, num_out_tokens: permute(tokens, routes, int(num_out_tokens))
    # Only the small head needs apex to fuse its gradient's accumulation, so it goes without.
    tensor_parallel.layers._grad_accum_fusion_available = True
    config = _megatron_config()
    layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
        num_experts=config.num_moe_experts, moe_grouped_gemm=True, qk_layernorm=True
    )
    bare = GPTModel(config, layer, VOCABULARY, job.ROW_TOKENS, position_embedding_type="rope")
    bare.output_layer.gradient_accumulation_fusion = False
    in_fp32 = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    model = distributed.DistributedDataParallel(config, in_fp32, bare.to("cuda", torch.bfloat16))
    adamw_config = optimizer.OptimizerConfig(
        lr=job.LEARNING_RATE, weight_decay=0.0, clip_grad=1.0, bf16=True, params_dtype=torch.bfloat16
    )
    adamw = optimizer.get_megatron_optimizer(adamw_config, [model])
    positions = torch.arange(job.ROW_TOKENS, device="cuda")
    gc.freeze()  # for what its `--manual-gc` does: full collections stall a step that waits for the host

    def step(batches: Tensor) -> Tensor:
        adamw.zero_grad()
        model.zero_grad_buffer()
        for ids in batches:
            loss: Tensor = model(ids, positions.expand_as(ids), None, labels=ids.roll(-1, dims=1)).mean()
            (loss / len(batches)).backward()
        model.finish_grad_sync()
        adamw.step()
        return loss.detach()

    return bare, step


def with_megatron(dispatcher: str, products: str, recomputed: bool = False) -> Step:
    model, step = _megatron()
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    # Read at every product. CUTLASS launches one kernel for all experts, but not for their weights' gradients.
    os.environ["NVTE_USE_CUTLASS_GROUPED_GEMM"] = str(int(products == "CUTLASS"))
    kinds = {
        "all-to-all": token_dispatcher.MoEAlltoAllTokenDispatcher,
        "all-gather": token_dispatcher.MoEAllGatherTokenDispatcher,
    }
    for block in (layer.mlp for layer in model.decoder.layers):
        # A new dispatcher also lets go of the activations of a step that ran out of memory.
        block.token_dispatcher = kinds[dispatcher](
            block.num_local_experts, block.local_expert_indices, block.config, moe_utils.get_default_pg_collection()
        )
        block.experts.activation_recompute = recomputed  # what `--recompute-modules moe_act` sets
    return step


@functools.cache
def with_unsloth(targets: tuple[str, ...]) -> Step:
    # Its fused router is off unless asked for.
    os.environ.update(UNSLOTH_MOE_FUSED_ROUTER="1", UNSLOTH_WARN_UNINITIALIZED="0")
    import_unsloth()
    from safetensors.torch import save_file
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        # transformers draws the weights that a checkpoint lacks, which spares writing and reading 20 GB.
        config = AutoConfig.for_model(**LORA_CONFIG, architectures=["Qwen3MoeForCausalLM"], use_cache=False)
        config.save_pretrained(folder)
        norm = torch.ones(config.hidden_size, dtype=torch.bfloat16)
        save_file({"model.norm.weight": norm}, Path(folder, "model.safetensors"), {"format": "pt"})
        model = unsloth_model(folder, VOCABULARY, LORA_ROW_TOKENS, LORA_RANK, targets)
    backend = importlib.import_module("unsloth_zoo.temporary_patches.moe_utils").select_moe_backend()
    print(f"MoE backend {backend}, attention by {model.config._attn_implementation}", flush=True)
    return adamw_step(model, autocast=True)


def transformers_settings() -> Iterator[Setting]:
    """Eager ones first, since layers stay compiled. Eager, 16 rows need more than 80 GB."""
    for name, compiled, sizes in (("transformers", False, (4, 8)), ("transformers compiled", True, (8, 16))):
        for rows in sizes:  # FSDP2 cannot go on after half a step
            yield Setting(name, rows, functools.partial(with_transformers, compiled), survives_out_of_memory=False)


def megatron_settings() -> Iterator[Setting]:
    """On one GPU, all-gather copies the tokens less often. 16 rows may just miss 80 GB, unless SwiGLU is recomputed."""
    for dispatcher, products, sizes in (
        ("all-to-all", "cuBLAS", (8,)),
        ("all-gather", "cuBLAS", (16,)),
        ("all-to-all", "CUTLASS", (8,)),
        ("all-gather", "CUTLASS", (8, 16, 4)),
    ):
        prepare = functools.partial(with_megatron, dispatcher, products)
        yield from (Setting(f"Megatron-Core, {dispatcher}, {products}", rows, prepare) for rows in sizes)
    prepare = functools.partial(with_megatron, "all-gather", "CUTLASS", recomputed=True)
    yield Setting("Megatron-Core, all-gather, CUTLASS, SwiGLU recomputed", 16, prepare)


def unsloth_settings(name: str, targets: tuple[str, ...]) -> list[Setting]:
    return [Setting(name, rows, functools.partial(with_unsloth, targets), LORA_ROW_TOKENS) for rows in (4, 8, 16)]


PEERS = {
    "transformers": list(transformers_settings()),
    "megatron": list(megatron_settings()),
    "unsloth": unsloth_settings("Unsloth", ATTENTION + EXPERTS),
    "unsloth_attention": unsloth_settings("Unsloth on attention", ATTENTION),
}


def time_setting(setting: Setting) -> list[Timing]:
    step = setting.prepare()
    gc.collect()
    with cudnn_attention():
        return time_steps(setting.name, step, VOCABULARY, setting.rows, setting.length)


def time_settings(settings: Sequence[Setting]) -> Iterator[Timing]:
    """In another process, which is replaced after a failure: an error of CUDA's would fail all later calls."""
    pending, failures = list(settings), 0
    while pending and failures < MOST_FAILURES_IN_A_ROW:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            while pending:
                setting = pending.pop(0)
                try:
                    timings = process.submit(time_setting, setting).result()
                except Exception:
                    print(f"{setting.name}, {setting.rows} rows failed:\n{traceback.format_exc()}", flush=True)
                    failures += 1
                    break
                failures = 0
                yield from timings
                if not (timings or setting.survives_out_of_memory):
                    break


def main(peer: str, result: str) -> int:
    timings = []
    for timing in time_settings(PEERS[peer]):
        timings.append(timing)
        Path(result).write_text(json.dumps(timings))
    return 0 if timings else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 and sys.argv[1] in PEERS else __doc__)
