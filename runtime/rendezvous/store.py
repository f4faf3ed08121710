"""Opens torch's store at MASTER_ADDR within a time limit, which its own client does not always keep."""

import socket
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from ...errors import UserError
from ..launch_environment import LOOPBACK, LaunchEnvironment

POLL_SECONDS = 0.05
SECONDS_A_TRY = 5
_OWNER = "shardline/owner"

Value = TypeVar("Value")


class Server:
    """A store in this process. torchrun's agent, if it runs here too and is given the port, uses the same one."""

    def __init__(self, port: int, one_node: bool) -> None:
        """Raises `OSError` if the port is taken."""
        listener = listen(port, one_node)
        self.port: int = listener.getsockname()[1]
        self.store = dist.TCPStore(
            LOOPBACK,
            self.port,
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
        )
        self._mark = uuid.uuid4().hex
        self.store.set(_OWNER, self._mark)

    def is_behind(self, client: dist.Store) -> bool:
        return bool(client.check([_OWNER])) and client.get(_OWNER).decode() == self._mark


def listen(port: int, one_node: bool) -> socket.socket:
    if one_node or not socket.has_dualstack_ipv6():
        return socket.create_server((LOOPBACK if one_node else "", port), backlog=socket.SOMAXCONN)
    return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN)


def connect(env: LaunchEnvironment, deadline: float, on_wait: Callable[[str], None]) -> dist.Store:
    address = LOOPBACK if env.one_node and not env.launcher_has_store else env.master_address
    where = f"{address}:{env.master_port}"
    refusals_end = time.monotonic() + SECONDS_A_TRY  # a proxy may lag
    while True:
        try:
            socket.create_connection((address, env.master_port), SECONDS_A_TRY).close()
            break
        except (OSError, UnicodeError) as error:
            # A launcher opens its store before it starts any rank, and never opens it again.
            if not (env.launcher_has_store and isinstance(error, ConnectionRefusedError)):
                refusals_end = time.monotonic() + SECONDS_A_TRY
            elif time.monotonic() > refusals_end:
                raise UserError(
                    f"{where} refuses connections. Node 0 has ended, and its output says why. If it still runs, "
                    "check that no firewall is between, and with the c10d rendezvous give each node --local-addr."
                ) from None
            if time.monotonic() > deadline:
                raise UserError(f"Nothing answers at {where} ({error}). {_advice(address)}") from None
            on_wait(f"node 0 at {where}")
            time.sleep(POLL_SECONDS)
    limit = timedelta(seconds=max(deadline - time.monotonic(), SECONDS_A_TRY))
    return ask(lambda: dist.TCPStore(address, env.master_port, timeout=limit), env, deadline)


def ask(question: Callable[[], Value], env: LaunchEnvironment, deadline: float) -> Value:
    """A call to a store. Over a dead link it would block until TCP gives up.

    If this raises, the call may still be under way. End the process with `leave` then: it aborts if the call returns
    while Python shuts down.
    """
    answer: Future[Value] = Future()

    def run() -> None:
        try:
            answer.set_result(question())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    where = f"{env.master_address}:{env.master_port}"
    try:
        return answer.result(max(deadline - time.monotonic(), SECONDS_A_TRY))
    except FutureTimeout:
        raise UserError(f"{where} does not answer. The link is down, or another program has that port.") from None
    except dist.DistError:
        raise UserError(f"{where} hung up. Node 0 has ended, and its output says why, or it is not node 0.") from None


def _advice(address: str) -> str:
    try:
        resolved = socket.getaddrinfo(address, None)[0][4][0]
    except (OSError, UnicodeError):
        return "Set MASTER_ADDR to node 0's IP address. With torchrun's c10d rendezvous, give each node --local-addr."
    loopback = f" Here that is this machine itself, {resolved}." * str(resolved).startswith("127.")
    return (
        f"Start node 0, and check that MASTER_ADDR is its address and that no firewall is between.{loopback} If it "
        "only comes late, raise SHARDLINE_START_TIMEOUT."
    )
