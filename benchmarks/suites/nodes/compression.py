"""What `pipeline_compression: int8` costs a real model, and what it saves: python benchmarks compression ROWS.json

Trains all of SmolLM2-135M on the CPU in two stages on two nodes, once exactly and once with int8, and scores both on
held-out text with plain transformers. It fails unless int8 keeps enough of the exact run's fall in that loss.

It trains on the file's rows as JSON text, and scores 6,144 held-out tokens. ROWS.json may be LLaMA-Factory's
glaive_toolcall_en_demo.json.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"
STEPS, ROWS, ROW_TOKENS = 50, 4, 128
HELD_OUT_ROWS = 48
HELD_OUT_EVERY = 5  # of the documents, so that none is on both sides
SMALLEST_FALL = 10  # standard errors of the exact run's, or the share that int8 keeps would be noise
LEAST_KEPT = 0.95
MOST_BYTES_A_VALUE = 1.1


def read_rows(path: Path, model: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows to train on, and held-out ones."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    documents = [json.dumps(row, ensure_ascii=False) for row in json.loads(path.read_bytes())]

    def rows(held_out: bool, count: int) -> torch.Tensor:
        texts = [text for index, text in enumerate(documents) if (index % HELD_OUT_EVERY == 0) == held_out]
        tokens = torch.tensor([token for text in texts for token in [*tokenizer.encode(text), tokenizer.eos_token_id]])
        if len(tokens) < count * ROW_TOKENS:
            sys.exit(f"{path} has too little text: {len(tokens):,} tokens where {count * ROW_TOKENS:,} are needed.")
        blocks = tokens[: len(tokens) // ROW_TOKENS * ROW_TOKENS].view(-1, ROW_TOKENS)
        return blocks[torch.randperm(len(blocks), generator=torch.Generator().manual_seed(0))[:count]]

    return rows(False, STEPS * ROWS), rows(True, HELD_OUT_ROWS)


def train(model: Path, rows: Path, folder: Path, compression: str, learning_rate: float) -> float:
    """Leaves the model in `folder`, and gives the bytes that a node sent in the mean step."""
    job = {
        "model_name_or_path": model,
        "dataset": rows,
        "output_dir": folder,
        "stage": "pt",
        "finetuning_type": "full",
        "use_cpu": True,
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 2,
        "pipeline_compression": compression,
        "global_batch_size": ROWS,
        "micro_batch_tokens": ROW_TOKENS,
        "recompute_layers": 0,
        "max_steps": STEPS,
        "learning_rate": learning_rate,
        "warmup_steps": 5,
        "logging_steps": 10,
        "save_strategy": "no",
    }
    command = [sys.executable, "-m", "shardline", "train", *(f"{key}={value}" for key, value in job.items())]
    with socket.socket() as reservation, ExitStack() as stack:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # node 0 may listen on it, and nobody else
        reservation.bind(("127.0.0.1", 0))
        address, port = reservation.getsockname()
        environment = os.environ | {"NNODES": "2", "NPROC_PER_NODE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {"MASTER_ADDR": address, "MASTER_PORT": str(port), "SHARDLINE_CACHE": str(rows.parent / "cache")}
        environment.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // 2)))
        nodes = []
        for node, output in enumerate([sys.stderr, subprocess.DEVNULL]):
            process = subprocess.Popen(command, env=environment | {"NODE_RANK": str(node)}, stdout=output)
            nodes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        if any(process.wait() for process in nodes):
            sys.exit(f"Training with pipeline_compression {compression} failed.")
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    sent = [float(entry["sent_bytes"]) for entry in history if "sent_bytes" in entry]
    return sum(sent) / len(sent)


@torch.no_grad()
def row_losses(folder: Path, rows: torch.Tensor) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return torch.stack([model(row[None], labels=row[None]).loss for row in rows]).double()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a JSON list, whose rows are read as text. On web text nothing falls")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    arguments = parser.parse_args()
    model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    config = json.loads((model / "config.json").read_text())
    training, held_out = read_rows(arguments.text, model)
    values = ROWS * ROW_TOKENS * config["hidden_size"]
    # Both stages hold the tied embedding, and each sends its gradient whole, in fp32. That is never compressed.
    embedding_bytes = config["vocab_size"] * config["hidden_size"] * torch.float32.itemsize

    before = row_losses(model, held_out)
    falls, bytes_a_value = {}, {}
    with tempfile.TemporaryDirectory() as work:
        rows = Path(work, "rows.jsonl")
        rows.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in training.tolist()))
        for compression in ("none", "int8"):
            sent = train(model, rows, Path(work, compression), compression, arguments.learning_rate)
            bytes_a_value[compression] = (sent - embedding_bytes) / values
            falls[compression] = before - row_losses(Path(work, compression), held_out)

    errors = {name: float(fall.std()) / len(fall) ** 0.5 for name, fall in falls.items()}
    print(f"Evaluation loss before training: {before.mean():.4f}, on {held_out.numel():,} held-out tokens")
    print(f"Bytes a value leave out the tied embedding's gradient, {embedding_bytes:,} bytes a step.\n")
    print(
        "| pipeline_compression | evaluation loss | fall | its standard error | bytes a value |\n|---|---|---|---|---|"
    )
    for name, fall in falls.items():
        loss = (before - fall).mean()
        print(f"| {name} | {loss:.4f} | {fall.mean():.4f} | {errors[name]:.4f} | {bytes_a_value[name]:.4f} |")
    kept = float(falls["int8"].mean() / falls["none"].mean())
    print(f"\nint8 keeps {kept:.2%} of the exact run's fall.")
    if not falls["none"].mean() > SMALLEST_FALL * errors["none"]:
        sys.exit("The exact run's fall is too near the noise to judge by. Choose other text, or another rate.")
    if not (kept >= LEAST_KEPT and bytes_a_value["int8"] <= MOST_BYTES_A_VALUE):
        sys.exit(f"int8 must keep {LEAST_KEPT:.0%} of the fall, at no more than {MOST_BYTES_A_VALUE} bytes a value.")


if __name__ == "__main__":
    main()
