"""Times transformers with PEFT in several settings: `python benchmarks lora_peer KIND ROWS.jsonl RESULT.json`.

The model is bf16 and the adapter fp32 under autocast, as LLaMA-Factory has them. Nothing is recomputed. Rows are padded
on the right to a multiple of 8 and get no mask, which causal attention does not need and flash attention cannot take.
"""

import gc
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness import job

CONFIG: dict[str, Any] = job.CONFIG | {"num_hidden_layers": 32}
RANK = 8
BATCH = 16
LEARNING_RATE = 1e-4
PLAIN = "PEFT, 1 row"
EQUAL_BATCHES = (4, 8)
MIXED_BATCHES = (4, 8)

Loss = Callable[[Tensor, Tensor], Tensor]


def peft_model() -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG, use_cache=False), dtype=torch.bfloat16)
    return get_peft_model(model, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")).train()


def compiled_loss(model: Any, dynamic: bool) -> Loss:
    """Each layer is compiled, and so is the head with its loss."""
    inner = model.get_base_model()
    for layer in inner.model.layers:
        layer.compile(dynamic=dynamic)

    @torch.compile(dynamic=dynamic)
    def head_loss(hidden: Tensor, following: Tensor) -> Tensor:
        return F.cross_entropy(inner.lm_head(hidden).float().flatten(0, 1), following.flatten(), reduction="sum")

    return lambda ids, labels: head_loss(inner.model(ids).last_hidden_state, F.pad(labels[:, 1:], (0, 1), value=-100))


def time_steps(model: Any, loss: Loss, rows: list[Tensor], size: int, by_length: bool) -> dict[str, list[float]]:
    """Empty if memory runs out. `by_length` sorts a step's rows, which leaves less padding."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0.0, fused=True)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for first in range(0, len(rows), BATCH):
        step = sorted(rows[first : first + BATCH], key=len) if by_length else rows[first : first + BATCH]
        batches = [_padded(step[start : start + size]) for start in range(0, BATCH, size)]
        torch.cuda.synchronize()
        started = time.perf_counter()
        optimizer.zero_grad()
        try:
            for ids, labels in batches:
                with torch.autocast("cuda", torch.bfloat16):
                    total = loss(ids, labels)
                (total / sum(map(len, step))).backward()
        except torch.OutOfMemoryError:
            return {}
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return {"seconds": seconds, "peak_bytes": [torch.cuda.max_memory_allocated()]}


def _padded(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    labels = F.pad(labels, (0, -labels.shape[1] % 8), value=-100).cuda()
    return labels.clamp(min=0), labels


def on_equal_rows(model: Any, rows: list[Tensor]) -> dict[str, dict[str, list[float]]]:
    """Shapes repeat, so each gets a build of its own, and cuDNN's attention."""
    loss = compiled_loss(model, dynamic=False)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return {f"PEFT compiled, {size} rows": time_steps(model, loss, rows, size, False) for size in EQUAL_BATCHES}


def on_mixed_rows(model: Any, rows: list[Tensor]) -> dict[str, dict[str, list[float]]]:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would build a plan for every new length
        own_loss: Loss = lambda ids, labels: model(ids, labels=labels, num_items_in_batch=1).loss  # noqa: E731
        results = {PLAIN: time_steps(model, own_loss, rows, 1, by_length=False)}
        loss = compiled_loss(model, dynamic=True)
        for size in MIXED_BATCHES:
            results[f"PEFT compiled, {size} rows sorted by length"] = time_steps(model, loss, rows, size, True)
    return results


def main(kind: str, rows_file: str, result: str) -> None:
    rows = [torch.tensor(json.loads(line)["input_ids"]) for line in Path(rows_file).read_text().splitlines()]
    Path(result).write_text(json.dumps({"equal": on_equal_rows, "mixed": on_mixed_rows}[kind](peft_model(), rows)))


if __name__ == "__main__":
    main(*sys.argv[1:])
