"""Keeps users' text plain in what Python and libraries print: argparse's errors, logs, warnings and tracebacks."""

import argparse
import io
import logging
import sys
import traceback
import warnings
from typing import NoReturn

from ..watch.terminal import printable

_format_warning = warnings.formatwarning


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def make_output_printable() -> None:
    """Not by wrapping the streams, as the libraries' progress bars need their own escape codes."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.setLogRecordFactory(_LogRecord)
    warnings.formatwarning = lambda *arguments, **options: printable(_format_warning(*arguments, **options))
    sys.excepthook = lambda *failure: sys.stderr.write(printable("".join(traceback.format_exception(*failure))))


class _LogRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return printable(super().getMessage())
