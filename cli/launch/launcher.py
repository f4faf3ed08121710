"""Starts a node's ranks through torchrun, once all nodes have come, and ends with the cause of any failure."""

import os
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from torch.distributed.elastic.multiprocessing import SignalException

from ...errors import UserError
from ...runtime.launch_environment import LaunchEnvironment
from ...runtime.rendezvous.handshake import LEFT, Meeting, meet
from ...runtime.rendezvous.network import is_loopback, own_address_towards
from ...runtime.rendezvous.store import Server, ask
from ...runtime.supervision import leave
from ...runtime.timeouts import read_timeouts
from ...watch.fault import Fault, show
from .agent import run_agent
from .placement import Placement


def configure_torch() -> None:
    """Before it touches a GPU."""
    # Micro-batches of changing sizes would otherwise fragment the GPU's memory.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def tell_other_nodes(placement: Placement, problem: UserError) -> None:
    """That this one cannot start, and then ends it. They would otherwise wait for it, and not learn why."""
    if placement.nodes > 1 and not placement.rendezvous_id:
        _meet_or_leave(_environment_of(placement), read_timeouts().start, str(problem))


def launch(placement: Placement, command: Sequence[str], arguments: Sequence[str] = ()) -> NoReturn:
    """This process becomes torchrun's agent. `command` is what Python runs for each rank."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // placement.ranks_per_node)))
    env, seconds = _environment_of(placement), read_timeouts().start
    options: dict[str, object] = {"nproc-per-node": placement.ranks_per_node, "max-restarts": placement.max_restarts}
    meeting = None
    if placement.rendezvous_id:
        options |= _elastic_options(placement, seconds)
    else:
        meeting = _meet_other_nodes(env, seconds)
        options |= {"nnodes": env.size, "node-rank": env.rank, "master-addr": env.master_address}
        options |= {"master-port": meeting.server.port if meeting.server else env.master_port}

    failure = run_agent(env.node, options, command, arguments)
    if failure is None:
        leave(0)
    fault = failure.fault
    may_return = placement.max_restarts and fault.exit_status == 128 + signal.SIGTERM
    # Ranks that have not met yet have no watcher to tell them. A latecomer may be a mistake, and must not end the job.
    if meeting and meeting.members and not may_return:
        text = f"Node {env.node} (host {socket.gethostname()}) has ended. {fault.cause}"
        with suppress(UserError, SignalException):  # torchrun's handlers still stand, and raise that on Ctrl-C
            ask(lambda: meeting.store.set(LEFT, text), env, deadline=0)
    if not failure.reported:
        show(fault)
    leave(fault.exit_status)


def _meet_other_nodes(env: LaunchEnvironment, seconds: int) -> Meeting:
    """The agent finds the store that is then open in this process, and so listens only on loopback on one node."""
    meeting = _meet_or_leave(env, seconds)
    meeting.store.delete_key(LEFT)
    try:
        return replace(meeting, server=Server(env.master_port, one_node=True)) if env.one_node else meeting
    except OSError as error:
        raise UserError(f"Cannot listen on port {env.master_port}: {error.strerror}. Unset MASTER_PORT.") from None


def _meet_or_leave(env: LaunchEnvironment, seconds: int, problem: str | None = None) -> Meeting:
    """No orderly exit may follow: see `ask`."""
    try:
        return meet(env, "node", seconds, problem)
    except UserError as error:
        show(Fault(None, str(error)))
        leave(1)
    except KeyboardInterrupt:
        leave(128 + signal.SIGINT)


def _environment_of(placement: Placement) -> LaunchEnvironment:
    node, nodes = placement.node_rank, placement.nodes
    return LaunchEnvironment(node, nodes, 0, node, nodes == 1, placement.master_address, placement.master_port or 0)


def _elastic_options(placement: Placement, seconds: int) -> dict[str, object]:
    """torchrun would go by host names, both to find the master and to tell the others where a node is."""
    master = placement.master_address
    own = own_address_towards(master)
    try:
        is_master = is_loopback(own) or own in {found[4][0] for found in socket.getaddrinfo(master, None)}
    except (OSError, UnicodeError) as error:
        raise UserError(f"MASTER_ADDR is `{master}`, which is unknown here ({error}). Give an IP address.") from None
    hosts_it = is_master and not is_loopback(own)  # by a name that means loopback, torchrun knows it itself
    return {
        "nnodes": f"{placement.fewest_nodes or placement.nodes}:{placement.nodes}",
        "rdzv-backend": "c10d",
        "rdzv-id": placement.rendezvous_id,
        "rdzv-endpoint": f"{f'[{master}]' if ':' in master else master}:{placement.master_port}",
        "rdzv-conf": f"join_timeout={seconds},read_timeout={seconds}" + ",is_host=1" * hosts_it,
        "local-addr": master if is_master else own,
    }
