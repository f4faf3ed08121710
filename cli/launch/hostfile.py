"""DeepSpeed's hostfile, and its flags that choose among the hosts."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ...decoding import read_small_file
from ...errors import UserError

Hosts = dict[str, list[int]]  # each one's GPUs, in the order of nodes

MOST_SLOTS = 1024
_FLAGS = ("hostfile", "include", "exclude", "master_addr", "master_port", "ssh_port")
_NAME = r"(?:\w[\w.-]*@)?\w[\w.-]*"  # never an option of ssh
_LINE = re.compile(rf"({_NAME})\s+slots\s*=\s*(\d{{1,4}})(?:\s+max[_-]slots=\d+)?", re.ASCII)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}.")


def names_hosts(arguments: Sequence[str]) -> bool:
    return any(argument.partition("=")[0] in ("--hostfile", "--include", "--exclude") for argument in arguments)


def split_arguments(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The launcher's flags, and the job's arguments."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    for name in _FLAGS:
        spellings = {f"--{name}", f"--{name.replace('_', '-')}"}
        parser.add_argument(*spellings, dest=name, type=_port if "port" in name else str)
    flags, job = parser.parse_known_args(arguments)
    if flags.hostfile is None:
        raise UserError("--include and --exclude need a --hostfile. On one node, set CUDA_VISIBLE_DEVICES instead.")
    if flags.include and flags.exclude:
        raise UserError("--include and --exclude are both given. Keep one.")
    return flags, job


def read_hostfile(path: Path) -> Hosts:
    # A comment may be in any encoding.
    text = read_small_file(path, "hostfile", "Check the path.", "Check the path.", errors="replace")
    hosts: Hosts = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        match = _LINE.fullmatch(entry)
        if not match or not 0 < int(match[2]) <= MOST_SLOTS:
            raise UserError(
                f"{path}, line {number} is {entry[:80]!r}. Write a host and its GPUs, as in `node1 slots=8`."
            )
        if match[1] in hosts:
            raise UserError(f"{path}, line {number} names {match[1]} a second time. Keep one line for each host.")
        hosts[match[1]] = list(range(int(match[2])))
    if not hosts:
        raise UserError(f"{path} names no host. Write a line for each, such as `node1 slots=8`.")
    return hosts


def choose_hosts(hosts: Hosts, include: str | None, exclude: str | None) -> Hosts:
    """In the hostfile's order, as DeepSpeed has them."""
    if not (include or exclude):
        return hosts
    named = _named("--include" if include else "--exclude", include or exclude or "", hosts)
    chosen = {
        host: [gpu for gpu in gpus if (gpu in named.get(host, ())) == bool(include)] for host, gpus in hosts.items()
    }
    if not any(chosen.values()):
        raise UserError("--exclude leaves no GPU. Exclude less.")
    return {host: gpus for host, gpus in chosen.items() if gpus}


def _named(flag: str, text: str, hosts: Hosts) -> Hosts:
    by_name = {host.rpartition("@")[2]: host for host in hosts}  # here @ divides hosts, so a user cannot be named
    named: Hosts = {}
    for part in text.split("@"):
        name, colon, slots = (word.strip() for word in part.partition(":"))
        if name not in by_name:
            raise UserError(f"{flag} names `{name}`, but the hostfile has {', '.join(by_name)}. Write it as a:0,1@b.")
        host = by_name[name]
        numbers = {str(gpu): gpu for gpu in hosts[host]}
        for slot in (slot.strip() for slot in slots.split(",")) if colon else numbers:
            if slot not in numbers:
                raise UserError(
                    f"{flag} names GPU `{slot}` of {name}, which has 0 to {len(numbers) - 1}. Choose those."
                )
            named.setdefault(host, []).append(numbers[slot])
    return named


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"`{text}` is no port. Give a number from 1 to 65535")
    return int(text)
