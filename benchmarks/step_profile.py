"""Where the GPU's time goes in one step of `shardline train`."""

import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from gpu_runs import Training, in_a_process, train, write_job

from shardline.training.steps import Steps

# By the kernels' names. The first that matches counts.
KINDS = {
    "Attention": r"cudnn|flash",
    "cuBLAS's products": r"nvjet|gemm|cutlass|splitK",
    "Triton's kernels in the layers": r"^_(forward|backward|weight_gradients|query_gradient|key_gradient|drop)$",
    "The loss": r"^_(normaliser_and_target|gradient)$",
    "The gradient's norm, and AdamW": r"^_update$|multi_tensor_apply|lpnorm",
    "Other kernels": r"",
}


def profile_training(config: Mapping[str, Any], steps: Sequence[Sequence[int]], **keys: object) -> tuple[Training, str]:
    """As `time_training`, with a table for the last step, whose own time is then too long."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = write_job(Path(folder), config, steps, **keys)
        return in_a_process(_train_with_a_profile, Path(folder), arguments, len(steps))


def _train_with_a_profile(folder: Path, arguments: Sequence[str], step: int) -> tuple[Training, str]:
    learn, milliseconds = Steps._learn, defaultdict[str, float](float)

    def profiled(steps: Steps, done: int, *others: Any) -> Any:
        if done + 1 != step:
            return learn(steps, done, *others)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            started = time.perf_counter()
            result = learn(steps, done, *others)
            torch.cuda.synchronize()
            whole = (time.perf_counter() - started) * 1000
        for kernel in profile.key_averages():
            kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, kernel.key))
            milliseconds[kind] += kernel.device_time_total / 1000
        milliseconds["Idle"] = whole - sum(milliseconds.values())
        return result

    Steps._learn = profiled  # type: ignore[method-assign, assignment]
    training, whole = train(folder, arguments), sum(milliseconds.values())
    rows = (f"| {kind} | {milliseconds[kind]:.0f} | {milliseconds[kind] / whole:.1%} |" for kind in (*KINDS, "Idle"))
    return training, "\n".join(["| In one step | ms | Share |", "|---|---|---|", *rows])
