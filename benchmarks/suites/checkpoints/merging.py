"""How much of an adapter `shardline export` keeps in bf16, beside PEFT and rounding to nearest, and how long it takes.

python benchmarks merging accuracy           SmolLM2-135M-Instruct; about 10 minutes on 2 cores
python benchmarks merging time BASELINE      beside the `shardline` package in that folder, such as release 0.8.0

`accuracy` trains in fp32 in batches of 4, on 16 rows or, in the long run, 64. All models are scored in fp32 on those
rows, and KL is taken at the answers' tokens. Rounding the fp32 sum to nearest gives PEFT's figures.

`time` exports 8 layers of Llama-3-8B's shape with a vocabulary of 32,000, and small updates on every linear module.
Times are medians of 3 rounds, including Python's start and syncing. Much higher ranks cost more, because the update is
computed in fp64 to be independent of layout and device. Release 0.8.0 is commit 84572cf.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from harness.jobs import job

TARGET_KEPT = (0.97, 1.03)
TARGET_LONG_KL = 1.1  # times that of rounding to nearest
TARGET_TIME = 1.5  # times the baseline's

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You keep the farm's records."
SHORT_RUNS = [(5e-6, 12, 16), (1e-4, 12, 16)]  # the rate, the steps and the rows
LONG_RUN = (1e-3, 160, 64)
TIMED_MODEL: dict[str, Any] = job.CONFIG | {"vocab_size": 32000}  # 4 GB, of which 87% are adapted
TIMED_RANKS, ROUNDS = (8, 64), 3


def shardline(*arguments: object, package: str | None = None) -> float:
    """The seconds that it took."""
    environment = os.environ | ({"PYTHONPATH": package} if package else {})
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "shardline", *map(str, arguments)], stdout=sys.stderr, env=environment, check=True
    )
    return time.perf_counter() - started


def conversations(count: int) -> list[list[dict[str, str]]]:
    people = ["baker", "gardener", "beekeeper", "miller", "apprentice", "neighbour", "shepherd", "carter"]
    things = ["honey jars", "pear trees", "flour", "wooden crates", "flower pots", "wool", "cart", "seed trays"]
    places = ["in the cellar", "behind the shed", "by the well", "at the fence"]
    times = ["before dawn", "after the rain", "every third day", "in late autumn"]
    chance, found = random.Random(0), []
    for person, thing in chance.sample(list(itertools.product(people, things)), count):
        answer = f"The {person} checks the {thing} {chance.choice(places)}, {chance.choice(times)}."
        texts = {"system": SYSTEM, "user": f"When does the {person} check the {thing}?", "assistant": answer}
        found.append([{"role": role, "content": text} for role, text in texts.items()])
    return found


@torch.no_grad()
def answers(model: Any, rows: list[list[dict[str, str]]]) -> tuple[Tensor, float]:
    """The log-probabilities at the answers' tokens, and their loss. It runs in fp32, to show the weights alone."""
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model, logits, labels = model.float().eval(), [], []
    for row in rows:
        prompt = tokenizer.apply_chat_template(row[:-1], add_generation_prompt=True)["input_ids"]
        answer = tokenizer(row[-1]["content"] + tokenizer.eos_token)["input_ids"]
        logits.append(model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0])
        labels += answer
    found = torch.cat(logits).double().log_softmax(-1)
    return found, F.nll_loss(found, torch.tensor(labels)).item()


def load(name: str | Path, dtype: torch.dtype) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def compare(folder: Path, rate: float, steps: int, count: int) -> dict[str, tuple[float, float]]:
    """For each way to merge: its share of the adapter's fall in loss, and its KL divergence from the adapter."""
    rows, adapter = conversations(count), folder / "adapter"
    (folder / "rows.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    keys = {"dataset": folder / "rows.jsonl", "learning_rate": rate, "max_steps": steps, "global_batch_size": 4}
    keys |= {"model_name_or_path": MODEL, "output_dir": adapter, "save_strategy": "no"}
    shardline("train", *(f"{key}={value}" for key, value in keys.items()))
    shardline(
        "export", f"model_name_or_path={MODEL}", f"adapter_name_or_path={adapter}", f"export_dir={folder / 'out'}"
    )

    def adapted(dtype: torch.dtype) -> Any:
        return PeftModel.from_pretrained(load(MODEL, dtype), adapter)

    before, (exact, after) = answers(load(MODEL, torch.float32), rows)[1], answers(adapted(torch.float32), rows)
    found = {}
    for name, model in {
        "Shardline": load(folder / "out", torch.bfloat16),
        "nearest": adapted(torch.float32).merge_and_unload(),
        "PEFT": adapted(torch.bfloat16).merge_and_unload(),
    }.items():
        for parameter in model.parameters():  # and not RoPE's buffers
            parameter.data = parameter.data.bfloat16()
        own, loss = answers(model, rows)
        found[name] = (before - loss) / (before - after), (exact.exp() * (exact - own)).sum(-1).mean().item()
    return found


def accuracy() -> bool:
    met = True
    print("| Rate | Steps | Shardline: kept, KL | To nearest | PEFT in bf16 |\n|---|---|---|---|---|")
    for run in [*SHORT_RUNS, LONG_RUN]:
        with tempfile.TemporaryDirectory() as folder:
            found = compare(Path(folder), *run)
        print(f"| {run[0]:g} | {run[1]} |", *(f"{kept:.1%}, {kl:.1e} |" for kept, kl in found.values()), flush=True)
        (kept, kl), nearest_kl = found["Shardline"], found["nearest"][1]
        met &= TARGET_KEPT[0] <= kept <= TARGET_KEPT[1] and kl < nearest_kl * (TARGET_LONG_KL if run == LONG_RUN else 1)
    return met


def write_timed_files(folder: Path) -> None:
    """Updates of about 1e-5, so that most elements take the slower, stochastic way."""
    model: Any = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TIMED_MODEL), dtype=torch.bfloat16)
    model.save_pretrained(folder / "model", max_shard_size="2GB")
    for rank in TIMED_RANKS:
        adapted: Any = get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=1e-3 / rank**0.5)
        adapted.save_pretrained(folder / f"rank-{rank}", save_embedding_layers=False)
        model = adapted.unload()


def timing(baseline: str) -> bool:
    met = True
    print(f"{os.cpu_count()} cores, median of {ROUNDS} rounds")
    print("| Rank | Seconds | The baseline's | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        write_timed_files(folder := Path(temporary))
        for rank in TIMED_RANKS:
            keys = [f"model_name_or_path={folder / 'model'}", f"adapter_name_or_path={folder / f'rank-{rank}'}"]
            seconds: dict[str | None, list[float]] = {None: [], baseline: []}
            for package in [*seconds] * ROUNDS:
                seconds[package].append(shardline("export", *keys, f"export_dir={folder / 'out'}", package=package))
                shutil.rmtree(folder / "out")
            ours, theirs = map(statistics.median, seconds.values())
            print(f"| {rank} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)
            met &= ours <= TARGET_TIME * theirs
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    measures = parser.add_subparsers(dest="measure", required=True)
    measures.add_parser("accuracy")
    measures.add_parser("time").add_argument("baseline")
    options = parser.parse_args()
    met = accuracy() if options.measure == "accuracy" else timing(options.baseline)
    print("met" if met else "MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
