"""Trains all of a 3B model under a cap of 24 GB, beside DeepSpeed ZeRO-3 with offload and a plain run with no cap.

python benchmarks offload     needs `pip install -e . deepspeed ninja`, a CUDA toolkit and 128 GB of host memory

The plan is unconstrained, and times are means after 2 warm-up steps. GPU memory is the card's whole use at the end. The
model is loaded from safetensors, and nothing is saved. Host memory is the peak of anonymous and pinned memory above an
idle CUDA process, including loading. The tuned ZeRO-3 keeps its weights on the GPU, and uses an in-place loss to fit a
step in one micro-batch. The other also offloads weights, and uses transformers' loss on 2 rows a micro-batch; more were
not tried.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

from shardline.models.architecture import read_architecture
from shardline.models.shards import parameter_count

from baselines.offload_peer import DEEPSPEED, LEARNING_RATE, STEPS
from harness.capped import HEADER, Figures, idle_host_bytes, train_capped
from harness.gpu_runs import describe_gpu, in_a_process, run_peer, write_job
from harness.jobs.example_jobs import shape
from harness.node_runs import report_checks

TARGET_SPEED_UP = 1.5
TARGET_HOST_BYTES = 14
TARGET_LOSS_ERROR = 1e-3
CONFIG = shape("qwen2", 36, 2048, 11008, 151936, num_key_value_heads=2, tie_word_embeddings=True)
ROWS = [2048] * 8  # every step has the same, so that the loss falls with each update


def save_model(folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG), dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")


def main() -> int:
    print(describe_gpu())
    parameters, idle = parameter_count(read_architecture(CONFIG, "the model")), idle_host_bytes()
    peers = []

    def report(name: str, run: Figures) -> None:
        host, losses = (run.host_bytes - idle) / parameters, " ".join(f"{loss:.4f}" for loss in run.losses)
        print(f"{run.row(name, sum(ROWS))} {host:.2f} bytes of host memory a parameter; losses {losses}", flush=True)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "zero3.json").write_text(json.dumps(DEEPSPEED))
        keys = {"stage": "pt", "finetuning_type": "full", "train_from_scratch": False, "learning_rate": LEARNING_RATE}
        arguments = write_job(folder, CONFIG, [ROWS], max_steps=STEPS, **keys)
        in_a_process(save_model, folder)
        ours, plan, about = train_capped(folder, [*arguments, f"deepspeed={folder / 'zero3.json'}"])
        print(f"{about}\n{HEADER}")
        report("Shardline, offloading", ours)
        plain, *_ = train_capped(folder, [*arguments, f"micro_batch_tokens={plan.micro_batch_tokens}"], capped=False)
        report("Shardline, with no cap", plain)
        for kind in ("tuned", "usual"):
            peers.append(Figures(*run_peer("offload_peer", kind, folder)))
            report(f"ZeRO-3, {kind}", peers[-1])
    error = max(abs(a / b - 1) for a, b in zip(ours.losses, plain.losses, strict=True))
    speed_up = min(peer.step_seconds for peer in peers) / ours.step_seconds
    host = (ours.host_bytes - idle) / parameters
    checks = {
        "the planner chose to offload": plan.offload_optimizer,
        f"losses within {error:.1e} of the plain run's, target {TARGET_LOSS_ERROR}": error <= TARGET_LOSS_ERROR,
        f"{speed_up:.2f} times as fast as the best ZeRO-3, target {TARGET_SPEED_UP}": speed_up >= TARGET_SPEED_UP,
        f"{host:.2f} bytes of host memory a parameter, target {TARGET_HOST_BYTES}": host <= TARGET_HOST_BYTES,
    }
    return 0 if report_checks(checks | ours.cap_check()) else 1


if __name__ == "__main__":
    sys.exit(main())
