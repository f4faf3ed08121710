"""Errors that are shown without a traceback."""

import reprlib

from pydantic import ValidationError


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


def describe_invalid(error: ValidationError) -> str:
    """One indented line for each bad key."""
    lines = []
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if problem["type"] == "missing":
            lines.append(f"  `{key}` is missing")
        elif key:
            lines.append(f"  `{key}` is {reprlib.repr(problem['input'])}: {reason}")
        else:
            lines.append(f"  {reason}")
    return "\n".join(lines)
