"""Times DeepSpeed ZeRO-3 with offload: `python benchmarks offload_peer KIND FOLDER RESULT.json`.

Layers are recomputed. `tuned` keeps its weights on the GPU and takes the loss in place, so that a step is one
micro-batch, whose gradients go to the host once. `usual` has the settings of LLaMA-Factory's offloading file, which
offloads the weights too, and transformers' own loss.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.capped import HostWatch, cap_the_gpu

STEPS = 8
LEARNING_RATE = 1e-5
LOSS_TOKENS = 1024
USUAL_STEPS = 4
USUAL_ROWS = 2  # of a micro-batch
DEEPSPEED: dict[str, Any] = {
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "overlap_comm": True,
        "contiguous_gradients": True,
        "reduce_bucket_size": 200_000_000,
    },
    "bf16": {"enabled": True},
    "gradient_clipping": 1.0,
}


class LossInPlace(torch.autograd.Function):
    """The mean cross-entropy. It overwrites the logits with their gradient."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        context.gradient, total = logits.data, logits.new_zeros((), dtype=torch.float32)
        for values, targets in zip(logits.data.split(LOSS_TOKENS), labels.split(LOSS_TOKENS), strict=True):
            with torch.enable_grad():
                leaf = values.float().requires_grad_()
                loss = F.cross_entropy(leaf, targets, reduction="sum") / len(labels)
            values.copy_(torch.autograd.grad(loss, leaf)[0])
            total += loss
        return total

    @staticmethod
    def backward(context: Any, loss_grad: Tensor) -> tuple[Tensor, None]:
        return vars(context).pop("gradient").mul_(loss_grad), None


def usual_settings(hidden: int) -> dict[str, Any]:
    """With the values that transformers puts for "auto"."""
    return {
        "offload_param": {"device": "cpu", "pin_memory": True},
        "overlap_comm": False,
        "reduce_bucket_size": hidden**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden**2),
        "stage3_param_persistence_threshold": 10 * hidden,
    }


def main(kind: str, folder: str, result: str) -> None:
    import deepspeed
    from deepspeed.ops.adam import DeepSpeedCPUAdam
    from transformers import AutoModelForCausalLM

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    watch = HostWatch()
    cap_the_gpu()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    rows = [json.loads(line)["input_ids"] for line in Path(folder, "rows.jsonl").read_text().splitlines()]
    ids = torch.tensor(rows, device="cuda")
    labels = F.pad(ids[:, 1:], (0, 1), value=-100).flatten()
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, use_cache=False).train()
    model.gradient_checkpointing_enable()
    optimizer = DeepSpeedCPUAdam(model.parameters(), LEARNING_RATE, weight_decay=0.0)
    size, steps, config = len(rows), STEPS, dict(DEEPSPEED)
    if kind == "usual":
        size, steps = USUAL_ROWS, USUAL_STEPS
        config["zero_optimization"] = config["zero_optimization"] | usual_settings(model.config.hidden_size)
    config |= {"train_micro_batch_size_per_gpu": size, "gradient_accumulation_steps": len(rows) // size}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def learn(batch: Tensor) -> Tensor:
        if kind == "usual":
            loss: Tensor = engine(batch, labels=batch, num_items_in_batch=batch.numel()).loss
        else:
            loss = LossInPlace.apply(engine(batch).logits.flatten(0, 1), labels)  # type: ignore[no-untyped-call]
        engine.backward(loss)
        engine.step()
        return loss.detach()

    seconds, losses = [], []
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        for _ in range(steps):
            started = time.perf_counter()
            losses.append(torch.stack(list(map(learn, ids.split(size)))).mean().item())
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
    Path(result).write_text(json.dumps(watch.figures(seconds, losses)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
