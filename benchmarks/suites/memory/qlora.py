"""Times QLoRA on Qwen-14B's shape under a cap of 24 GB, beside transformers with PEFT and bitsandbytes.

python benchmarks qlora     needs `pip install -e '.[qlora]' peft`

The plan is unconstrained, and times are means after 2 warm-up steps. GPU memory is the card's whole use at the end.
PEFT recomputes every layer, and Shardline only norms and SwiGLU. PEFT takes 8 rows a micro-batch when compiled, and
otherwise 4.
"""

import sys
import tempfile
from pathlib import Path

from harness.capped import HEADER, Figures, train_capped
from harness.gpu_runs import describe_gpu, run_peer, write_job
from harness.jobs.example_jobs import JOBS
from harness.jobs.job import STEP_ROWS
from harness.jobs.lora_job import KEYS
from harness.node_runs import report_checks

ROWS = [1024] * STEP_ROWS
STEPS = 5


def main() -> int:
    print(describe_gpu())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arguments = write_job(folder, JOBS["qwen_14b_lora"].config, [ROWS] * STEPS, quantization_bit=4, **KEYS)
        ours, _, about = train_capped(folder, arguments)
        print(f"{about}\n{HEADER}\n{ours.row('Shardline', sum(ROWS))}", flush=True)
        results = run_peer("qlora_peer", folder / "rows.jsonl")
    peers = {name: Figures(*figures) for name, figures in results.items() if figures}
    for name in results:
        print(peers[name].row(name, sum(ROWS)) if name in peers else f"| {name} | out of memory | | | | |")
    speed_up = min(peer.step_seconds for peer in peers.values()) / ours.step_seconds
    checks = {f"{speed_up:.2f} times as fast as the best peer, target over 1": speed_up > 1}
    return 0 if report_checks(checks | ours.cap_check()) else 1


if __name__ == "__main__":
    sys.exit(main())
