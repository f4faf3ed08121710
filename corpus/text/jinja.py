"""Renders Jinja as transformers does a chat template, but within limits, which `jinja_process.py` keeps."""

import functools
import json
import marshal
import os
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

from ...errors import UserError
from . import jinja_process

_ONE_AT_A_TIME = threading.Lock()


class RenderError(Exception):
    """The template fails on these variables, and may work on others."""


def render(source: str, **variables: Any) -> str:
    """The variables hold only Python's own types. A template that exceeds a limit ends the job."""
    with _ONE_AT_A_TIME:
        try:
            reply = _renderer(os.getpid()).ask(source, variables)
        except BaseException:  # it has ended, or would give its late reply to the next request
            _renderer.cache_clear()
            raise
    if "fault" in reply:
        raise RenderError(reply["fault"])
    if "excess" in reply:
        raise _refusal(reply["excess"])
    return reply["text"]


def literal(text: str) -> str:
    """The Jinja expression for this text."""
    return json.dumps(text, ensure_ascii=False)


class _Renderer:
    def __init__(self) -> None:
        command, pipe = [sys.executable, jinja_process.__file__], subprocess.PIPE
        # In a session of its own, out of reach of the signals that a job gets.
        self._process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        self._indices: dict[str, int] = {}
        weakref.finalize(self, _end, self._process)

    def ask(self, source: str, variables: dict[str, Any]) -> dict[str, str]:
        with suppress(BrokenPipeError, EOFError):
            jinja_process.send(self._process.stdin, (self._indices.get(source, source), variables))
            self._indices.setdefault(source, len(self._indices))
            reply: dict[str, str] = marshal.loads(jinja_process.receive(self._process.stdout))
            return reply
        if (status := self._process.wait()) == -signal.SIGPROF:
            raise _refusal("it does not end, or is far too slow")
        raise _refusal(f"the process that renders it ended with status {status}")


@functools.cache
def _renderer(pid: int) -> _Renderer:
    """A forked process starts its own."""
    return _Renderer()


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:
        process.kill()


def _refusal(reason: str) -> UserError:
    return UserError(
        f"The model's chat template is refused: {reason}. Correct it, in chat_template.jinja or tokenizer_config.json, "
        "or remove it there and set `template`."
    )
