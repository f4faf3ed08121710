"""The arguments of `convert`, `merge` and `verify`. Reading them needs no torch, so help and mistakes show at once."""

import argparse
import functools
import math
from collections.abc import Sequence

from .terminal import Parser

COMMANDS = {
    "convert": "Cuts a Hugging Face model, other shards or a checkpoint into shards.",
    "merge": "Joins shards or a checkpoint into a Hugging Face model.",
    "verify": "Compares two models in any form, tensor by tensor and by their logits. Exits with 1 if they differ.",
}


def read_arguments(command: str, arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser(f"shardline {command}", description=COMMANDS[command], allow_abbrev=False)
    add, positive = parser.add_argument, functools.partial(whole_number, 1)
    if command == "convert":
        add("source", nargs="+", metavar="MODEL", help="a folder or hub name, or each node's folder of shards")
        add("out", metavar="OUT", help="a new or empty folder")
        add("--tp", type=positive, default=1, metavar="N", help="tensor-parallel ranks (default 1)")
        add("--pp", type=positive, default=1, metavar="N", help="pipeline stages (default 1)")
        add("--nodes", type=positive, metavar="N", help="write only the share of one of so many nodes")
        add("--node-rank", type=functools.partial(whole_number, 0), metavar="R", help="that node, counted from 0")
    elif command == "merge":
        add("shards", nargs="+", metavar="SHARDS", help="a folder, or one from each node")
        add("out", metavar="OUT", help="a new or empty folder")
        add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: that of the source model")
    else:
        add("a", metavar="A", help="a Hugging Face folder or hub name, shards or a checkpoint")
        add("b", metavar="B", help="likewise")
        add("--tolerance", type=_tolerance, default=0.0, metavar="X", help="for any weight or logit (default 0)")
    add("--model-family", metavar="NAME", help="baichuan1 or baichuan2, where the config cannot tell")
    return parser.parse_intermixed_args(arguments)


def whole_number(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"`{text}` is not a whole number, {least} or more")
    return int(text)


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"`{text}` is not a number, 0 or more")
