"""Reads a text, a list or a function out of a row, in any of the forms that people write them."""

import json
import math
import reprlib
from typing import Any

Json = dict[str, Any]

_PART_TYPES = ("text", "thinking", "reasoning", "image", "image_url", "input_audio", "audio", "video", "file")


class BadRowError(Exception):
    """The row is dropped. The message says why."""


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for a missing value


def is_filled(value: Any) -> bool:
    return not is_null(value) and value not in ("", [])


def is_parts(value: Any) -> bool:
    """OpenAI's list of typed parts, as opposed to a tool's own list."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(part, dict) and part.get("type") in _PART_TYPES for part in value)
    )


def text_in(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_null(value):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if is_parts(value):
        if other := next((part["type"] for part in value if part["type"] != "text"), None):
            raise BadRowError(f"{what} has a part of type {reprlib.repr(other)}, but only text is supported there")
        return "".join(text_in(part.get("text"), what) for part in value)
    raise BadRowError(f"{what} is {reprlib.repr(value)}, not text")


def list_in(value: Any, what: str) -> list[Any]:
    if not isinstance(items := parsed(value or [], what), list):
        raise BadRowError(f"{what} is {reprlib.repr(value)}, not a list")
    return items


def functions_in(value: Any, what: str) -> list[Json]:
    """Tools or calls, one or several, bare or in OpenAI's wrapping, which they all get."""
    value = parsed(value, what)
    wrapped = []
    for item in value if isinstance(value, list) else [value]:
        function = item.get("function") or item if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRowError(f"{what} holds {reprlib.repr(item)}, not an object with a `name`")
        is_wrapped = function is not item and item.get("type") == "function"
        wrapped.append(item if is_wrapped else {"type": "function", "function": function})
    return wrapped


def parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRowError(f"{what} is {reprlib.repr(value)}, which is not valid JSON") from None
