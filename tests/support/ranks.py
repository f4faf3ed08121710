"""Runs a function as several real ranks. They fork from a server that has torch loaded, which saves seconds a rank."""

import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from shardline.runtime.probe import measure

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["support.preloaded"])


@dataclass
class Outcome:
    exit_codes: list
    outputs: list
    values: list

    @property
    def output(self):
        return "".join(self.outputs)


def reserve_port():
    """While the socket is open, the kernel picks its port for nothing else, but torch's store may listen on it."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


def python_path_with(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def _start_server():
    """Older Pythons do not give it `sys.path`, and it would silently preload nothing."""
    with mock.patch.dict(os.environ, PYTHONPATH=python_path_with(Path(__file__).parents[1])):
        multiprocessing.forkserver.ensure_running()


def run_ranks(count, function, *arguments, nodes=None, cwd=None, check=True):
    """`nodes` gives each rank's node. With `check`, the first failure stops the rest and fails the test."""
    _start_server()
    nodes = nodes or [0] * count
    with tempfile.TemporaryDirectory() as folder, reserve_port() as reservation:
        address, port = reservation.getsockname()
        shared = {**os.environ, "WORLD_SIZE": str(count), "MASTER_ADDR": address, "MASTER_PORT": str(port)}
        files = [Path(folder, str(rank)) for rank in range(count)]
        processes = []
        for rank, node in enumerate(nodes):
            place = {
                "RANK": rank,
                "GROUP_RANK": node,
                "LOCAL_RANK": nodes[:rank].count(node),
                "LOCAL_WORLD_SIZE": nodes.count(node),
            }
            environment = {**shared, **{name: str(value) for name, value in place.items()}}
            files[rank].touch()
            processes.append(_context.Process(target=_rank, args=(environment, cwd, files[rank], function, arguments)))
        try:
            for process in processes:
                process.start()
            while (alive := [process.sentinel for process in processes if process.is_alive()]) and not (
                check and any(process.exitcode for process in processes)
            ):
                multiprocessing.connection.wait(alive)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        results = [file.with_suffix(".pt") for file in files]
        outcome = Outcome(
            [process.exitcode for process in processes],
            [file.read_text() for file in files],
            [torch.load(result, weights_only=False) if result.exists() else None for result in results],
        )
    assert not check or outcome.exit_codes == [0] * count, f"exit codes {outcome.exit_codes}\n{outcome.output}"
    return outcome


def _rank(environment, cwd, log, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd or ".")
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    torch.set_num_threads(1)
    measure.LARGEST_MESSAGE = 2**20  # or timing loopback would take longer than most of these jobs
    torch.save(function(*arguments), log.with_suffix(".pt"))
