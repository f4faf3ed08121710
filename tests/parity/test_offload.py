"""The optimizer in host memory. On the CPU it takes the same path through its buffers, without streams."""

import json
import os
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from shardline.cli.main import main
from shardline.optim import adamw, cpu_adamw
from shardline.optim.optimizer import Operands
from shardline.runtime import host
from shardline.runtime.world import join_world
from shardline.training.job_keys import read_settings

from support.adapters import save_adapter, with_adapter
from support.engine import Setup, random_steps, shardline_trace
from support.jobs import job_arguments, logged, read_state, run_job
from support.plain import VOCABULARY, assert_same_training, plain_trace
from support.ranks import run_ranks

STEPS = random_steps([[17, 40, 5, 23], [33, 9, 21], [11, 25, 36, 8]], VOCABULARY)
OFFLOADED = Setup(offload_optimizer=True, buffer_size=1000)


@pytest.mark.parametrize(
    ("kind", "setup"),
    [
        ("llama-biases", OFFLOADED),
        ("qwen3", replace(OFFLOADED, buffer_size=None)),
        ("qwen2-tied", replace(OFFLOADED, layout=(2, 2, 2))),
    ],
    ids=str,
)
def test_offloaded_training_is_that_of_transformers(tiny_model, kind, setup):
    assert_same_training(shardline_trace(tiny_model(kind), STEPS, setup), plain_trace(tiny_model(kind), STEPS))


@pytest.mark.skipif(bool(cpu_adamw.why_building_fails()), reason="needs a C compiler with OpenMP")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_kernel_takes_the_steps_of_torch_in_fp64_and_stays_within_its_tensors(dtype):
    torch.manual_seed(0)
    sizes = [1, 63, 200, 1, 2 * cpu_adamw.CHUNK + 77, 5]  # only some are aligned. The last is left out
    master, grad, mean, mean_square = whole = torch.zeros(4, sum(sizes))
    weights, exact = torch.zeros(sum(sizes), dtype=dtype), master.normal_().double()[:-5]
    master[-5:] = 0
    parts = list(map(Operands.of, *(tensor.split(sizes) for tensor in (*whole, weights))))
    update = adamw.AdamW(0.8, 0.9, 1e-3, 0.1, own_cpu_kernel=True).updater(parts[:-1], decayed=True, offloaded=True)
    optimizer = torch.optim.AdamW([exact], 0.01, (0.8, 0.9), 1e-3, 0.1)
    for number in (1, 2, 3):
        exact.grad = grad.normal_().double()[:-5] / 3
        optimizer.step()
        update(number, 0.01, 3)
    expected = [exact, optimizer.state[exact]["exp_avg"], optimizer.state[exact]["exp_avg_sq"]]
    torch.testing.assert_close([x[:-5].double() for x in (master, mean, mean_square)], expected, rtol=1e-6, atol=1e-7)
    assert torch.equal(weights, master.to(dtype))
    assert not any(tensor[-5:].any() for tensor in (master, mean, mean_square))


def test_one_rank_without_a_compiler_makes_all_use_torchs_update(long_job, tmp_path):
    arguments = job_arguments((2, 1, 1), output_dir=tmp_path / "offloaded", offload_optimizer=True, **long_job)
    assert "so torch's slower one runs" in run_ranks(2, _train_without_a_compiler_on_rank_1, arguments).output
    run_job((2, 1, 1), output_dir=tmp_path / "plain", **long_job)
    assert logged(tmp_path / "offloaded", "loss") == pytest.approx(logged(tmp_path / "plain", "loss"), abs=1e-6)


def _train_without_a_compiler_on_rank_1(arguments):
    if os.environ["RANK"] == "1":
        os.environ["CC"] = "/no/such/compiler"
        cpu_adamw._kernel.cache_clear()
    cpu_adamw.in_one_pass = None
    main(["train", *arguments])


def test_a_stage_with_nothing_to_train_offloads_nothing(tiny_model, tmp_path):
    model = tiny_model("llama")
    adapter = save_adapter(tmp_path, model, target_modules=["v_proj", "down_proj"], layers_to_transform=[3])
    ours = shardline_trace(model, STEPS, replace(OFFLOADED, layout=(1, 2, 1), adapter=adapter))
    assert_same_training(ours, plain_trace(model, STEPS, load=with_adapter(adapter)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_weights_are_the_rounded_masters(tiny_model, dtype):
    setup = replace(OFFLOADED, layout=(1, 1, 2), dtype=dtype)
    offloaded, plain = (
        shardline_trace(tiny_model("llama"), STEPS[:1], replace(setup, offload_optimizer=choice))
        for choice in (True, False)
    )
    assert offloaded.losses == plain.losses
    torch.testing.assert_close(offloaded.weights, plain.weights, rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("first", [True, False], ids=["to-plain", "to-offloaded"])
def test_a_checkpoint_moves_between_offloaded_and_plain_runs(long_job, tmp_path, first):
    whole, rest = tmp_path / "whole", tmp_path / "rest"
    run_job((1, 1, 2), output_dir=whole, save_steps=3, offload_optimizer=first, **long_job)
    keys = {"resume_from_checkpoint": whole / "checkpoint-3", "offload_optimizer": not first}
    assert "as `offload_optimizer` has changed" in run_job((1, 1, 2), output_dir=rest, **keys, **long_job).output
    assert [read_state(folder)["plan"]["offload_optimizer"] for folder in (whole, rest)] == [first, not first]
    assert logged(rest, "loss") == pytest.approx(logged(whole, "loss"), abs=1e-6)
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (rest, whole)))


@pytest.mark.parametrize(
    ("zero", "keys", "expected"),
    [
        ({"offload_optimizer": {"device": "cpu", "pin_memory": True}}, {}, "auto"),
        ({"offload_optimizer": {"device": "nvme"}}, {}, "auto"),
        ({"cpu_offload": True}, {}, "auto"),
        ({"offload_optimizer": {"device": "none"}, "offload_param": {"device": "cpu"}}, {}, False),
        ({"offload_optimizer": {"device": "cpu"}}, {"offload_optimizer": "false"}, False),
        ({"offload_optimizer": {"device": "cpu"}}, {"offload_optimizer": True}, True),
        ({}, {"offload_optimizer": "auto"}, "auto"),
    ],
    ids=str,
)
def test_a_deepspeed_file_permits_it_and_the_job_has_the_last_word(tmp_path, zero, keys, expected):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2, **zero}}))
    job = {"model_name_or_path": "m", "dataset": "d", "output_dir": "o", "deepspeed": str(tmp_path / "ds.json")}
    assert read_settings(job | keys)[0].offload_optimizer == expected


def _threads(cores_by_rank, at_first, cgroup):
    host._folders = lambda controller: [(cgroup, False), (cgroup, True)]
    os.sched_getaffinity = lambda _: cores_by_rank[int(os.environ["RANK"])]
    torch.set_num_threads(at_first)
    world = join_world(use_cpu=True, timeout_seconds=60)
    host.take_share_of_cores(world.control, world.node, world.local_size)
    return torch.get_num_threads()


@pytest.mark.parametrize(
    ("cores", "nodes", "at_first", "limits", "expected"),
    [
        ([range(8)] * 3, [0, 0, 1], 1, {"cpu.max": "max 100000"}, [4, 4, 8]),
        ([range(3), range(3, 5)], [0, 0], 1, {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, [3, 2]),
        ([range(8)], [0], 2, {}, [2]),
        ([range(64)] * 2, [0, 0], 1, {"cpu.max": "600000 100000"}, [3, 3]),
        ([range(64)], [0], 8, {"cpu.cfs_quota_us": "250000", "cpu.cfs_period_us": "100000"}, [2]),
    ],
)
def test_ranks_that_torchrun_gave_one_thread_share_out_the_cores(tmp_path, cores, nodes, at_first, limits, expected):
    for name, text in limits.items():
        (tmp_path / name).write_text(text)
    assert run_ranks(len(nodes), _threads, cores, at_first, tmp_path, nodes=nodes).values == expected
