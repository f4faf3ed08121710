"""Times transformers with PEFT and bitsandbytes: `python benchmarks qlora_peer ROWS.jsonl RESULT.json`.

Qwen-14B's own code is not in transformers, so this is Qwen1.5-14B, which has the same shape. Layers are recomputed.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from baselines.peft_steps import Loss, compiled_loss, time_steps
from harness.capped import Figures, HostWatch, cap_the_gpu
from harness.jobs.example_jobs import shape
from harness.jobs.lora_job import RANK

CONFIG = shape("qwen2", 40, 5120, 13696, 152064, num_key_value_heads=40, use_cache=False)
PLAIN_ROWS, COMPILED_ROWS = 4, 8  # of a micro-batch


def quantised_model() -> Any:
    """What `from_pretrained` makes with LLaMA-Factory's `BitsAndBytesConfig`, without 28 GB of files."""
    from bitsandbytes.nn import Linear4bit, Params4bit
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG), dtype=torch.bfloat16)
    for name in [name for name, module in model.model.named_modules() if isinstance(module, torch.nn.Linear)]:
        plain = model.model.get_submodule(name)
        layer = Linear4bit(
            plain.in_features, plain.out_features, False, torch.bfloat16, quant_type="nf4", device="meta"
        )
        layer.weight = Params4bit(plain.weight.data, quant_type="nf4", module=layer).to(plain.weight.device)
        layer.bias = plain.bias
        model.model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return get_peft_model(model, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")).train()


def main(rows_file: str, result: str) -> None:
    rows = [torch.tensor(json.loads(line)["input_ids"]) for line in Path(rows_file).read_text().splitlines()]
    model, watch = quantised_model(), HostWatch()
    cap_the_gpu()

    def timed(loss: Loss, size: int) -> Figures | None:
        seconds = time_steps(model, loss, rows, size)
        return watch.figures(seconds, []) if seconds else None

    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        own_loss: Loss = lambda ids, labels: model(ids, labels=labels, num_items_in_batch=1).loss  # noqa: E731
        results = {f"PEFT, {PLAIN_ROWS} rows": timed(own_loss, PLAIN_ROWS)}
        results[f"PEFT compiled, {COMPILED_ROWS} rows"] = timed(compiled_loss(model), COMPILED_ROWS)
    Path(result).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
