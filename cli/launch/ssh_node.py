"""What SSH runs on each node: `python ssh_node.py`, with nothing of the job on the command line for a shell to read.

The first line of its input is the job, as JSON. Any later line asks for a save and a stop. The end of the input, which
also comes when the launcher dies, interrupts the job: without a terminal, sshd would leave it running.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

SECONDS_TO_END = 10


def main() -> None:
    job = json.loads(sys.stdin.buffer.readline())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # if it were ignored, it would be so in the job too
    try:
        variables = os.environ | job["variables"]
        node = subprocess.Popen(job["command"], cwd=job["folder"], env=variables, stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"shardline: error: {error.filename}: {error.strerror}. Every node needs the same working directory.")
    threading.Thread(target=_obey, args=[node], daemon=True).start()
    status = node.wait()
    os._exit(status if status >= 0 else 128 - status)


def _obey(node: "subprocess.Popen[bytes]") -> None:
    for _ in sys.stdin.buffer:
        node.terminate()
    node.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        node.wait(SECONDS_TO_END)
        return
    for process in psutil.Process(node.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    node.kill()


if __name__ == "__main__":
    main()
