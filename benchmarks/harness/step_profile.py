"""Where the GPU's time goes in one step of a model with RoPE."""

import contextlib
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardline.training.steps import Steps

from harness.gpu_runs import Training, in_a_process, train, write_job

# By the kernels' names. The first that matches counts.
KINDS = {
    "Attention": r"cudnn|flash",
    "cuBLAS's matmuls": r"nvjet|gemm|cutlass|splitK",
    "The experts' matmuls": r"^_grouped_matmul$",
    "The experts' weight gradients": r"^_grouped_products$",
    "The experts' SwiGLU": r"^_weighted(_back)?$",
    "Routing, sorting and combining": r"^_(choose|choose_back|count|place|list_tiles|combine)$",
    "Norms, rotation and SwiGLU": r"^_(forward|backward)$",
    "Casts to FP8, with SwiGLU": r"^_cast$",
    "Transposes for FP8": r"^_(transpose|share_shifts)$",
    "The delta rule": r"^_(prepare|scan|scan_back|within|across|back_to_controls)$",
    "DeltaNet's convolution, and output gates": r"^_(convolve|convolve_back|gate|back_through_gate)$",
    "LoRA's kernels": r"^_(narrow|widen|weight_gradients|drop)$",
    "The loss": r"^_(normaliser_and_target|gradient)$",
    "The gradient's norm, and AdamW": r"^_update$|multi_tensor_apply|lpnorm",
    "Merging segments' attention": r"^_(merge|accumulate)$",
    "Copies": r"^_pad$|CatArray|Memcpy DtoD",
    "Other kernels": r"",
}


def profile_training(config: Mapping[str, Any], steps: Sequence[Sequence[int]], **keys: object) -> tuple[Training, str]:
    """As `time_training`, with a table for the last step, whose own time is then too long."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = write_job(Path(folder), config, steps, **keys)
        return in_a_process(_train_with_a_profile, Path(folder), arguments, len(steps))


def _train_with_a_profile(folder: Path, arguments: Sequence[str], step: int) -> tuple[Training, str]:
    learn, tables = Steps._learn, list[str]()

    def learn_and_profile(steps: Steps, done: int, *others: Any) -> Any:
        with profiled(tables) if done + 1 == step else contextlib.nullcontext():
            return learn(steps, done, *others)

    Steps._learn = learn_and_profile  # type: ignore[method-assign, assignment]
    return train(folder, arguments), tables[0]


@contextlib.contextmanager
def profiled(tables: list[str]) -> Iterator[None]:
    """Adds a table of the block's time on the GPU."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        started = time.perf_counter()
        yield
        torch.cuda.synchronize()
        whole = (time.perf_counter() - started) * 1000
    milliseconds = dict.fromkeys(KINDS, 0.0)
    for kernel in profile.key_averages():
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, kernel.key))
        milliseconds[kind] += kernel.device_time_total / 1000
    milliseconds["Idle"] = whole - sum(milliseconds.values())
    rows = (f"| {kind} | {own:.0f} | {own / whole:.1%} |" for kind, own in milliseconds.items() if own)
    tables.append("\n".join(["| In one step | ms | Share |", "|---|---|---|", *rows]))


def kernel_milliseconds(run: Callable[[], object], repeats: int = 50) -> float:
    """The mean time of a call's kernels. The gaps between them are the host's, and a long step hides those."""
    run()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            run()
        torch.cuda.synchronize()
    return float(sum(kernel.device_time_total for kernel in profile.key_averages()) / 1000 / repeats)
