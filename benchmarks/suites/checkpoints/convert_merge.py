"""Times `shardline convert` and `merge` on a 14 GB model beside a plain copy, and checks the targets.

python benchmarks convert_merge [--format safetensors|bin] [--rounds N] [FOLDER]     needs 43 GB in FOLDER

The model is bf16 in four files. Times run from a cold page cache until the result is synced, including Python's start.
They are medians of 3 rounds, but `verify` runs once. Peak memory includes mapped files. The figures in
docs/performance.md are from a machine with 23 GB of RAM and ext4.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

TARGET_TIMES_A_COPY = 2
TARGET_PRIVATE_BYTES = 3 * 10**9

# Baichuan-7B's shape: 7.0 billion weights, with a fused QKV that every TP rank takes three slices of.
HIDDEN, MLP, LAYERS, VOCABULARY = 4096, 11008, 32, 64000
CONFIG = {
    "model_type": "baichuan",
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
}
LAYER_SHAPES = {
    "input_layernorm": (HIDDEN,),
    "self_attn.W_pack": (3 * HIDDEN, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (MLP, HIDDEN),
    "mlp.up_proj": (MLP, HIDDEN),
    "mlp.down_proj": (HIDDEN, MLP),
}
FILES = 4
SHARDLINE = [sys.executable, "-m", "shardline"]


class Measure(NamedTuple):
    seconds: float
    peak_bytes: int


def write_model(folder: Path, file_format: str) -> None:
    """With the libraries' own writers."""
    import torch
    from safetensors.torch import save_file

    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": (VOCABULARY, HIDDEN)}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in LAYER_SHAPES.items()}
    shapes |= {"model.norm": (HIDDEN,), "lm_head": (VOCABULARY, HIDDEN)}
    stem = "model" if file_format == "safetensors" else "pytorch_model"
    folder.mkdir()
    weight_map: dict[str, str] = {}
    for number in range(FILES):
        modules = list(shapes)[number * len(shapes) // FILES : (number + 1) * len(shapes) // FILES]
        tensors = {f"{name}.weight": torch.rand(shapes[name]).sub_(0.5).div_(16).bfloat16() for name in modules}
        path = folder / f"{stem}-{number + 1:05}-of-{FILES:05}.{file_format}"
        (save_file if file_format == "safetensors" else torch.save)(tensors, path)
        weight_map |= dict.fromkeys(tensors, path.name)
    (folder / f"{stem}.{file_format}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG))


def measure(command: list[str], source: Path) -> Measure:
    """From a cold page cache until the result is on disk. The peak is of resident memory, so it bounds the private."""
    os.sync()
    for path in source.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    os.sync()
    return Measure(time.perf_counter() - started, usage.ru_maxrss * 1024)


def run_rounds(folder: Path, rounds: int) -> dict[str, list[Measure]]:
    model, shards, result = folder / "model", folder / "shards", folder / "result"
    measures = defaultdict(list)
    for _ in range(rounds):
        for path in (shards, result):
            shutil.rmtree(path, ignore_errors=True)
        measures["copy"].append(measure(["cp", "-r", "--reflink=never", str(model), str(result)], model))
        shutil.rmtree(result)
        convert = [*SHARDLINE, "convert", str(model), str(shards), "--tp", "8", "--pp", "4"]
        measures["convert"].append(measure(convert, model))
        measures["merge"].append(measure([*SHARDLINE, "merge", str(shards), str(result)], shards))
    measures["verify"].append(measure([*SHARDLINE, "verify", str(model), str(result)], model))
    return measures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="default: the temporary folder")
    parser.add_argument("--format", choices=["safetensors", "bin"], default="safetensors")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        model = Path(temporary, "model")
        # In a process of its own: a child's peak memory starts from its parent's.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_model, (model, options.format))
        size = sum(path.stat().st_size for path in model.iterdir())
        measures = run_rounds(Path(temporary), options.rounds)

    print(f"{size / 1e9:.1f} GB as {options.format}, {os.cpu_count()} cores, median of {options.rounds} rounds")
    print("| | seconds | each round | times the copy | peak resident GB |\n|---|---|---|---|---|")
    copy_seconds, met = statistics.median(seconds for seconds, _ in measures["copy"]), True
    for name, found in measures.items():
        times, peaks = zip(*found, strict=True)
        seconds, rounds = statistics.median(times), ", ".join(f"{each:.1f}" for each in times)
        print(f"| {name} | {seconds:.1f} | {rounds} | {seconds / copy_seconds:.2f} | {max(peaks) / 1e9:.2f} |")
        if name in ("convert", "merge"):
            met &= seconds <= TARGET_TIMES_A_COPY * copy_seconds and max(peaks) < TARGET_PRIVATE_BYTES
    print(f"{'met' if met else 'MISSED'}: {TARGET_TIMES_A_COPY} times the copy, and {TARGET_PRIVATE_BYTES / 1e9:g} GB")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
