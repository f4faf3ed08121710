"""How much of TP's collectives, and of the gather of new weights, shows in the step of one rank without peers.

python benchmarks overlap_gpu [tp2] [tp8] [gather] [--delay kernel|copy]     needs 80 GB and `pip install -e .`

This is not a measurement of several GPUs. The rank runs 8 layers of Llama-3-8B's shape or, at TP 8, of 70B's, and
fakes what its peers would send. Each collective takes its time on a side stream, in proportion to its bytes: so long
that TP's would take 20% of a step, or the gather as long as one micro-batch's forward pass, up to its losses.

The delay is a kernel that spins, and so holds one multiprocessor, where NCCL's hold several. `--delay copy` makes it
a copy to the host, which holds none.
"""

import gc
import os
import sys
from collections.abc import Callable

import torch

from shardline.parallel.comm.group import Work
from shardline.parallel.fake_mesh import FakeMesh
from shardline.parallel.mesh import Layout, Mesh
from shardline.runtime.world import World, join_world

from harness.contest import parser_of_parts
from harness.gpu_runs import ENVIRONMENT
from harness.jobs.job import CONFIG, ROW_TOKENS
from harness.overlap_steps import Case, Link, measure, report

WIDE = CONFIG | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
# Micro-batches of 4 rows, as the planner chooses for one stage.
CASES = {
    name: Case(config, torch.bfloat16, tp, ROW_TOKENS, micro_batch_rows=4, micro_batches=1)
    for name, config, tp in (("tp2", CONFIG, 2), ("tp8", WIDE, 8), ("gather", CONFIG, 1))
}
CALIBRATING_UNITS = 2**26  # cycles or bytes

Delay = Callable[[int], None]  # keeps the current stream busy for so many units


def copying(device: torch.device) -> Delay:
    source = torch.empty(CALIBRATING_UNITS, dtype=torch.uint8, device=device)
    destination = torch.empty(CALIBRATING_UNITS, dtype=torch.uint8, pin_memory=True)

    def delay(size: int) -> None:
        for done in range(0, size, len(source)):
            destination[: size - done].copy_(source[: size - done], non_blocking=True)

    return delay


class DelayingLink(Link):
    """As in NCCL, a collective follows the work that its caller's stream has been given, and the collective before."""

    def __init__(self, world: World, delay: Delay) -> None:
        self._world, self._delay = world, delay
        self._stream = torch.cuda.Stream(world.device, priority=-1)
        self._rate: float | None = None
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in (start, end):
            delay(CALIBRATING_UNITS)
            event.record()
        end.synchronize()
        self._units_a_second = CALIBRATING_UNITS / (start.elapsed_time(end) / 1000)

    def mesh(self, layout: Layout) -> Mesh:
        return FakeMesh(layout, self._world.device, self._world.timeout, layout.rank_order, 0)

    def set_rate(self, rate: float | None) -> None:
        self._rate = rate

    def carry(self, size: int, start: Callable[[], Work | None]) -> Work | None:
        """The copy that fakes the result stays on the caller's stream, with and without a delay."""
        start()
        if self._rate is None:
            return None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._delay(round(size / self._rate * self._units_a_second))
        arrived: Work = self._stream.record_event()
        return arrived


def main() -> int:
    parser = parser_of_parts(__doc__, CASES)
    parser.add_argument("--delay", choices=["kernel", "copy"], default="kernel")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each way")
    options = parser.parse_args()
    if not torch.cuda.device_count():
        raise SystemExit("This benchmark needs a GPU with 80 GB.")
    os.environ.update(ENVIRONMENT)
    world = join_world(use_cpu=False, timeout_seconds=300)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"One rank with faked peers, delayed by a {options.delay}. This is not a measurement of several GPUs.\n")
    link = DelayingLink(world, copying(world.device) if options.delay == "copy" else torch.cuda._sleep)
    timings = []
    for name in options.parts:
        timings.append(measure(CASES[name], link, options.rounds))
        print(timings[-1], file=sys.stderr, flush=True)
        gc.collect()  # the engine
        torch.cuda.empty_cache()
    return 0 if report(timings) else 1


if __name__ == "__main__":
    sys.exit(main())
