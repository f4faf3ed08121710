"""Trains a job with one peer, as the one rank of its node: `python benchmarks node_peers NAME JOB_JSON RESULT.json`.

Every peer runs transformers' layers without recomputation, clips, and takes fused AdamW steps.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from harness.jobs.node_job import LEARNING_RATE, LORA_RANK, Job

Step = Callable[[Tensor], None]  # takes all rows of a step


class Stage(nn.Module):
    """One of two stages of a transformers Llama, each with half of the layers."""

    def __init__(self, model: Any, index: int) -> None:
        super().__init__()
        inner, half = model.model, len(model.model.layers) // 2
        self.embedding = inner.embed_tokens if index == 0 else nn.Identity()
        self.layers = inner.layers[:half] if index == 0 else inner.layers[half:]
        self.head = nn.Identity() if index == 0 else nn.Sequential(inner.norm, model.lm_head)
        self.rotary = inner.rotary_emb

    def forward(self, inputs: Tensor) -> Any:
        hidden = self.embedding(inputs)
        angles = self.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=angles)
        return self.head(hidden)


def next_token_loss(logits: Tensor, ids: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten())


def make_model(job: Job) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device("cuda" if job.on_gpu else "cpu"):
        config = AutoConfig.for_model(**job.config, use_cache=False)
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, job.dtype)).train()
    if not job.lora:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear"))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0.0, fused=True)


def deepspeed_engine(job: Job, model: nn.Module, own_rows: int, zero: dict[str, int]) -> Any:
    import deepspeed

    rows = job.peer_micro_batch_rows or own_rows
    config = {
        "zero_optimization": zero,
        "bf16": {"enabled": job.dtype == "bfloat16"},
        "fp16": {"enabled": job.dtype == "float16"},
        "gradient_clipping": 1.0,
        "gradient_accumulation_steps": own_rows // rows,
        "train_micro_batch_size_per_gpu": rows,
        "steps_per_print": job.steps + 1,
    }
    return deepspeed.initialize(model=model, optimizer=make_optimizer(model), config=config)[0]


def zero3(job: Job) -> Step:
    from deepspeed.utils import set_z3_leaf_modules

    ranks, model = dist.get_world_size(), make_model(job)
    if job.experts:  # as LLaMA-Factory does: ranks may choose different experts, but must gather the same
        set_z3_leaf_modules(model, ["Qwen3MoeSparseMoeBlock"])
    engine = deepspeed_engine(job, model, job.rows_per_step // ranks, {"stage": 3, **job.zero3_settings})

    def step(rows: Tensor) -> None:
        for ids in rows.chunk(ranks)[dist.get_rank()].split(engine.train_micro_batch_size_per_gpu()):
            engine.backward(engine(input_ids=ids, labels=ids).loss)
            engine.step()

    return step


def deepspeed_pipeline(job: Job) -> Step:
    import deepspeed

    deepspeed.init_distributed(dist.get_backend())
    model = make_model(job)
    stages = [Stage(model, 0), Stage(model, 1)]
    module = deepspeed.PipelineModule(stages, num_stages=2, loss_fn=next_token_loss, partition_method="uniform")
    engine = deepspeed_engine(job, module, job.rows_per_step, {"stage": 0})

    def step(rows: Tensor) -> None:
        engine.train_batch((ids, ids) for ids in rows.split(engine.train_micro_batch_size_per_gpu()))

    return step


def torch_1f1b(job: Job) -> Step:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    index = dist.get_rank()
    module = Stage(make_model(job), index)
    parameters, optimizer = list(module.parameters()), make_optimizer(module)
    micro_batches = job.rows_per_step // (job.peer_micro_batch_rows or job.rows_per_step)
    schedule = Schedule1F1B(PipelineStage(module, index, 2, parameters[0].device), micro_batches, next_token_loss)

    def step(rows: Tensor) -> None:
        if index == 0:
            schedule.step(rows)
        else:
            schedule.step(target=rows, return_outputs=False)
        squares = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None]).square()
        dist.all_reduce(squares)
        nn.utils.clip_grads_with_norm_(parameters, 1.0, squares.sqrt())
        optimizer.step()
        optimizer.zero_grad()

    return step


PEERS: dict[str, Callable[[Job], Step]] = {
    "zero3": zero3,
    "deepspeed-pipeline": deepspeed_pipeline,
    "torch-1f1b": torch_1f1b,
}


def join_nodes(job: Job) -> None:
    os.environ.update(RANK=os.environ["NODE_RANK"], WORLD_SIZE=os.environ["NNODES"], LOCAL_RANK="0")
    dist.init_process_group("nccl" if job.on_gpu else "gloo")


def main(name: str, job_json: str, result: str) -> None:
    """As in Shardline's log, a step's time runs from the end of the one before."""
    job = Job(**json.loads(job_json))
    join_nodes(job)
    step = PEERS[name](job)
    seconds, clock = [], time.perf_counter()
    for number, rows in enumerate(torch.from_numpy(job.tokens()).to("cuda" if job.on_gpu else "cpu"), 1):
        step(rows)
        if job.on_gpu:
            torch.cuda.synchronize()
        previous, clock = clock, time.perf_counter()
        seconds.append(clock - previous)
        print(f"Step {number}/{job.steps}", flush=True)
    if dist.get_rank() == 0:
        Path(result).write_text(json.dumps(seconds))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
