"""One rank with faked peers does the work of a real one."""

import math
from collections import Counter
from dataclasses import astuple
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from shardline.checkpoints_tools.hf_folder import read_json_object
from shardline.models.architecture import read_architecture
from shardline.parallel.fake_mesh import FakeMesh
from shardline.parallel.mesh import Layout, Mesh
from shardline.planner.spec.workload import Workload
from shardline.runtime.world import join_world
from shardline.training.engine.engine import Engine
from shardline.training.objectives.next_token import NextTokenLoss

from support.engine import ADAM, Setup, plan_of, random_steps
from support.plain import VOCABULARY
from support.ranks import run_ranks

NODES = [0, 0, 1, 1, 2, 2, 3, 3]


class Buffers(TorchDispatchMode):
    """Notes the buffers that collectives make in this thread, and spoils them, so that one left unfilled shows."""

    def __init__(self):
        super().__init__()
        self.shapes = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten.new_empty.default:
            self.shapes[tuple(result.shape)] += 1
            result.fill_(torch.nan)
        return result


def _two_steps(folder, mesh, compress):
    architecture = read_architecture(read_json_object(folder / "config.json"), "config.json", None)
    plan = plan_of(Setup(astuple(mesh.layout)[:3], rank_order=mesh.layout.rank_order), architecture, 40)
    engine = Engine(Workload(architecture, [], 40, compressed=compress, optimizer=ADAM), plan, mesh, torch.bfloat16)
    for held in engine.weights():
        held.value.normal_(std=0.05)
    engine.optimizer.publish_masters()
    with Buffers() as buffers:
        for examples in random_steps([[17, 40, 5, 23, 31, 30]] * 2, VOCABULARY):
            result = engine.compute_gradients(NextTokenLoss(examples))
            engine.update(result, 1e-3, 1.0)
            assert 0 < result.grad_norm < math.inf
    assert engine.optimizer.updates == 2
    assert all(parameter.data.isfinite().all() for parameter in engine.parameters)
    return buffers.shapes, [span[:2] for span in engine.timeline.take()]


def _real_rank(folder, layout, compress):
    world = join_world(use_cpu=True, timeout_seconds=300)
    return _two_steps(folder, Mesh(layout, world.device, world.timeout, NODES), compress)


def _each_rank_alone(folder, layout, compress):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh_of = partial(FakeMesh, layout, torch.device("cpu"), timedelta(), NODES)
    return [_two_steps(folder, mesh_of(rank), compress) for rank in range(8)]


@pytest.mark.parametrize(
    ("layout", "compress"),
    [(Layout(2, 2, 2, (5, 0, 3, 6, 7, 2, 1, 4)), False), (Layout(1, 2, 4, tuple(range(8))), True)],
    ids=["shuffled", "two-tiers-compressed"],
)
def test_a_lone_rank_has_the_buffers_and_spans_of_a_real_one_and_stays_finite(tiny_model, layout, compress):
    folder = tiny_model("qwen2-tied")
    real = run_ranks(8, _real_rank, folder, layout, compress, nodes=NODES).values
    assert all(shapes and spans for shapes, spans in real)
    assert run_ranks(1, _each_rank_alone, folder, layout, compress).values[0] == real
