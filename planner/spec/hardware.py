"""What devices and links are taken to do where they are not measured."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...errors import UserError
from .cluster import Cluster, Device, Link, Links

# Shares of the data sheet, the same for every card. An H100 sustains these.
MATMUL_SHARE = 0.70
BANDWIDTH_SHARE = 0.85
NVLINK_SHARE = 0.75

PCIE = Link(4e9, 30e-6)  # collectives among several cards, through the host
TCP_STREAM = Link(2e9, 100e-6)  # one core's worth, on loopback too
DIRECT_LATENCY = 300e-6  # of a message from GPU to GPU: a thread wakes, and announces it over TCP
UNMEASURED_NETWORK_RATE = 1.25e9  # 10 Gbit/s
HOST_LINK_RATE = 12e9  # between a GPU and pinned memory, each way: PCIe 3, or PCIe 4 that two cards share
HOST_UPDATE_RATE = 3e9  # weights a second that a node's CPUs update, for all of its ranks


class Gpu(NamedTuple):
    """From NVIDIA's data sheets, but for the memory, which is what torch reports."""

    name: str
    generation: int
    gibibytes: float
    half_teraflops: float  # dense, with fp32 accumulation
    single_teraflops: float
    memory_gigabytes_a_second: float
    nvlink_gigabytes_a_second: float = 0  # each way, where it joins all cards of a node

    @property
    def has_fp8(self) -> bool:
        return self.generation >= 9 or self.name in ADA

    def peak_flops(self, value_bytes: int) -> float:
        return (self.half_teraflops if value_bytes == 2 else self.single_teraflops) * 1e12

    def device(self, value_bytes: int) -> Device:
        flops = self.peak_flops(value_bytes) * MATMUL_SHARE
        bandwidth = self.memory_gigabytes_a_second * 1e9 * BANDWIDTH_SHARE
        return Device(self.name, int(self.gibibytes * 2**30), flops, bandwidth, self.generation)

    @property
    def link(self) -> Link:
        nvlink = self.nvlink_gigabytes_a_second
        return Link(nvlink * 1e9 * NVLINK_SHARE, 15e-6) if nvlink else PCIE


# The first that matches counts.
GPUS = (
    Gpu("A10", 8, 22.0, 125, 31, 600),
    Gpu("A100-40G", 8, 39.4, 312, 19.5, 1555, 300),
    Gpu("A100-80G", 8, 79.2, 312, 19.5, 2039, 300),
    Gpu("A800-40G", 8, 39.4, 312, 19.5, 1555, 200),
    Gpu("A800-80G", 8, 79.2, 312, 19.5, 2039, 200),
    Gpu("H100-PCIe", 9, 79.2, 756, 51, 2000),
    Gpu("H100-NVL", 9, 93.1, 835, 60, 3900),
    Gpu("H100", 9, 79.2, 989, 67, 3350, 450),
    Gpu("H800-PCIe", 9, 79.2, 756, 51, 2000),
    Gpu("H800", 9, 79.2, 989, 67, 3350, 200),
    Gpu("H200-NVL", 9, 139.8, 835, 60, 4800),
    Gpu("H200", 9, 139.8, 989, 67, 4800, 450),
    Gpu("RTX3090", 8, 23.6, 71, 35.6, 936),
    Gpu("RTX4090", 8, 23.6, 165, 82.6, 1008),
)
ADA = ("RTX4090",)  # which shares its generation's number with Ampere
TYPICAL_GPU = GPUS[2]
TYPICAL_CPU = Device("CPU", 0, 60e9, 10e9, 0)  # one core


def find_gpu(name: str) -> Gpu | None:
    """By one of the names above, or by the driver's."""
    words = set(re.split(r"[ -]", re.sub(r"(?<=RTX)[ -]|(?<=\dG)B", "", name.upper())))
    return next((gpu for gpu in GPUS if set(gpu.name.upper().split("-")) <= words), None)


def named_gpu(name: str) -> Gpu:
    if (gpu := find_gpu(name)) is None:
        raise UserError(f"--gpu `{name}` is not known. Choose the nearest of {', '.join(gpu.name for gpu in GPUS)}.")
    return gpu


def nominal_device(name: str, memory: int, generation: int, value_bytes: int) -> Device:
    """One that is there. It is the CPU if its `generation` is 0."""
    typical = (find_gpu(name) or TYPICAL_GPU).device(value_bytes) if generation else TYPICAL_CPU
    return typical._replace(name=name, memory=memory, generation=generation)


def nominal_cluster(node_of_rank: Sequence[int], devices: Sequence[Device], why_eager: str | None = None) -> Cluster:
    """It is the same at every start, as no measurement would be."""
    known = [gpu.link if (gpu := find_gpu(device.name)) else PCIE for device in devices if device.is_gpu]
    inside = _inside_links(min(known, default=TCP_STREAM), devices)
    return Cluster(tuple(node_of_rank), tuple(devices), inside, network_links(UNMEASURED_NETWORK_RATE), why_eager)


def direct_link(collectives: Link) -> Link:
    """Stages that copy from GPU to GPU use the same wires as NCCL."""
    return Link(collectives.rate, DIRECT_LATENCY)


@functools.cache
def has_peer_access(device: Device) -> bool:
    """As far as its name tells: GeForce cards have none over PCIe."""
    return device.is_gpu and not re.search(r"GeForce|^RTX\d", device.name)


def _inside_links(collectives: Link, devices: Sequence[Device]) -> Links:
    return Links(collectives, direct_link(collectives) if all(map(has_peer_access, devices)) else TCP_STREAM)


def network_links(rate: float) -> Links:
    return Links(Link(rate, TCP_STREAM.latency), Link(rate, TCP_STREAM.latency, TCP_STREAM.rate))


def described_cluster(
    gpu_of_node: Sequence[Gpu],
    gpus_per_node: int,
    value_bytes: int,
    network_rate: float | None,
    gpu_rate: float | None = None,
) -> Cluster:
    nodes = [node for node in range(len(gpu_of_node)) for _ in range(gpus_per_node)]
    cluster = nominal_cluster(nodes, [gpu_of_node[node].device(value_bytes) for node in nodes])
    inside = _inside_links(PCIE._replace(rate=gpu_rate), cluster.devices) if gpu_rate else cluster.inside
    return replace(cluster, inside=inside, between=network_links(network_rate or UNMEASURED_NETWORK_RATE))
