"""Times a message between two stages in one host, from GPU to GPU and through host memory, and checks the target.

python benchmarks stage_link     needs a GPU

Two ranks pass a message to and fro through the channels that training uses. A time is half a round trip: from `send`
on one rank until the other's GPU has the tensor. With one GPU the ranks share it, so this shows what the protocol
costs, and not the speed of NVLink or PCIe. Times are medians, with the fastest and the slowest in brackets.
"""

import os
import statistics
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from shardline.parallel.comm.direct_links import VARIABLE
from shardline.parallel.mesh import Layout, Mesh

MEBIBYTE = 2**20
SIZES = (MEBIBYTE, 32 * MEBIBYTE, 256 * MEBIBYTE)
TARGET_SIZE, TARGET_SECONDS = 32 * MEBIBYTE, 2e-3
WARM_UP_TRIPS, TIMED_TRIPS, MOST_BYTES = 2, 40, 2**30  # fewer trips for the largest
TIMEOUT = timedelta(minutes=2)


class Way(NamedTuple):
    description: str
    direct: bool
    seconds: dict[int, list[float]]  # by size


def time_trips(mesh: Mesh) -> dict[int, list[float]]:
    other = 1 - mesh.rank
    outbox, inbox = mesh.sender(other), mesh.receiver(other, torch.uint8)
    seconds = {}
    for size in SIZES:
        trips, times = WARM_UP_TRIPS + min(TIMED_TRIPS, MOST_BYTES // size), []
        inbox.expect([(size,)] * trips)
        for _ in range(trips):
            if mesh.rank:
                outbox.send(inbox.receive())
                continue
            message = torch.randint(256, (size,), dtype=torch.uint8, device=mesh.device)
            torch.cuda.synchronize()
            started = time.perf_counter()
            outbox.send(message)
            echo = inbox.receive()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - started) / 2)
            if not torch.equal(echo, message):
                raise RuntimeError("A message came back changed.")
        outbox.flush()
        torch.cuda.synchronize()
        dist.barrier()
        seconds[size] = times[WARM_UP_TRIPS:]
    return seconds


def time_way(wish: str, device: torch.device) -> Way:
    os.environ[VARIABLE] = wish
    mesh = Mesh(Layout(1, 2, 1, (0, 1)), device, TIMEOUT, node_of_rank=(0, 0))
    assert mesh.direct_links is not None
    return Way(mesh.direct_links.describe(), not mesh.direct_links.failures, time_trips(mesh))


def cell(size: int, times: list[float]) -> str:
    median = statistics.median(times)
    return f"{median * 1e3:.2f} ms ({min(times) * 1e3:.2f} to {max(times) * 1e3:.2f}), {size / median / 1e9:.1f} GB/s"


def report(chosen: Way, host: Way) -> bool:
    print(f"{min(2, torch.cuda.device_count())} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{chosen.description}\n\n| MiB | As chosen | Through host memory |\n|---|---|---|")
    for size in SIZES:
        print(f"| {size // MEBIBYTE} | {cell(size, chosen.seconds[size])} | {cell(size, host.seconds[size])} |")
    median = statistics.median(chosen.seconds[TARGET_SIZE])
    met = chosen.direct and median < TARGET_SECONDS
    verdict = f"{TARGET_SIZE // MEBIBYTE} MiB in {median * 1e3:.2f} ms, target under {TARGET_SECONDS * 1e3:g}"
    print(f"\n{'met' if met else 'MISSED'}: {verdict}", flush=True)
    return met


def run_rank(rank: int, folder: Path) -> None:
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("gloo", (folder / "store").as_uri(), TIMEOUT, world_size=2, rank=rank)
    chosen, host = time_way("auto", device), time_way("host", device)
    if rank == 0 and report(chosen, host):
        (folder / "met").touch()
    dist.destroy_process_group()


def main() -> int:
    if not torch.cuda.device_count():
        raise SystemExit("This benchmark needs a GPU.")
    # The allocator's setting is the launcher's.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    with tempfile.TemporaryDirectory() as folder:
        spawn(run_rank, (Path(folder),), nprocs=2)
        return 0 if Path(folder, "met").exists() else 1


if __name__ == "__main__":
    sys.exit(main())
