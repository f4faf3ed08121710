"""What the peers on one GPU share: their models, their steps and the timing."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.jobs import job

Step = Callable[[Tensor], Tensor]  # from a step's tokens, by micro-batch, to the loss of the last of those
Timing = tuple[str, list[float], int]  # the setting, each step's seconds, and the peak bytes


def join_alone() -> None:
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)


def cudnn_attention() -> AbstractContextManager[object]:
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    return sdpa_kernel(backends, set_priority=True)


def random_model(config: Mapping[str, Any], dtype: torch.dtype, **options: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        described = AutoConfig.for_model(**config, use_cache=False)
        return AutoModelForCausalLM.from_config(described, dtype=dtype, **options).train()


def fsdp_model(config: Mapping[str, Any], **options: str) -> Any:
    """It computes in bf16, and keeps fp32 master weights."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, policy = random_model(config, torch.float32, **options), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for part in (*model.model.layers, model):
        fully_shard(part, mp_policy=policy, reshard_after_forward=False)
    return model


def adamw_step(model: Any, autocast: bool = False, announce: Callable[[bool], None] = lambda last: None) -> Step:
    """`announce` hears before each micro-batch whether it is the step's last."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, job.LEARNING_RATE, weight_decay=0.0, fused=True)

    def step(batches: Tensor) -> Tensor:
        optimizer.zero_grad()
        for number, ids in enumerate(batches, 1):
            announce(number == len(batches))
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                loss: Tensor = model(input_ids=ids, labels=ids).loss
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        return loss.detach()

    return step


def time_steps(name: str, step: Step, vocabulary: int, rows: int, length: int) -> list[Timing]:
    """One timing, or none if memory runs out."""
    name, seconds = f"{name}, {rows} rows", []
    torch.cuda.reset_peak_memory_stats()
    for _ in range(job.BRIEF_STEPS):
        batches = torch.randint(vocabulary, (job.STEP_ROWS // rows, rows, length), device="cuda")
        torch.cuda.synchronize()
        started = time.perf_counter()
        try:
            loss = step(batches)
        except torch.OutOfMemoryError:
            print(f"{name}: out of memory", flush=True)
            return []
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    peak_bytes, times = torch.cuda.max_memory_allocated(), " ".join(f"{each:.3f}" for each in seconds)
    print(f"{name}: {times} s, {peak_bytes / 2**30:.1f} GiB, loss {loss.item():.2f}", flush=True)
    if not loss.isfinite():
        raise FloatingPointError("The loss is not finite, so the times are not those of training.")
    return [(name, seconds, peak_bytes)]
