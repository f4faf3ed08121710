"""Worker processes that open images and videos. A codec that crashes on a file takes only its own process along."""

import contextlib
import functools
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import UserError

MOST_DECODERS = 16


class BrokenMediumError(Exception):
    """The message says how."""


class Probe(NamedTuple):
    checksum: int
    size: Sequence[int]  # width and height
    frames: int = 0  # 0 for a picture
    seconds: float = 0.0
    frame_rate: float = 0.0


class Decoders:
    """Call `probe` and `decode` in its `threads`. Each of those starts a process when it first needs one."""

    def __init__(self, count: int) -> None:
        # The processes inherit this. These signals go to the whole job, which must finish its step to save.
        deafen = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        self.threads = ThreadPoolExecutor(count, "decoder", deafen)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def probe(self, file: str, is_video: bool) -> Probe:
        return Probe(**self._ask({"file": file, "is_video": is_video})[0])

    def decode(
        self, files: Sequence[str], frames: Sequence[int], sizes: Sequence[tuple[int, int]]
    ) -> tuple[bytearray, list[int]]:
        """The pixels, and the frames that were damaged."""
        reply, pixels = self._ask({"files": files, "frames": frames, "sizes": sizes})
        return pixels, reply["damaged"]

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes.values()):
            process.kill()
        self.threads.shutdown()
        while self._processes:
            _end(self._processes.popitem()[1])

    def _ask(self, request: dict[str, Any]) -> tuple[dict[str, Any], bytearray]:
        thread, file = threading.get_ident(), request.get("file") or request["files"][0]
        if thread not in self._processes:
            command = [sys.executable, str(Path(__file__).with_name("decoder_process.py"))]
            self._processes[thread] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process: Any = self._processes[thread]
        with contextlib.suppress(BrokenPipeError, ValueError):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
            reply = json.loads(process.stdout.readline())
            if reply.get("of_host"):
                raise UserError(f"This host cannot read {file} ({reply['fault']}). Check its disk, memory and PyAV.")
            if "fault" in reply:
                raise BrokenMediumError(reply["fault"])
            if process.stdout.readinto(pixels := bytearray(reply.get("bytes", 0))) == len(pixels):
                return reply, pixels
        status = _end(self._processes.pop(thread))
        raise UserError(
            f"The process that read {file} ended with status {status}. Unless "
            "the host is out of memory, that file crashes its codec: encode it again, or remove its row."
        )


def _end(process: "subprocess.Popen[bytes]") -> int:
    process.kill()
    with contextlib.suppress(OSError):
        process.communicate()
    return process.wait()
