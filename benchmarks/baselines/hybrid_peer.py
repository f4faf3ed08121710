"""Times a peer on the hybrid job: `python benchmarks hybrid_peer transformers|unsloth RESULT.json`.

Both use fla, and causal-conv1d if it is installed. Nothing is recomputed.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness import job
from harness.hybrid_job import CONFIG, LORA_CONFIG, LORA_RANK, LORA_ROW_TOKENS

Timing = tuple[str, list[float], int]  # the setting, each step's seconds, and the peak bytes
STEPS = job.WARM_UP_STEPS + 4
LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "out_proj"]
LORA_TARGETS += [f"in_proj_{name}" for name in ("qkv", "z", "b", "a")]


def random_model(config: dict[str, Any], dtype: torch.dtype) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, use_cache=False), dtype=dtype).train()


def time_steps(name: str, model: Any, loss: Callable[[Tensor], Tensor], rows: int, length: int) -> Iterator[Timing]:
    """Nothing if memory runs out."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, seconds = torch.optim.AdamW(trained, job.LEARNING_RATE, weight_decay=0.0, fused=True), []
    torch.cuda.reset_peak_memory_stats()
    for _ in range(STEPS):
        batches = torch.randint(CONFIG["vocab_size"], (job.STEP_ROWS // rows, rows, length), device="cuda")
        torch.cuda.synchronize()
        started = time.perf_counter()
        optimizer.zero_grad()
        try:
            for ids in batches:
                (loss(ids) / len(batches)).backward()
        except torch.OutOfMemoryError:
            return
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    print(f"{name}, {rows} rows:", *(f"{each:.3f}" for each in seconds), flush=True)
    yield f"{name}, {rows} rows", seconds, torch.cuda.max_memory_allocated()


def with_fsdp() -> Iterator[Timing]:
    """Full training, with fp32 master weights and cuDNN's attention."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from transformers.integrations import hub_kernels

    # Compiled by torch 2.11, transformers believes that it is being exported, and drops fla for its slow reference.
    hub_kernels.is_torchdynamo_exporting = lambda: False  # type: ignore[attr-defined]
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    model, policy = random_model(CONFIG, torch.float32), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for part in (*model.model.layers, model):
        fully_shard(part, mp_policy=policy, reshard_after_forward=False)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        for name, sizes in {"transformers": (2, 4), "transformers compiled": (4, 8)}.items():
            for rows in sizes:
                yield from time_steps(name, model, lambda ids: model(ids, labels=ids).loss, rows, job.ROW_TOKENS)
            for layer in model.model.layers:
                layer.compile(dynamic=False)
    dist.destroy_process_group()


def with_unsloth() -> Iterator[Timing]:
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
    from unsloth import FastLanguageModel  # before transformers, which it patches

    with tempfile.TemporaryDirectory() as folder:
        _save_model(folder)
        options = {"max_seq_length": LORA_ROW_TOKENS, "dtype": torch.bfloat16, "use_gradient_checkpointing": False}
        base, _ = FastLanguageModel.from_pretrained(folder, load_in_4bit=False, **options)
    lora = {"r": LORA_RANK, "lora_alpha": 2 * LORA_RANK, "target_modules": LORA_TARGETS}
    model = FastLanguageModel.get_peft_model(base, use_gradient_checkpointing=False, **lora).train()
    print(f"{sum(each.numel() for each in model.parameters() if each.requires_grad):,} weights train")

    def loss(ids: Tensor) -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            return model(input_ids=ids, labels=ids).loss

    for rows in (4, 8):
        yield from time_steps("Unsloth", model, loss, rows, LORA_ROW_TOKENS)


def _save_model(folder: str) -> None:
    """With a tokenizer, which Unsloth demands."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    random_model(LORA_CONFIG, torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"<{number}>": number for number in range(CONFIG["vocab_size"])}, "<0>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<1>", pad_token="<2>").save_pretrained(folder)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(list({"transformers": with_fsdp, "unsloth": with_unsloth}[sys.argv[1]]())))
