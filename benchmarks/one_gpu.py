"""Times `shardline train` beside its peers on one GPU, each in a process of its own, and checks the targets.

python benchmarks/one_gpu.py [CONTENDER]...     needs `pip install megatron-core deepspeed`
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import job
import numpy as np
import torch
from peers import PEERS

HERE = Path(__file__).resolve().parent
TARGET_TERAFLOPS = 570  # on an H100
TARGET_OVER_MEGATRON = 1.15


@dataclass(frozen=True)
class Figures:
    seconds: list[float]
    peak_bytes: int

    @property
    def rates(self) -> list[float]:
        return [job.STEP_TOKENS / seconds for seconds in self.seconds[job.WARM_UP_STEPS :]]

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    @property
    def teraflops(self) -> float:
        return self.rate * job.flops_per_token() / 1e12

    def __str__(self) -> str:
        spread = f"{min(self.rates):,.0f} to {max(self.rates):,.0f}"
        return f"{self.rate:,.0f} | {spread} | {self.teraflops:.0f} | {self.peak_bytes / 2**30:.1f}"


def run(command: list[str], folder: Path) -> None:
    """Every contender gets the allocator setting that Shardline gives itself."""
    environment = {
        **os.environ,
        "NPROC_PER_NODE": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "SHARDLINE_CACHE": str(folder / "cache"),
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    }
    subprocess.run([sys.executable, *command], env=environment, stdout=sys.stderr, check=True)


def time_training(folder: Path, own_keys: Mapping[str, object]) -> tuple[list[float], int]:
    """Each step's seconds and the peak bytes, for the folder's config.json and rows.jsonl.

    The times are the trainer's own log, which runs from the end of one step to the end of the next.
    """
    keys = {
        "model_name_or_path": folder,
        "train_from_scratch": True,
        "dataset": folder / "rows.jsonl",
        "output_dir": folder / "out",
        "bf16": True,
        "logging_steps": 1,
        "save_strategy": "no",
        **own_keys,
    }
    run([str(HERE.parent / "scripts" / "train.py"), *(f"{key}={value}" for key, value in keys.items())], folder)
    steps = json.loads((folder / "out" / "trainer_state.json").read_text())["log_history"][:-1]
    if any("skipped_steps" in step for step in steps):
        raise SystemExit("A step was skipped, so its time lacks the update.")
    return [step["step_seconds"] for step in steps], steps[-1]["peak_gpu_bytes"]


def time_shardline(folder: Path) -> Figures:
    (folder / "config.json").write_text(json.dumps(job.CONFIG))
    rows_per_step = job.ROWS_PER_MICRO_BATCH * job.MICRO_BATCHES
    rows = np.random.default_rng(0).integers(job.CONFIG["vocab_size"], size=(job.STEPS * rows_per_step, job.ROW_TOKENS))
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
    keys = {
        "stage": "pt",
        "finetuning_type": "full",
        "global_batch_size": rows_per_step,
        "micro_batch_tokens": job.ROWS_PER_MICRO_BATCH * job.ROW_TOKENS,
        "max_steps": job.STEPS,
        "learning_rate": job.LEARNING_RATE,
        "lr_scheduler_type": "constant",
    }
    return Figures(*time_training(folder, keys))


def time_peer(name: str, folder: Path) -> Figures:
    run([str(HERE / "peers.py"), name, str(folder / "result.json")], folder)
    return Figures(**json.loads((folder / "result.json").read_text()))


def check_targets(results: dict[str, Figures]) -> bool:
    ours = results["shardline"]
    checks = {f"{ours.teraflops:.0f} TFLOP/s, target {TARGET_TERAFLOPS}": ours.teraflops >= TARGET_TERAFLOPS}
    for name, theirs in results.items():
        if name.startswith("megatron"):
            ratio = ours.rate / theirs.rate
            checks[f"{ratio:.3f} times {name}, target {TARGET_OVER_MEGATRON}"] = ratio >= TARGET_OVER_MEGATRON
            checks[f"no more memory than {name}"] = ours.peak_bytes <= theirs.peak_bytes
    for description, met in checks.items():
        print(f"{'met' if met else 'MISSED'}: {description}")
    return all(checks.values())


def main(names: list[str]) -> int:
    if unknown := set(names) - {"shardline", *PEERS}:
        raise SystemExit(f"Unknown: {', '.join(unknown)}. The contenders are shardline, {', '.join(PEERS)}.")
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU with 80 GB.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, median of {job.TIMED_STEPS} steps")
    print("| | tokens/s | slowest to fastest step | TFLOP/s | peak GiB |\n|---|---|---|---|---|", flush=True)
    results = {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                results[name] = time_shardline(Path(folder)) if name == "shardline" else time_peer(name, Path(folder))
                print(f"| {name} | {results[name]} |", flush=True)
            except subprocess.CalledProcessError:
                print(f"| {name} | failed; see the standard error |", flush=True)
    targets_met = "shardline" not in results or check_targets(results)
    return 0 if targets_met and len(results) == len(names) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["shardline", *PEERS]))
