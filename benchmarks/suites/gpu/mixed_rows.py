"""Times full training of the 8-layer job on rows of mixed lengths, beside rows of one length.

python benchmarks mixed_rows [PART]...     needs `pip install -e .`

long      4 rows a step of 16,000 to 16,384 tokens, beside rows of 16,384
medium    12 rows a step of 2,048 to 8,192 tokens, beside rows of 5,376, which have 6% less attention work a token

Lengths are uniform, and drawn anew for every step. A rate is the work of the real lengths over the time of all 6 steps
after 2 warm-up steps, so a late compilation or cuDNN plan counts in full. The time to the end of step 1 leaves out
Python's imports. Mixed rows run first, so the equal ones build no kernel for them.
"""

import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.contest import parser_of_parts
from harness.gpu_runs import Training, describe_gpu, in_a_process, train, write_job
from harness.jobs import job
from harness.node_runs import report_checks
from suites.gpu.one_gpu import FULL

TARGET_SHARE = 0.95
CONFIG = job.CONFIG | {"max_position_embeddings": 16384}
COLUMNS = ("Rows", "TFLOP/s", "Slowest step", "Each step", "Tokens/s", "Micro-batch", "Peak GiB", "To step 1's end, s")


class Rows(NamedTuple):
    a_step: int
    shortest: int
    longest: int
    equal: int


# Three rows of 5,376 fill a micro-batch. Two of a longer length would not, which would flatter the mixed rows.
PARTS = {"long": Rows(4, 16000, 16384, 16384), "medium": Rows(12, 2048, 8192, 5376)}


def _train_with_its_start(folder: Path, arguments: Sequence[str]) -> tuple[Training, float]:
    started = time.time()
    training = train(folder, arguments)
    ended = (folder / "out" / "trainer_state.json").stat().st_mtime  # right after the last step, as nothing is exported
    return training, ended - started - sum(training.seconds[1:])


def time_rows(name: str, steps: Sequence[Sequence[int]]) -> tuple[float, str]:
    """TFLOP/s, and a row of the table."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = write_job(Path(folder), CONFIG, steps, **FULL)
        training, start_seconds = in_a_process(_train_with_its_start, Path(folder), arguments)
    work = np.array([sum(job.row_flops(CONFIG, length) for length in step) / 1e12 for step in steps])
    seconds, timed = np.array(training.seconds), slice(job.WARM_UP_STEPS, None)
    rate, by_step = float(work[timed].sum() / seconds[timed].sum()), work / seconds
    cells = [name, f"{rate:.0f}", f"{by_step[timed].min():.0f}", " ".join(f"{each:.0f}" for each in by_step)]
    cells += [f"{np.sum(steps[timed]) / seconds[timed].sum():,.0f}", f"{training.plan['micro_batch_tokens']:,}"]
    row = f"| {' | '.join(cells)} | {training.peak_bytes / 2**30:.1f} | {start_seconds:.1f} |"
    print(row, file=sys.stderr, flush=True)  # in case the run is cut short
    return rate, row


def main() -> int:
    parts = parser_of_parts(__doc__, PARTS).parse_args().parts
    print(describe_gpu(), flush=True)
    table, checks = [f"| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|"], {}
    for count, shortest, longest, equal in (PARTS[part] for part in parts):
        name = f"{shortest:,} to {longest:,}"
        lengths = np.random.default_rng(0).integers(shortest, longest, (job.STEPS, count), endpoint=True)
        try:
            mixed, mixed_row = time_rows(name, lengths.tolist())
            level, level_row = time_rows(f"{equal:,}", [[equal] * count] * job.STEPS)
        except (Exception, SystemExit):
            traceback.print_exc()
            checks[f"rows of {name} and of {equal:,} run; see the standard error"] = False
            continue
        table += [mixed_row, level_row]
        share = mixed / level
        checks[f"rows of {name} reach {share:.1%} of equal rows, target {TARGET_SHARE:.0%}"] = share >= TARGET_SHARE
    print("", *table, sep="\n")
    return 0 if report_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
