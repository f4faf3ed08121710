"""Trains LoRA on Qwen2.5-7B's shape with rows of 32,768 tokens, under a cap of 24 GB and with none.

python benchmarks long_rows     needs `pip install -e .`

The plan is unconstrained, and times are means after 2 warm-up steps. GPU memory is the card's whole use at the end.
Both plans have MLP chunks of 4,096 tokens. Under the cap, 28 layers are recomputed and 19 inputs offloaded.
"""

import sys
import tempfile
from pathlib import Path

from harness.capped import HEADER, train_capped
from harness.gpu_runs import describe_gpu, write_job
from harness.jobs.example_jobs import shape
from harness.jobs.lora_job import KEYS
from harness.node_runs import report_checks

TARGET_LOSS_ERROR = 1e-3
CONFIG = shape("qwen2", 28, 3584, 18944, 152064, num_key_value_heads=4)
ROW_TOKENS = 32768
# The shorter row takes flash attention, as all rows do on Ampere, so that the peak holds for both kernels.
STEPS = [[ROW_TOKENS - 1], *[[ROW_TOKENS]] * 3]


def main() -> int:
    print(describe_gpu())
    with tempfile.TemporaryDirectory() as name:
        arguments = write_job(Path(name), CONFIG, STEPS, cutoff_len=ROW_TOKENS, **KEYS)
        (ours, _, about), (free, _, about_free) = (train_capped(Path(name), arguments, cap) for cap in (True, False))
    print(about, about_free, HEADER, ours.row("Under the cap", ROW_TOKENS), free.row("With none", ROW_TOKENS), sep="\n")
    print(f"Host memory under the cap: {(ours.host_bytes - free.host_bytes) / 1e9:.1f} GB more")
    error = max(abs(a / b - 1) for a, b in zip(ours.losses, free.losses, strict=True))
    checks = {f"losses within {error:.1e} of each other, target {TARGET_LOSS_ERROR}": error <= TARGET_LOSS_ERROR}
    return 0 if report_checks(checks | ours.cap_check()) else 1


if __name__ == "__main__":
    sys.exit(main())
