"""Times LoRA on Llama-3-8B's shape beside transformers with PEFT. It needs `pip install -e . peft`.

python benchmarks lora                              rows of 1,024 tokens, in large and in small micro-batches
python benchmarks lora DATASET TOKENIZER_FOLDER     rows as long as a real dataset's

Tokens are random and all labelled. On equal rows, rates cover 6 steps after 2 warm-up steps. The baseline has cuDNN
attention, fused AdamW, and `torch.compile` on each layer and on the head with its loss.

With a dataset, all trainers time the same 10 steps after 4 warm-up steps, rates leave out padding, and PEFT uses flash
attention. Compiled PEFT takes 4 rows at a time, sorted by length within the step, as it runs out of memory at 8. With
Qwen-1's tokenizer, the rows of LLaMA-Factory's glaive_toolcall_en_demo.json have at least 227 tokens and 583 on
average, and are cut at 2,048.
"""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from shardline.corpus.prepare import prepare_corpus
from shardline.corpus.settings import CorpusSettings

from baselines.lora_peer import BATCH, CONFIG, LEARNING_RATE, PLAIN, RANK
from harness.gpu_runs import describe_gpu, run_peer, time_training, write_job
from harness.node_runs import report_checks
from harness.step_profile import profile_training

TARGET_OVER_COMPILED = 1.1
TARGET_OVER_PLAIN = 3
TARGET_OF_SMALL_MICRO_BATCHES = 0.8
ROW_TOKENS = 1024
SMALL, LARGE = 1024, 4096
WARM_UP_STEPS, STEPS = 2, 8
MIXED_WARM_UP_STEPS, MIXED_STEPS = 4, 14  # the peer compiles for several shapes
KEYS = {"lora_rank": RANK, "lora_target": "all", "learning_rate": LEARNING_RATE}


def row_lengths(dataset: str, tokenizer: Path) -> list[list[int]]:
    """By step. Shuffled once, so that every contender takes the same steps."""
    settings = CorpusSettings(dataset=(dataset,), template="qwen", cutoff_len=2048)
    rows = prepare_corpus(settings, tokenizer, 2**20, lambda done, total: None).train
    lengths = [len(rows[index][0].ids) for index in range(len(rows))]
    return np.resize(np.random.default_rng(0).permutation(lengths), (MIXED_STEPS, BATCH)).tolist()  # type: ignore[no-any-return]


def compare(kind: str, steps: Sequence[Sequence[int]], warm_up: int, sizes: Sequence[int | None]) -> dict[str, float]:
    """Prints a table, and gives real tokens a second. Shardline runs with each `micro_batch_tokens` of `sizes`."""
    tokens, rates = np.sum(steps, 1)[warm_up:], dict[str, float]()
    print(f"{describe_gpu()}, {len(tokens)} steps of {tokens.mean():,.0f} tokens")
    print(f"Rows of {np.min(steps)} to {np.max(steps)} tokens, {np.mean(steps):.0f} on average")
    print("| | Real tokens/s | Slowest to fastest step | Peak GiB |\n|---|---|---|---|")

    def report(name: str, seconds: Sequence[float], peak_bytes: float, remark: str = "") -> None:
        rates[name], by_step = tokens.sum() / sum(seconds[warm_up:]), tokens / seconds[warm_up:]
        spread = f"{by_step.min():,.0f} to {by_step.max():,.0f}"
        print(f"| {name}{remark} | {rates[name]:,.0f} | {spread} | {peak_bytes / 2**30:.1f} |", flush=True)

    for size in sizes:
        seconds, peak, plan = time_training(CONFIG, steps, **KEYS, **({"micro_batch_tokens": size} if size else {}))
        chosen = f", which chose {plan['micro_batch_tokens']}"
        report(f"shardline {size}" if size else "shardline", seconds, peak, "" if size else chosen)
    with tempfile.TemporaryDirectory() as folder:
        write_job(Path(folder), CONFIG, steps)
        for name, figures in run_peer("lora_peer", kind, Path(folder, "rows.jsonl")).items():
            if figures:
                report(name, figures["seconds"], *figures["peak_bytes"])
            else:
                print(f"| {name} | out of memory | | |")
    return rates


def ratio_check(rates: Mapping[str, float], name: str, rival: str, target: float) -> dict[str, bool]:
    ratio = rates[name] / rates[rival]
    return {f"{name} is {ratio:.3f} times {rival}, target {target}": ratio >= target}


def main(dataset: str | None = None, tokenizer: str = "") -> int:
    if dataset:
        rates = compare("mixed", row_lengths(dataset, Path(tokenizer)), MIXED_WARM_UP_STEPS, [None])
        checks = ratio_check(rates, "shardline", PLAIN, TARGET_OVER_PLAIN)
    else:
        rates = compare("equal", [[ROW_TOKENS] * BATCH] * STEPS, WARM_UP_STEPS, [None, LARGE, SMALL])
        _, profile = profile_training(CONFIG, [[ROW_TOKENS] * BATCH] * (WARM_UP_STEPS + 1), **KEYS)
        print(f"\n{profile}")
        checks = ratio_check(rates, f"shardline {SMALL}", f"shardline {LARGE}", TARGET_OF_SMALL_MICRO_BATCHES)
    best_peer = max((name for name in rates if name.startswith("PEFT")), key=rates.__getitem__)
    return 0 if report_checks(checks | ratio_check(rates, "shardline", best_peer, TARGET_OVER_COMPILED)) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) in (1, 3) else __doc__)
