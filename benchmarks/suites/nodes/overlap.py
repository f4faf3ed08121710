"""How much of TP's collectives, and of the gather of new weights, shows in a step on two CPU nodes.

python benchmarks overlap [--rounds N]     needs root, iproute2, two idle cores and `pip install -e .`

Two real ranks train a small model over a shaped link. It is made so slow that TP's collectives would take 20% of a
step, and then so that the gather would take as long as one micro-batch's forward pass, up to its losses. A rank's one
core also runs its TCP, which no overlap can hide. This is not a measurement of several GPUs.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from harness.commands import RUN
from harness.nodes import make_nodes
from harness.overlap_node import ASKING
from harness.overlap_steps import Timings, report

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each way")
    rounds = parser.parse_args().rounds
    print("Two CPU ranks over a shaped link. This is not a measurement of several GPUs.\n", flush=True)
    with make_nodes(2) as nodes, tempfile.TemporaryDirectory() as folder:
        os.mkfifo(pipe := Path(folder, "answers"))
        with pipe.open("r+b", buffering=0) as answers:

            def set_rate(node: int, line: str) -> None:
                if line.startswith(ASKING):
                    nodes.set_rate(json.loads(line.removeprefix(ASKING)))
                    answers.write(b"\n")

            command = [*RUN, "overlap_node", str(pipe), str(rounds)]
            output = nodes.run([command] * 2, ENVIRONMENT, pinned=True, on_line=set_rate)[0]
    return 0 if report([Timings(*case) for case in json.loads(output.splitlines()[-1])]) else 1


if __name__ == "__main__":
    sys.exit(main())
