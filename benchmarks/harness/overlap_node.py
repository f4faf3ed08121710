"""One node of overlap.py. Node 0 asks it for each rate of the link, and ends with the timings as JSON."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

import torch
import torch.distributed as dist

from shardline.parallel.comm.group import Work
from shardline.parallel.mesh import Layout, Mesh
from shardline.runtime.world import World, join_world

from harness.jobs.job import CONFIG
from harness.overlap_steps import Case, Link, measure

ASKING = "Set the rate to "
SMALL = CONFIG | {"num_hidden_layers": 4, "hidden_size": 512, "intermediate_size": 1792, "vocab_size": 2048}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2}
CASES = [Case(SMALL, torch.float32, tp, row_tokens=256, micro_batch_rows=4, micro_batches=1) for tp in (2, 1)]


class ShapedLink(Link):
    def __init__(self, world: World, answers: TextIO) -> None:
        self._world, self._answers = world, answers

    def mesh(self, layout: Layout) -> Mesh:
        return Mesh(layout, self._world.device, self._world.timeout, self._world.cluster.node_of_rank)

    def set_rate(self, rate: float | None) -> None:
        if self._world.control.rank == 0:
            print(ASKING + json.dumps(rate), flush=True)
            self._answers.readline()

    def carry(self, size: int, start: Callable[[], Work | None]) -> Work | None:
        return start()


def main(pipe: str, rounds: str) -> None:
    os.environ.update(RANK=os.environ["NODE_RANK"], WORLD_SIZE=os.environ["NNODES"], LOCAL_RANK="0")
    world = join_world(use_cpu=True, timeout_seconds=300, value_bytes=4)
    with Path(pipe).open() as answers:
        timings = [measure(case, ShapedLink(world, answers), int(rounds)) for case in CASES]
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps(timings))


if __name__ == "__main__":
    main(*sys.argv[1:])
