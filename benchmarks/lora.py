"""Times LoRA on Llama-3-8B's shape beside transformers with PEFT, on rows as long as a real dataset's.

python benchmarks/lora.py DATASET TOKENIZER_FOLDER     needs `pip install -e . peft` and a GPU with 80 GB
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from lora_peer import BATCH, CONFIG, LEARNING_RATE, PLAIN, RANK, STEPS, WARM_UP_STEPS
from one_gpu import HERE, run, time_training

from shardline.corpus.prepare import prepare_corpus
from shardline.corpus.settings import CorpusSettings

TARGET_OVER_PLAIN = 3


def row_lengths(dataset: str, tokenizer: Path) -> list[int]:
    """Shuffled once, so that every contender takes the same steps."""
    settings = CorpusSettings(dataset=(dataset,), template="qwen", cutoff_len=2048)
    rows = prepare_corpus(settings, tokenizer, 2**20, lambda done, total: None).train
    lengths = [len(rows[index][0].ids) for index in range(len(rows))]
    return np.resize(np.random.default_rng(0).permutation(lengths), STEPS * BATCH).tolist()  # type: ignore[no-any-return]


def time_shardline(folder: Path) -> dict[str, list[float]]:
    """The plan is the planner's."""
    (folder / "config.json").write_text(json.dumps(CONFIG))
    keys = {
        "lora_rank": RANK,
        "lora_target": "all",
        "disable_shuffling": True,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": BATCH,
        "max_steps": STEPS,
        "learning_rate": LEARNING_RATE,
    }
    seconds, peak_bytes = time_training(folder, keys)
    return {"seconds": seconds, "peak_bytes": [peak_bytes]}


def main(dataset: str, tokenizer: str) -> int:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU with 80 GB.")
    lengths, random = row_lengths(dataset, Path(tokenizer)), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = ({"input_ids": random.integers(CONFIG["vocab_size"], size=length).tolist()} for length in lengths)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        results = {"shardline": time_shardline(folder)}
        run([str(HERE / "lora_peer.py"), str(folder / "rows.jsonl"), str(folder / "peers.json")], folder)
        results |= json.loads((folder / "peers.json").read_text())

    tokens = np.reshape(lengths, (STEPS, BATCH)).sum(1)[WARM_UP_STEPS:]
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {len(tokens)} steps of {tokens.mean():,.0f} tokens"
    )
    print(f"Rows of {min(lengths)} to {max(lengths)} tokens, {np.mean(lengths):.0f} on average")
    print("| | real tokens/s | slowest to fastest step | peak GiB |\n|---|---|---|---|")
    rates = {}
    for contender, figures in results.items():
        if not figures:
            print(f"| {contender} | out of memory | | |")
            continue
        seconds = np.array(figures["seconds"][WARM_UP_STEPS:])
        rates[contender], by_step = tokens.sum() / seconds.sum(), tokens / seconds
        spread, peak = f"{by_step.min():,.0f} to {by_step.max():,.0f}", figures["peak_bytes"][0] / 2**30
        print(f"| {contender} | {rates[contender]:,.0f} | {spread} | {peak:.1f} |")
    ours = rates.pop("shardline")
    met = []
    for contender, target in ((PLAIN, TARGET_OVER_PLAIN), (max(rates, key=rates.__getitem__), 1)):
        met.append(ours > target * rates[contender])
        print(f"{'met' if met[-1] else 'MISSED'}: {ours / rates[contender]:.2f} times {contender}, target {target}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
