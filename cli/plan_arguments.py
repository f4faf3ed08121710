"""The arguments of `shardline plan`. Reading them needs no torch, so help and mistakes show at once."""

import argparse
import functools
from collections.abc import Sequence

from .checkpoint_arguments import whole_number
from .terminal import Parser


def read_plan_arguments(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Its own options, and the job's arguments."""
    parser = Parser(
        "shardline plan",
        usage="%(prog)s [JOB.yaml] [key=value | --key value]... --gpu NAME [options]",
        description="Predicts a job's best layouts on a cluster, from the model's config alone.",
        allow_abbrev=False,
    )
    add, positive = parser.add_argument, functools.partial(whole_number, 1)
    add("--nodes", type=positive, default=1, metavar="N", help="default 1")
    add("--gpus-per-node", type=positive, default=1, metavar="N", help="default 1")
    add("--gpu", required=True, metavar="NAME", help="such as A100-40G, or a name for each node: A100-80G,A10")
    add("--link", metavar="RATE", help="of a node to the others, each way, such as 150MB/s or 25Gbit/s")
    add("--gpu-link", metavar="RATE", help="of a GPU inside its node (default: its NVLink, or PCIe)")
    add("--host-memory", metavar="SIZE", help="free on each node, such as 256GB, for offloading (default: enough)")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--rehearse", action="store_true", help="run ranks of the best plan on this machine's GPU, one at a time")
    add(
        "--rank",
        type=functools.partial(whole_number, 0),
        action="append",
        metavar="R",
        help="a rank to rehearse; repeat it for more (default: one of the first stage and one of the last)",
    )
    options, job = parser.parse_known_args(arguments)
    if options.nodes > 1 and not options.link:
        parser.error("several nodes need --link RATE, such as 150MB/s or 25Gbit/s. `shardline netcheck` measures it")
    if options.rank and not options.rehearse:
        parser.error("--rank needs --rehearse")
    return options, job
