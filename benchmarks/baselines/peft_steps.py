"""Steps of transformers with PEFT on equal rows: the adapter is fp32 under autocast, as LLaMA-Factory has it."""

import gc
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.jobs.job import STEP_ROWS
from harness.jobs.lora_job import LEARNING_RATE

Loss = Callable[[Tensor, Tensor], Tensor]


def compiled_loss(model: Any) -> Loss:
    """Each layer is compiled, and so is the head with its loss."""
    inner = model.get_base_model()
    for layer in inner.model.layers:
        layer.compile(dynamic=False)

    @torch.compile(dynamic=False)
    def head_loss(hidden: Tensor, following: Tensor) -> Tensor:
        return F.cross_entropy(inner.lm_head(hidden).float().flatten(0, 1), following.flatten(), reduction="sum")

    return lambda ids, labels: head_loss(inner.model(ids).last_hidden_state, F.pad(labels[:, 1:], (0, 1), value=-100))


def time_steps(model: Any, loss: Loss, rows: list[Tensor], size: int) -> list[float]:
    """Empty if memory runs out."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0.0, fused=True)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for first in range(0, len(rows), STEP_ROWS):
        step = torch.stack(rows[first : first + STEP_ROWS]).cuda()
        torch.cuda.synchronize()
        started = time.perf_counter()
        optimizer.zero_grad()
        try:
            for ids in step.split(size):
                with torch.autocast("cuda", torch.bfloat16):
                    total = loss(ids, ids)
                (total / step.numel()).backward()
        except torch.OutOfMemoryError:
            return []
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return seconds
