"""Chooses the network interface, unless the user has."""

import os
import socket

import psutil
import torch.distributed as dist


def choose_interface(store: dist.Store, rank: int, size: int, one_node: bool) -> None:
    """Left to itself, gloo takes the address of the host's name, which is often loopback."""
    interfaces = psutil.net_if_addrs()
    if one_node:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if "lo" in interfaces else ():
            os.environ.setdefault(name, "lo")
        return
    address = _own_address_towards(os.environ["MASTER_ADDR"])
    store.set(f"shardline/address/{rank}", address)
    if address.startswith("127."):  # the master may know its own name as loopback; the other nodes know better
        others = (store.get(f"shardline/address/{other}").decode() for other in range(size))
        remote = (other for other in others if other and not other.startswith("127."))
        address = next(map(_own_address_towards, remote), address)
    by_route = [name for name, found in interfaces.items() if any(own.address == address for own in found)]
    for_nccl = os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=")
    if chosen := [for_nccl] if for_nccl in interfaces else by_route:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", chosen[0])
    if for_gloo := os.environ.get("GLOO_SOCKET_IFNAME"):  # NCCL's own choice may be a bridge that leads nowhere
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={for_gloo}")


def _own_address_towards(host: str) -> str:
    """Empty where there is no IPv4 route."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))  # sends nothing; only looks up the route
            return str(probe.getsockname()[0])
    except OSError:
        return ""
