"""A start that cannot succeed ends on every node, and says why."""

import gc
import json
import os
import re
import shutil
import signal
import socket
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from shardline.cli.main import main
from shardline.runtime.rendezvous import roster
from shardline.runtime.world import join_world

from support.cluster import ADDRESSES, ended, eventually
from support.jobs import REFERENCE, ROOT, job_arguments, logged, run_on_nodes, train_own_job
from support.ranks import run_ranks

pytestmark = pytest.mark.slow


@pytest.fixture
def job(long_job):
    return job_arguments((1, 2, 1), **long_job, output_dir="out")


def with_changes(changes, arguments):
    """`changes` are variables, by rank. None stands for a rank that never comes."""
    own = changes.get(int(os.environ["RANK"]), {})
    if own is not None:
        os.environ.update(own)
        roster.__version__ = own.get("VERSION", roster.__version__)
        torch.__version__ = own.get("TORCH_VERSION", torch.__version__)
        main(["train", *arguments])


def test_two_nodes_that_claim_rank_0(wired, job):
    ended(nodes := wired.train_on_both(job, NODE_RANK=0), 1)
    for node in nodes:
        assert re.search("Both host a .* and host b .* claim to be node 0. .* own NODE_RANK", node.last_line)


def test_a_node_that_never_comes(loopback, job):
    ended(nodes := loopback.train_on_both(job, NNODES=3, SHARDLINE_START_TIMEOUT=12), 1)
    for node in nodes:
        assert re.search(
            r"After 12 s, node 2 of 3 has not come. These have: node 0 \(host .*\), node 1 \(.* its own NODE_RANK, "
            f"MASTER_ADDR=127.0.0.1 and MASTER_PORT={loopback.port}",
            node.last_line,
        )


def test_a_master_that_never_comes(loopback, job):
    ended([node := loopback.train(1, job, SHARDLINE_START_TIMEOUT=3)], 1)
    assert re.search(f"Nothing answers at 127.0.0.1:{loopback.port} .* MASTER_ADDR .* machine itself", node.last_line)


def test_a_job_that_one_node_cannot_read_stops_the_other(loopback, job):
    ended(nodes := [loopback.train(0, job), loopback.train(1, [*job, "lerning_rate=1"])], 1)
    assert all("Did you mean `learning_rate`" in node.last_line for node in nodes)
    assert "Node 1 (host " in nodes[0].output


def test_a_rank_that_is_killed_before_it_has_met_the_others(loopback, job):
    nodes = loopback.train_on_both(job)
    eventually(nodes[1].ranks)[1].kill()
    ended(nodes, 1)
    assert all("Rank 1: Its process was killed by SIGKILL" in node.last_line for node in nodes)


def test_a_port_that_another_program_has(loopback, job):
    with socket.create_server(("127.0.0.1", 0)) as other:
        ended([node := loopback.train(0, job, MASTER_PORT=other.getsockname()[1])], 1)
    assert re.search("Cannot listen on port .* set another MASTER_PORT", node.last_line)


@pytest.mark.parametrize(
    ("ranks", "changes", "message"),
    [
        (2, {1: {"RANK": "0"}}, "claim to be rank 0. Give each rank its own RANK"),
        (3, {2: {"RANK": "1"}}, "claim to be rank 1"),
        (2, {1: {"WORLD_SIZE": "3"}}, r"WORLD_SIZE is 3 on rank 1 \(node 1, host .*\), and 2 on rank 0"),
        (2, {1: {"VERSION": "0.0.1"}}, r"Shardline is 0.0.1 on rank 1 \(node 1"),
        (2, {1: {"TORCH_VERSION": "2.99.0+cpu"}}, r"torch is 2.99 on rank 1 \(node 1"),
        (2, {1: {"GLOO_SOCKET_IFNAME": "eth9"}}, r"on rank 1 .* is `eth9`, but this node's interfaces are lo"),
        (3, {1: None}, r"After 4 s, rank 1 of 3 has not come. These have: rank 0 \(.*\), rank 2 \(node 2"),
    ],
)
def test_ranks_that_do_not_belong_together(job, tmp_path, monkeypatch, ranks, changes, message):
    monkeypatch.setenv("SHARDLINE_START_TIMEOUT", "4")
    outcome = run_ranks(ranks, with_changes, changes, job, nodes=list(range(ranks)), cwd=tmp_path, check=False)
    for rank in (rank for rank in range(ranks) if changes.get(rank, {}) is not None):
        assert outcome.exit_codes[rank] == 1
        assert re.search(message, outcome.outputs[rank].splitlines()[-1]), outcome.output
    assert not (tmp_path / "out").exists()


def test_a_master_address_that_passes_on_one_port_only(wired, job):
    proxy = wired.start(1, [sys.executable, ROOT / "tests" / "support" / "proxy.py", ADDRESSES[0], wired.port])
    proxy.wait_for("listening")
    nodes = wired.train_on_both([*job, "max_steps=2"], MASTER_ADDR=ADDRESSES[1])
    ended(nodes)
    # Each node is known by its own address, and not by the proxy's.
    assert all(re.search(rf"Node {node}: .*{address}", nodes[1].output) for node, address in enumerate(ADDRESSES))
    assert logged(wired.folders[0] / "out", "step") == [2]


def after_strangers(arguments):
    if os.environ["RANK"] == "1":
        store = torch.distributed.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        door = json.loads(store.get("shardline/door/rank"))
        wrong = json.dumps({"token": door["token"], "member": "no member"}).encode()
        strangers = [socket.create_connection(("127.0.0.1", door["port"])) for _ in range(6)]
        for stranger, words in zip(
            strangers, [b"", b"GET / HTTP/1.1\r\n\r\n", b"[1]\n", b"{", b'{"token": 1}\n', wrong + b"\n"], strict=True
        ):
            stranger.sendall(words)
        time.sleep(0.5)
    main(["train", *arguments])


def test_strangers_at_the_door_are_ignored(job, tmp_path):
    output = run_ranks(2, after_strangers, job, cwd=tmp_path).output
    assert "Ranks: 2 x CPU" in output
    assert "Traceback" not in output
    run_ranks(2, main, ["train", *job, "output_dir=alone"], cwd=tmp_path)
    assert logged(tmp_path / "out", "loss") == logged(tmp_path / "alone", "loss")


@pytest.fixture
def copies(tmp_path):
    """Each node has its own model and folder of texts, whose files were made in opposite orders."""
    lines = (REFERENCE / "data" / "text.jsonl").read_bytes().splitlines(keepends=True)
    folders = [tmp_path / "node0", tmp_path / "node1"]
    for folder, order in zip(folders, ([0, 1, 2], [2, 1, 0]), strict=True):
        shutil.copytree(REFERENCE / "models" / "qwen2", folder / "model")
        (folder / "texts").mkdir()
        for part in order:
            (folder / "texts" / f"{part}.jsonl").write_bytes(b"".join(lines[part::3]))
    return folders


TEXT_JOB = {"model_name_or_path": "model", "dataset": "texts", "cutoff_len": 64, "global_batch_size": 4, "max_steps": 3}


def listing_backwards(arguments):
    def backwards(path):
        with scandir(path) as entries:
            yield from sorted(entries, key=lambda entry: entry.name, reverse=reverse)

    class Entries(list):
        __enter__, __exit__ = lambda self: self, lambda *_: None

    reverse, scandir, listdir = os.environ["RANK"] == "1", os.scandir, os.listdir
    os.listdir = lambda path=".": sorted(listdir(path), reverse=reverse)
    os.scandir = lambda path=".": Entries(backwards(path)) if "texts" in str(path) else scandir(path)
    main(arguments)


def test_files_that_are_listed_in_another_order_give_the_same_batches(copies):
    run_on_nodes(copies, (1, 1, 2), listing_backwards, **TEXT_JOB, output_dir="two")
    run_on_nodes(copies[1:], (1, 1, 1), **TEXT_JOB, output_dir="one")
    assert logged(copies[0] / "two", "loss") == pytest.approx(logged(copies[1] / "one", "loss"), abs=1e-5)


def refusals(copies):
    outcome = run_on_nodes(copies, (1, 2, 1), **TEXT_JOB, output_dir="out", overwrite_output_dir=True, check=False)
    assert outcome.exit_codes == [1, 1]
    assert "Plan:" not in outcome.output
    return [output.splitlines()[-1] for output in outcome.outputs]


def test_one_changed_byte_of_the_data(copies):
    file = copies[1] / "texts" / "1.jsonl"
    file.write_bytes(file.read_bytes().replace(b" a", b" o", 1))
    assert all("The data on node 1 (rank 1) differs" in line for line in refusals(copies))


def test_one_changed_bit_of_the_weights_even_after_a_start_has_compared_them(copies):
    run_on_nodes(copies, (1, 2, 1), **TEXT_JOB, output_dir="out")
    file, name = copies[1] / "model" / "model.safetensors", "model.layers.0.mlp.up_proj.weight"
    weights = {key: value.clone() for key, value in load_file(file).items()}
    weights[name].view(torch.uint8)[0, 0] ^= 1
    save_file(weights, file)
    assert all(f"The weight {name} (float32) on node 1 differs from node 0's" in line for line in refusals(copies))


def test_a_changed_learning_rate_or_a_job_that_one_rank_cannot_read(job, tmp_path):
    for change, message in (("learning_rate=1e-4", "`learning_rate` on node 1"), ("seed=x", "`seed` is 'x'")):
        outcome = run_ranks(2, train_own_job, [job, [*job, change]], nodes=[0, 1], cwd=tmp_path, check=False)
        for output in outcome.outputs:
            assert re.search(rf"error on rank 1 \(node 1, host .*\), while starting: .*{message}", output, re.DOTALL)


def test_ctrl_c_ends_a_node_that_waits(loopback, job):
    node = loopback.train(0, job)
    eventually(lambda: any(each.net_connections() for each in loopback.processes()))
    node.process.send_signal(signal.SIGINT)
    ended([node], 130)
    assert "Traceback" not in node.output


STORE = """
import sys, time, torch
store = torch.distributed.TCPStore("127.0.0.1", int(sys.argv[1]), is_master=True, wait_for_workers=False)
print("listening", flush=True)
time.sleep(600)
"""
WAKES_THE_STORE_AS_PYTHON_SHUTS_DOWN = """
import os, signal, sys, time
from shardline.cli.main import main

class Alarm:
    def __del__(self, kill=os.kill, sleep=time.sleep, store=int(sys.argv[1]), wake=signal.SIGCONT):
        kill(store, wake)
        sleep(2)

sys.alarm = Alarm()
main(sys.argv[2:])
"""


@pytest.mark.parametrize(
    ("mistakes", "interrupt", "status"), [([], True, 130), (["lerning_rate=1"], True, 130), (["seed=x"], False, 1)]
)
def test_an_answer_that_comes_too_late_does_not_crash_the_launcher(loopback, job, mistakes, interrupt, status):
    store = loopback.start(0, [sys.executable, "-c", STORE, loopback.port])
    store.wait_for("listening")
    store.process.send_signal(signal.SIGSTOP)
    words = [sys.executable, "-c", WAKES_THE_STORE_AS_PYTHON_SHUTS_DOWN, store.process.pid, "train", *job, *mistakes]
    node = loopback.start(1, words, NNODES=2, NODE_RANK=1, MASTER_ADDR="127.0.0.1", MASTER_PORT=loopback.port)
    if interrupt:
        eventually(psutil.Process(node.process.pid).net_connections, lambda: node.output)
        time.sleep(0.5)
        node.process.send_signal(signal.SIGINT)
    ended([node], status)
    assert interrupt or "`seed` is 'x'" in node.last_line


def connect_after_dropping_the_world():
    join_world(use_cpu=True, timeout_seconds=20)
    gc.collect()
    dist.barrier()
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total, group=dist.new_group())
    return total.item()


def test_the_store_stays_open_for_groups_that_connect_late():
    assert run_ranks(2, connect_after_dropping_the_world).values == [3, 3]
