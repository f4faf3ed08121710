"""Chooses the network interface, unless the user has."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress

import psutil

from ...errors import UserError


def choose_interface(own: str, everyone: Sequence[str], one_node: bool) -> None:
    """Given the ranks' addresses on their routes to node 0.

    Left to itself, gloo takes the address of the host's name, which is often loopback.
    """
    interfaces = psutil.net_if_addrs()
    for name in filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")):
        if name not in interfaces:
            raise UserError(
                f"GLOO_SOCKET_IFNAME is `{name}`, but this node's interfaces are {', '.join(interfaces)}. Correct it, "
                "or unset it to have one chosen by route."
            )
    if one_node:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if "lo" in interfaces else ():
            os.environ.setdefault(name, "lo")
        return
    if is_loopback(own):  # the master may know its own name as loopback; the other nodes know better
        own = next((own_address_towards(other) for other in everyone if other and not is_loopback(other)), own)
    by_route = [name for name, found in interfaces.items() if any(each.address == own for each in found)]
    for_nccl = os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=")
    if chosen := [for_nccl] if for_nccl in interfaces else by_route or ["lo"] * is_loopback(own):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", chosen[0])
    if for_gloo := os.environ.get("GLOO_SOCKET_IFNAME"):  # NCCL's own choice may be a bridge that leads nowhere
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={for_gloo}")


def interface_in_use() -> tuple[str, str]:
    """Its name and its IPv4 address. Either may be unknown, and is then empty."""
    name = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    addresses = (each.address for each in psutil.net_if_addrs().get(name, []) if each.family == socket.AF_INET)
    return name, next(addresses, "")


def own_address_towards(host: str) -> str:
    """Empty where there is no route."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError, UnicodeError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))  # sends nothing; only looks up the route
            return str(probe.getsockname()[0])
    return ""


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"
