"""Times `shardline train` from the command to the end of its first step, with empty caches and then with full ones.

python benchmarks first_step     needs `pip install -e .`

Each is timed once. The time includes drawing 2.8 billion random weights on the CPU, the memory trial (which builds most
kernels), and transformers importing PEFT and bitsandbytes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.gpu_runs import ENVIRONMENT, describe_gpu, write_job
from harness.jobs import job
from harness.node_runs import report_checks

TARGET_SECONDS = 30


def first_step(folder: Path, arguments: list[str], output: Path) -> tuple[float, float]:
    """The seconds until it is logged, and its own."""
    caches = {name: str(folder / name) for name in ("SHARDLINE_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}
    command, log = [sys.executable, "-m", "shardline", "train", *arguments], output / "trainer_log.jsonl"
    started = time.perf_counter()
    with subprocess.Popen([*command, f"output_dir={output}"], env=os.environ | ENVIRONMENT | caches, stdout=2) as run:
        while not (log.exists() and "\n" in log.read_text()):
            if run.poll() is not None:
                raise SystemExit("The run ended before its first step.")
            time.sleep(0.05)
        seconds = time.perf_counter() - started
        run.terminate()
    return seconds, json.loads(log.read_text().splitlines()[0])["step_seconds"]


def main() -> int:
    print(f"{describe_gpu()}\n| Caches | Seconds, making the weights included | Of which the step |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder, steps = Path(name), [[job.ROW_TOKENS] * job.STEP_ROWS] * job.STEPS
        arguments = write_job(folder, job.CONFIG, steps, stage="pt", finetuning_type="full")
        for caches in ("empty", "full"):
            seconds, own = first_step(folder, arguments, folder / caches)
            print(f"| {caches} | {seconds:.1f} | {own:.1f} |", flush=True)
    return 0 if report_checks({f"{seconds:.1f} s, target {TARGET_SECONDS}": seconds <= TARGET_SECONDS}) else 1


if __name__ == "__main__":
    sys.exit(main())
