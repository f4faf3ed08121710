"""Stages that copy from GPU to GPU. With one GPU they share it, which tests all but peer access itself."""

import os
from typing import ClassVar

import pytest
import torch

from shardline.parallel.comm import direct_links
from shardline.parallel.comm.control import Control
from shardline.parallel.comm.cuda_ipc import CudaMemory

from support.ranks import run_ranks
from support.stage_link import exchange, pipeline

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _as_launched(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    monkeypatch.setenv(direct_links.VARIABLE, "auto")


class Unreachable(CudaMemory):
    def export(self, address):
        return bytes(len(super().export(address)))


class Lossy(CudaMemory):
    def copy(self, target, source, size, stream):
        super().copy(target, source, size // 2, stream)


class Noting(CudaMemory):
    succeeded: ClassVar = []

    def _call(self, name, *arguments):
        super()._call(name, *arguments)
        self.succeeded.append(name)


def _exchange(memory_of_rank_1=CudaMemory):
    if os.environ["RANK"] == "1":
        direct_links.PEER_MEMORY["cuda"] = memory_of_rank_1
    mesh = pipeline(gpu=True)
    return mesh.direct_links.describe(), exchange(mesh)


def test_messages_of_any_size_arrive_in_order():
    for line, senders in run_ranks(3, _exchange).values:
        assert set(senders.values()) == {"DirectSender"}, line


@pytest.mark.parametrize(
    ("memory", "reason"), [(Unreachable, "cuIpcOpenMemHandle gave CUDA_ERROR_"), (Lossy, "a wrong checksum")]
)
def test_a_failed_trial_leaves_the_way_through_the_host_intact(memory, reason):
    for line, senders in run_ranks(2, _exchange, memory).values:
        assert reason in line
        assert set(senders.values()) == {"Sender"}


def _try_again_and_release():
    mesh = pipeline(gpu=True)
    direct_links.PEER_MEMORY["cuda"] = Noting
    links = direct_links.DirectLinks([(0, 1)], mesh.device, Control(mesh.timeout))
    links.release(links.pairs)
    return links.failures, [name for name in Noting.succeeded if name != "cuCtxSetCurrent"][-2:], exchange(mesh)


def test_a_trial_for_planning_gives_its_memory_back_and_leaves_other_links_alone():
    for failures, last_calls, senders in run_ranks(2, _try_again_and_release).values:
        assert not failures
        assert last_calls == ["cuIpcCloseMemHandle", "cuMemFree_v2"]
        assert set(senders.values()) == {"DirectSender"}
