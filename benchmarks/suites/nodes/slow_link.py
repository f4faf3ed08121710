"""Times three pipelines of two stages on a link that is nearly as slow as a stage, and checks the targets.

python benchmarks slow_link     needs root, iproute2, two idle cores and `pip install deepspeed`

All have the same model, micro-batches and split. On an unshaped link they differ by their layers' speed, and what
the slow link adds to that is down to the schedule.

Each sends 2.1 MB a step. At 2.06 MB/s a transfer takes 60 ms, or two thirds of a stage's forward and backward pass.
Times on the slow link are medians of three runs, and the others come from one run.
"""

import argparse
import json
import sys
from dataclasses import asdict

import torch

from harness.commands import RUN
from harness.jobs.node_job import SMALL_LLAMA, Job
from harness.node_runs import (
    Run,
    environment_for,
    median_seconds,
    most_bytes,
    note_progress,
    plans,
    report_checks,
    time_cells,
    time_peer,
    time_shardline,
)
from harness.nodes import Nodes, make_nodes

TARGET_OVER_PEERS = 1.4
MICRO_BATCHES = 16  # of one row
TRANSFER_SHARE = 2 / 3  # of a stage's forward plus backward time
SHARE_TOLERANCE = 0.03
CALIBRATIONS = 3
OURS = "Shardline"
PEERS = {"torch `Schedule1F1B`": "torch-1f1b", "DeepSpeed pipeline": "deepspeed-pipeline"}

Results = dict[str, list[Run]]


def probe(nodes: Nodes, job: Job, name: str) -> float:
    command = [*RUN, "slow_link_probe", name, json.dumps(asdict(job))]
    return float(nodes.run([command, command], environment_for(job), pinned=True)[0].splitlines()[-1])


def slow_the_link(nodes: Nodes, job: Job, wanted_seconds: float) -> tuple[float, float]:
    """Returns the rate, and the time that a transfer was measured to take. Headers and bursts shift it a little."""
    rate = job.row_tokens * job.config["hidden_size"] * torch.float32.itemsize / wanted_seconds
    seconds = wanted_seconds
    for _ in range(CALIBRATIONS):
        rate *= seconds / wanted_seconds
        nodes.set_rate(rate)
        seconds = probe(nodes, job, "transfer")
        if abs(seconds / wanted_seconds - 1) <= SHARE_TOLERANCE:
            break
    return rate, seconds


def time_in_turns(nodes: Nodes, job: Job, link: str, rounds: int) -> Results:
    half = job.config["num_hidden_layers"] // 2
    keys = {
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 2,
        "layers_per_stage": f"{half},{half}",
        "micro_batch_tokens": job.row_tokens,
    }
    results: Results = {name: [] for name in (OURS, *PEERS)}
    for number in range(1, rounds + 1):
        for name, runs in results.items():
            run = time_shardline(nodes, 2, job, keys) if name == OURS else time_peer(nodes, 2, job, PEERS[name])
            runs.append(note_progress(f"Round {number}, {link}, {name}", run))
    return results


def lead(results: Results, name: str) -> float:
    return median_seconds(results[name]) / median_seconds(results[OURS])


def print_table(links: dict[str, Results]) -> None:
    print("| link | | s a step | fastest to slowest | time over Shardline's | MB a step | plan |")
    print("|---|---|---|---|---|---|---|")
    for link, results in links.items():
        for name, runs in results.items():
            cells = f"{time_cells(runs)} | {lead(results, name):.2f} | {most_bytes(runs) / 1e6:.1f} | {plans(runs)}"
            print(f"| {link} | {name} | {cells} |")


def check_targets(results: Results, share: float) -> bool:
    on_target = abs(share / TRANSFER_SHARE - 1) <= SHARE_TOLERANCE
    checks = {f"a transfer takes {share:.3f} of a stage's time, target {TRANSFER_SHARE:.3f}": on_target}
    for name in PEERS:
        ratio = lead(results, name)
        checks[f"{ratio:.2f} times as fast as {name}, target {TARGET_OVER_PEERS}"] = ratio >= TARGET_OVER_PEERS
    return report_checks(checks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each pipeline on the slow link")
    parser.add_argument("--unshaped-rounds", type=int, default=1, help="and on the unshaped one")
    parser.add_argument("--steps", type=int, default=3, help="timed in each run, after one that warms up")
    options = parser.parse_args()
    job = Job(SMALL_LLAMA, False, MICRO_BATCHES, row_tokens=128, timed_steps=options.steps, peer_micro_batch_rows=1)
    print(f"torch {torch.__version__}, one core a node; {job}, in {MICRO_BATCHES} micro-batches", flush=True)
    with make_nodes(2) as nodes:
        links = {"unshaped": time_in_turns(nodes, job, "unshaped", options.unshaped_rounds)}
        stage_seconds = probe(nodes, job, "compute")
        rate, transfer_seconds = slow_the_link(nodes, job, TRANSFER_SHARE * stage_seconds)
        slow = f"{rate / 1e6:.3g} MB/s"
        print(f"A stage's forward plus backward pass, with transformers' layers: {1000 * stage_seconds:.1f} ms")
        print(f"One transfer at {slow}: {1000 * transfer_seconds:.1f} ms\n", flush=True)
        links[slow] = time_in_turns(nodes, job, slow, options.rounds)
    print_table(links)
    return 0 if check_targets(links[slow], transfer_seconds / stage_seconds) else 1


if __name__ == "__main__":
    sys.exit(main())
