"""Starts a node's ranks through torchrun, once all nodes have come, and ends with the cause of any failure."""

import logging
import os
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from ..errors import UserError
from ..training.handshake import LEFT, meet
from ..training.network import is_loopback, own_address_towards
from ..training.place import Place
from ..training.store import Server, ask
from ..training.supervision import leave
from ..training.timeouts import read_timeouts
from ..watch.fault import Fault, show
from ..watch.process import ending
from .placement import Placement

SECONDS_FOR_A_REPORT = 2  # from the watcher of a rank that was killed


def configure_torch() -> None:
    """Before it touches a GPU."""
    # Micro-batches of changing sizes would otherwise fragment the GPU's memory.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # The kernels are few and small, and a pool of compilers for each rank takes longer to start than they to build.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def tell_other_nodes(placement: Placement, problem: UserError) -> None:
    """That this one cannot start. They would otherwise wait for it, and not learn why."""
    if placement.nodes > 1 and not placement.rendezvous_id:
        with suppress(UserError):
            meet(_place_of(placement), "node", read_timeouts().start, str(problem))


def launch(placement: Placement, command: Sequence[str], arguments: Sequence[str] = ()) -> NoReturn:
    """This process becomes torchrun's agent. `command` is what Python runs for each rank."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // placement.ranks_per_node)))
    place, seconds = _place_of(placement), read_timeouts().start
    options: dict[str, object] = {"nproc-per-node": placement.ranks_per_node, "max-restarts": placement.max_restarts}
    store: dist.Store | None = None
    if placement.rendezvous_id:
        options |= _elastic_options(placement, seconds)
    else:
        # The agent finds the store that is open in this process, and so listens only on loopback on one node.
        try:
            meeting = meet(place, "node", seconds)
            server = Server(place.master_port, one_node=True) if placement.nodes == 1 else meeting.server
        except OSError as error:
            raise UserError(
                f"Cannot listen on port {place.master_port}: {error.strerror}. Unset MASTER_PORT."
            ) from None
        except UserError as error:
            _end(Fault(None, str(error)))
        store = meeting.store
        store.delete_key(LEFT)
        port = server.port if server else place.master_port
        options |= {"nnodes": place.size, "node-rank": place.rank, "master-addr": place.master_address}
        options |= {"master-port": port}

    fault, reported = _run_torchrun(placement, options, command, arguments)
    if fault is None:
        leave(0)
    may_return = placement.max_restarts and fault.exit_status == 128 + signal.SIGTERM
    if store and not may_return:  # ranks that have not met yet have no watcher to tell them
        text = f"Node {place.node} (host {socket.gethostname()}) has ended. {fault.cause}"
        with suppress(UserError):
            ask(lambda: store.set(LEFT, text), place, deadline=0)
    if reported:
        leave(fault.exit_status)
    _end(fault)


def _place_of(placement: Placement) -> Place:
    node, nodes = placement.node_rank, placement.nodes
    return Place(node, nodes, 0, node, nodes == 1, placement.master_address, placement.master_port or 0)


def _elastic_options(placement: Placement, seconds: int) -> dict[str, object]:
    """torchrun would go by host names, both to find the master and to tell the others where a node is."""
    master = placement.master_address
    own = own_address_towards(master)
    try:
        is_master = is_loopback(own) or own in {found[4][0] for found in socket.getaddrinfo(master, None)}
    except (OSError, UnicodeError) as error:
        raise UserError(f"MASTER_ADDR is `{master}`, which is unknown here ({error}). Give an IP address.") from None
    return {
        "nnodes": f"{placement.fewest_nodes or placement.nodes}:{placement.nodes}",
        "rdzv-backend": "c10d",
        "rdzv-id": placement.rendezvous_id,
        "rdzv-endpoint": f"{f'[{master}]' if ':' in master else master}:{placement.master_port}",
        "rdzv-conf": f"join_timeout={seconds},read_timeout={seconds}"
        + ",is_host=1" * (is_master and not is_loopback(own)),
        "local-addr": master if is_master else own,
    }


def _run_torchrun(
    placement: Placement, options: dict[str, object], command: Sequence[str], arguments: Sequence[str]
) -> tuple[Fault | None, bool]:
    """Why the node failed, and whether a watcher has said so."""
    from torch.distributed import run as torchrun  # ranks have no use for it

    if "LOGLEVEL" not in os.environ:  # its account of the ranks' deaths would bury their cause
        for name in [name for name in logging.root.manager.loggerDict if name.startswith("torch.distributed.elastic")]:
            logging.getLogger(name).setLevel(logging.CRITICAL)
    signal.signal(signal.SIGTERM, _let_ranks_save)
    options = options | {"signals-to-handle": "SIGINT,SIGHUP,SIGQUIT"}
    parsed = torchrun.parse_args([*(f"--{name}={value}" for name, value in options.items()), *command])
    # Its parser would take some of the job's flags for its own, and it fills in arguments as templates.
    parsed.training_script_args += [argument.replace("$", "$$") for argument in arguments]
    place = f"on node {placement.node_rank} (host {socket.gethostname()})"
    try:
        torchrun.run(parsed)
    except ChildFailedError as error:
        rank, first = min(error.failures.items(), key=lambda item: item[1].exitcode == -signal.SIGTERM)
        reported = _is_reported([Path(failure.error_file) for failure in error.failures.values()])
        status = first.exitcode if first.exitcode > 128 else ending(rank, first.exitcode).exit_status
        return Fault(rank, f"Rank {rank}: {ending(rank, first.exitcode).cause}", status, place=place), reported
    except SignalException as error:
        return Fault(None, f"It got {error.sigval.name}.", 128 + error.sigval, place=place), False
    except (dist.DistError, RendezvousError) as error:
        cause = f"torchrun lost the other nodes, whose output may say why. {type(error).__name__}: {error}"
        return Fault(None, cause.partition("\n")[0], place=place), False
    return None, False


def _let_ranks_save(number: int, _: object) -> NoReturn:
    """In place of torchrun's handler, which kills them after 30 s. Their watchers see to it that they end."""
    signal.signal(number, lambda *_: None)
    ranks = psutil.Process().children()
    for rank in ranks:
        rank.send_signal(number)
    while any(rank.status() != psutil.STATUS_ZOMBIE for rank in ranks):  # only torchrun collects them
        time.sleep(0.1)
    raise SignalException(f"Got signal {number}", signal.Signals(number))


def _is_reported(error_files: Sequence[Path]) -> bool:
    deadline = time.monotonic() + SECONDS_FOR_A_REPORT
    while not (found := any(file.is_file() for file in error_files)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return found


def _end(fault: Fault) -> NoReturn:
    show(fault)
    leave(fault.exit_status)
