"""Runs on two nodes, and prints the seconds of one piece of a pipeline's work as its last line.

python benchmarks slow_link_probe {compute | transfer} JOB_JSON
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from baselines.node_peers import Stage, join_nodes, make_model, next_token_loss
from harness.jobs.node_job import Job

WARM_UP_REPEATS = 3
REPEATS = 15
IDLE_SECONDS = 0.02


def activations(job: Job) -> Tensor:
    return torch.randn(job.peer_micro_batch_rows or job.rows_per_step, job.row_tokens, job.config["hidden_size"])


def compute(job: Job) -> float:
    """The slower stage's forward plus backward pass for a micro-batch, while the other stage is busy too."""
    stage, hidden = Stage(make_model(job), dist.get_rank()), activations(job).requires_grad_()
    ids = torch.from_numpy(job.tokens()[0, : len(hidden)])

    def passes() -> None:
        if dist.get_rank() == 0:
            stage(ids).backward(hidden.detach())
        else:
            next_token_loss(stage(hidden), ids).backward()

    slowest = torch.tensor(median_time(passes))
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def transfer(job: Job) -> float:
    """Half of the time that a micro-batch's activations take there and back, on a link that was idle."""
    hidden, peer = activations(job), 1 - dist.get_rank()

    def round_trip() -> None:
        for operation in (dist.send, dist.recv) if peer else (dist.recv, dist.send):
            operation(hidden, peer)

    return median_time(round_trip) / 2


def median_time(work: Callable[[], None]) -> float:
    seconds = []
    for _ in range(WARM_UP_REPEATS + REPEATS):
        time.sleep(IDLE_SECONDS)
        dist.barrier()
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP_REPEATS:])


def main(name: str, job_json: str) -> None:
    job = Job(**json.loads(job_json))
    join_nodes(job)
    seconds = {"compute": compute, "transfer": transfer}[name](job)
    dist.barrier()
    dist.destroy_process_group()
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
