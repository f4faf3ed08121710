"""Times DeepSpeed ZeRO-3 with its optimizer on the CPU: `python benchmarks/offload_peer.py JOB_FOLDER RESULT.json`.

Its weights stay on the GPU. Layers are recomputed and the loss works in place, so that a step is one micro-batch, and
its gradients go to the host only once.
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
from capped import HostWatch, cap_the_gpu
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

STEPS = 8
LEARNING_RATE = 1e-5
LOSS_TOKENS = 1024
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


def main(folder: str, result: str) -> None:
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
    config = DEEPSPEED | {"train_micro_batch_size_per_gpu": len(rows)}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    seconds, losses = [], []
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        for _ in range(STEPS):
            started = time.perf_counter()
            loss = LossInPlace.apply(engine(ids).logits.flatten(0, 1), labels)  # type: ignore[no-untyped-call]
            engine.backward(loss)
            engine.step()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
            losses.append(loss.item())
    Path(result).write_text(json.dumps(watch.figures(seconds, losses)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
