"""Runs `shardline train` and its peers on one GPU, each in a process of its own."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from shardline.cli.main import main
from shardline.models.architecture import Architecture
from shardline.models.random_weights import random_piece
from shardline.parallel.shards import Piece
from shardline.training import loop
from shardline.training.engine import loading

from harness.commands import RUN

Result = TypeVar("Result")

# Every contender gets the allocator setting that Shardline gives itself.
ENVIRONMENT = {"NPROC_PER_NODE": "1", "NCCL_SOCKET_IFNAME": "lo", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}

_forking = multiprocessing.get_context("forkserver")  # which spares each run the imports
# Not transformers: it may import torchao or bitsandbytes, which start CUDA before the fork.
_forking.set_forkserver_preload(["shardline.cli.train", "torch._dynamo"])


class Training(NamedTuple):
    seconds: list[float]  # the trainer's own log: from the end of one step to the end of the next
    peak_bytes: int
    plan: dict[str, Any]


def describe_gpu() -> str:
    if not torch.cuda.device_count():
        raise SystemExit("This benchmark needs a GPU with 80 GB.")
    return f"{in_a_process(torch.cuda.get_device_name)}, torch {torch.__version__}"


def in_a_process(function: Callable[..., Result], *arguments: object) -> Result:
    """What it prints goes to the standard error."""
    with ProcessPoolExecutor(1, _forking, _prepare_process) as process:
        return process.submit(function, *arguments).result()


def run_peer(script: str, *arguments: object) -> Any:
    """The JSON that the script writes to its last argument."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [*RUN, script, *map(str, arguments), result]
        subprocess.run(list(map(str, command)), env=os.environ | ENVIRONMENT, stdout=sys.stderr, check=True)
        return json.loads(result.read_text())


def write_job(folder: Path, config: Mapping[str, Any], steps: Sequence[Sequence[int]], **keys: object) -> list[str]:
    """The arguments that train random weights on random rows, with the given lengths in each step."""
    random = np.random.default_rng(0)
    rows = (random.integers(config["vocab_size"], size=length).tolist() for step in steps for length in step)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    (folder / "config.json").write_text(json.dumps(config))
    common = {
        "model_name_or_path": folder,
        "train_from_scratch": True,
        "dataset": folder / "rows.jsonl",
        "output_dir": folder / "out",
        "bf16": True,
        "disable_shuffling": True,
        "global_batch_size": len(steps[0]),
        "max_steps": len(steps),
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
    }
    return [f"{key}={value}" for key, value in (common | keys).items()]


def drawn_on_the_gpu(architecture: Architecture, seed: int, piece: Piece) -> torch.Tensor:
    if len(piece.shape) == 1:
        return random_piece(architecture, seed, piece)
    return torch.empty(piece.shape, device="cuda").normal_(std=architecture.initial_deviation)


def train(folder: Path, arguments: Sequence[str], draw: Callable[..., torch.Tensor] = drawn_on_the_gpu) -> Training:
    """Call it `in_a_process`. It takes short cuts before the first step and after the last, where nothing is timed."""
    loading.random_piece, loop.export = draw, lambda *_: None  # type: ignore[attr-defined]
    os.environ["SHARDLINE_CACHE"] = str(folder / "cache")
    main(["train", *arguments])
    state = json.loads((folder / "out" / "trainer_state.json").read_text())
    steps = state["log_history"][:-1]
    if any("skipped_steps" in step for step in steps):
        raise RuntimeError("A step was skipped, so its time lacks the update.")
    return Training([step["step_seconds"] for step in steps], steps[-1]["peak_gpu_bytes"], state["plan"])


def time_training(config: Mapping[str, Any], steps: Sequence[Sequence[int]], **keys: object) -> Training:
    with tempfile.TemporaryDirectory() as folder:
        return in_a_process(train, Path(folder), write_job(Path(folder), config, steps, **keys))


def _prepare_process() -> None:
    os.environ.update(ENVIRONMENT)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
