"""What the user sees: a live bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ..watch.terminal import printable

SECONDS_BETWEEN_LINES = 30


class Display:
    def __init__(self, visible: bool, live: bool = True) -> None:
        self._visible = visible
        self._live = visible and live and sys.stdout.isatty()

    def say(self, *lines: str) -> None:
        if self._visible:
            for line in lines:
                with suppress(OSError):  # a scheduler's SIGTERM ends a `tee` too, and the run has yet to save
                    print(printable(f"{line}\n"), end="", flush=True)  # in one piece, as the saving thread speaks too

    @contextmanager
    def progress(self, title: str, total: int) -> Iterator[Callable[[float, str, bool], None]]:
        """Gives `update(done, status, keep)`. A line to keep is always printed; any other only now and then.

        Nothing shows before the first update.
        """
        columns = (TextColumn(title, markup=False), BarColumn(20), TextColumn("{task.fields[status]}", markup=False))
        bar = Progress(*columns, console=Console(), transient=True)
        task = bar.add_task(title, total=total, status="")
        last_line = -float("inf")

        def update(done: float, status: str, keep: bool) -> None:
            nonlocal last_line
            if self._live:
                bar.update(task, completed=done, status=status)
                bar.start()
            if keep or (not self._live and time.monotonic() - last_line >= SECONDS_BETWEEN_LINES):
                last_line = time.monotonic()
                self.say(f"{title} {status}")

        try:
            yield update
        finally:
            if bar.live.is_started:
                bar.stop()
