"""Times a peer on the hybrid job: `python benchmarks hybrid_peer transformers|unsloth RESULT.json`.

Both use fla, and causal-conv1d if it is installed. Nothing is recomputed.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from baselines.peer_steps import Timing, adamw_step, cudnn_attention, fsdp_model, join_alone, random_model, time_steps
from baselines.unsloth_setup import adapted, import_unsloth, load_base
from harness.jobs import job
from harness.jobs.hybrid_job import CONFIG, LORA_CONFIG, LORA_RANK, LORA_ROW_TOKENS

VOCABULARY = CONFIG["vocab_size"]
LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "out_proj"]
LORA_TARGETS += [f"in_proj_{name}" for name in ("qkv", "z", "b", "a")]


def with_fsdp() -> Iterator[Timing]:
    """Full training, with fp32 master weights and cuDNN's attention."""
    from transformers.integrations import hub_kernels

    # Compiled by torch 2.11, transformers believes that it is being exported, and drops fla for its slow reference.
    hub_kernels.is_torchdynamo_exporting = lambda: False  # type: ignore[attr-defined]
    join_alone()
    model = fsdp_model(CONFIG)
    with cudnn_attention():
        for name, sizes in {"transformers": (2, 4), "transformers compiled": (4, 8)}.items():
            for rows in sizes:
                yield from time_steps(name, adamw_step(model), VOCABULARY, rows, job.ROW_TOKENS)
            for layer in model.model.layers:
                layer.compile(dynamic=False)
    dist.destroy_process_group()


def with_unsloth() -> Iterator[Timing]:
    import_unsloth()
    with tempfile.TemporaryDirectory() as folder:
        random_model(LORA_CONFIG, torch.bfloat16).save_pretrained(folder)
        model = adapted(load_base(folder, VOCABULARY, LORA_ROW_TOKENS), LORA_RANK, LORA_TARGETS)
    for rows in (4, 8):
        yield from time_steps("Unsloth", adamw_step(model, autocast=True), VOCABULARY, rows, LORA_ROW_TOKENS)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(list({"transformers": with_fsdp, "unsloth": with_unsloth}[sys.argv[1]]())))
