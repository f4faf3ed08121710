"""What those who came to a handshake say of themselves, and what is wrong with that."""

import socket
from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import BaseModel

from ... import __version__
from ...watch.fault import Member
from ..launch_environment import LaunchEnvironment
from .network import own_address_towards

Unit = Literal["node", "rank"]  # the launchers of all nodes meet, and then their ranks

_VARIABLES = {"node": ("NODE_RANK", "NNODES"), "rank": ("RANK", "WORLD_SIZE")}
_NAMES_SHOWN = 16


class Hello(BaseModel):
    """Later versions must keep reading these fields, or they could not say that the versions differ."""

    member: Member
    size: int
    versions: dict[str, str]
    problem: str | None  # why it cannot start

    @classmethod
    def of(cls, env: LaunchEnvironment, problem: str | None) -> "Hello":
        address = own_address_towards(env.master_address)
        member = Member(env.rank, env.node, env.local_rank, socket.gethostname(), address)
        # Ranks shuffle the examples by themselves, which another release of torch may do in another way.
        versions = {"Shardline": __version__, "torch": ".".join(torch.__version__.split(".")[:2])}
        return cls(member=member, size=env.size, versions=versions, problem=problem)

    @property
    def host(self) -> str:
        return f"host {self.member.host}" + f" at {self.member.address}" * bool(self.member.address)

    def name(self, unit: Unit) -> str:
        return f"node {self.member.node} ({self.host})" if unit == "node" else str(self.member)


def what_is_wrong(hellos: Sequence[Hello], unit: Unit) -> str | None:
    """The first is rank 0's."""
    first, (own_variable, size_variable) = hellos[0], _VARIABLES[unit]
    claims: dict[int, Hello] = {}
    for hello in hellos:
        name, rank = hello.name(unit), hello.member.rank
        if hello.problem:
            return f"{name[0].upper()}{name[1:]} cannot start. {hello.problem}"
        for program, version in first.versions.items():
            if (theirs := hello.versions.get(program)) != version:
                return f"{program} is {theirs} on {name}, and {version} on {first.name(unit)}. Install the same on all."
        if hello.size != first.size or not 0 <= rank < first.size:
            return (
                f"{size_variable} is {hello.size} on {name}, and {first.size} on {first.name(unit)}. Make them agree."
            )
        if (other := claims.setdefault(rank, hello)) is not hello:
            return (
                f"Both {other.host} and {hello.host} claim to be {unit} {rank}. Give each {unit} its own "
                f"{own_variable}, from 0 to {first.size - 1}."
            )
    return None


def who_is_missing(hellos: Sequence[Hello], unit: Unit) -> str:
    missing = sorted(set(range(hellos[0].size)) - {hello.member.rank for hello in hellos})
    return f"{unit} {_some([str(rank) for rank in missing])}"


def why_not_all_came(hellos: Sequence[Hello], unit: Unit, env: LaunchEnvironment, seconds: float) -> str:
    came = [hello.name(unit) for hello in sorted(hellos, key=lambda hello: hello.member.rank)]
    return (
        f"After {seconds:g} s, {who_is_missing(hellos, unit)} of {env.size} has not come. These have: {_some(came)}. "
        f"Start every node with its own NODE_RANK, MASTER_ADDR={env.master_address} and MASTER_PORT="
        f"{env.master_port}, and look at its output. If it only comes late, raise SHARDLINE_START_TIMEOUT."
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN} more" * bool(names[_NAMES_SHOWN:])
