"""Times a peer on the job with experts: `python benchmarks moe_peer PEER RESULT.json`.

transformers        full training with grouped matrix products under FSDP2, eager and compiled
megatron            full training by Megatron-Core with Transformer Engine
unsloth             LoRA on attention and the routed experts
unsloth_attention   LoRA on attention alone

Routing is real, with no auxiliary loss. Nothing is recomputed unless a setting's name says so.
A setting that fails is left out of the result, which is written again after each.
"""

import functools
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baselines.megatron_setup import model_and_step, transformer_config
from baselines.peer_settings import Setting, write_timings
from baselines.peer_steps import Step, adamw_step, fsdp_model, join_alone
from baselines.unsloth_setup import adapted, random_base
from harness.jobs.moe_job import CONFIG, LORA_CONFIG, LORA_RANK, LORA_ROW_TOKENS

VOCABULARY = CONFIG["vocab_size"]
ATTENTION, EXPERTS = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")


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


@functools.cache
def _megatron() -> tuple[Any, Step]:
    from megatron.core import utils
    from megatron.core.transformer.moe import moe_utils

    # The all-gather dispatcher counts its tokens in a tensor on the CPU, which a Triton kernel cannot take.
    permute = moe_utils.fused_permute
    moe_utils.fused_permute = lambda tokens, routes, num_out_tokens: permute(tokens, routes, int(num_out_tokens))
    config = transformer_config(
        CONFIG,
        num_moe_experts=CONFIG["num_experts"],
        moe_router_topk=CONFIG["num_experts_per_tok"],
        moe_ffn_hidden_size=CONFIG["moe_intermediate_size"],
        moe_router_load_balancing_type="none",
        moe_router_dtype="fp32",
        # The first weights decide how evenly tokens are routed, so they are drawn as transformers draws them.
        output_layer_init_method=utils.init_method_normal(0.02),
        layernorm_epsilon=1e-6,
        qk_layernorm=True,
        moe_grouped_gemm=True,
        moe_permute_fusion=True,
        moe_router_fusion=True,
    )
    return model_and_step(
        config, VOCABULARY, num_experts=config.num_moe_experts, moe_grouped_gemm=True, qk_layernorm=True
    )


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
    os.environ["UNSLOTH_MOE_FUSED_ROUTER"] = "1"  # which is off unless asked for
    base = random_base(LORA_CONFIG | {"architectures": ["Qwen3MoeForCausalLM"]}, LORA_ROW_TOKENS)
    model = adapted(base, LORA_RANK, targets)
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


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in PEERS:
        sys.exit(__doc__)
    sys.exit(write_timings([PEERS[sys.argv[1]]], VOCABULARY, Path(sys.argv[2])))
