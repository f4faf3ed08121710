"""Reads one message, call or text of a conversation, in any of the forms that people write them."""

import json
import math
import reprlib
from typing import Any, NamedTuple

from .layouts import Role, Tags

THOUGHT = ("<think>\n", "\n</think>\n\n")

_CALL = ("<tool_call>", "</tool_call>")
_MARKS = ("weight", "loss", "train")  # where 0 or false, other trainers do not learn the message

Json = dict[str, Any]


class BadRowError(Exception):
    """The row is dropped. The message says why."""


class Message(NamedTuple):
    role: Role
    text: str
    calls: tuple[Json, ...] = ()


def read_message(message: Any, tags: Tags) -> Message:
    if not isinstance(message, dict) or (name := tags.role_in(message)) is None:
        raise BadRowError(f"the message {reprlib.repr(message)} has no `{'` or `'.join(tags.role_keys)}`")
    if (role := tags.roles.get(str(name)) or tags.roles.get(str(name).strip().lower())) is None:
        raise BadRowError(f"the role {reprlib.repr(name)} is none of the `tags` ({', '.join(tags.roles)})")
    if role in ("assistant", "function") and (mark := next((key for key in _MARKS if message.get(key) == 0), None)):
        raise BadRowError(f"an answer has `{mark}` {json.dumps(message[mark])}, but answers cannot be left unlabelled")
    content = next((message[key] for key in tags.content_keys if message.get(key) is not None), None)
    if role in ("assistant", "function") and (calls := message.get("tool_calls") or message.get("function_call")):
        text = text_in(content, "a message")
        return Message("assistant", text + "\n" if text.strip() else "", _calls(calls))
    if role == "function":
        return _function_message(content)
    if content is None and role in ("user", "observation"):
        raise BadRowError(f"a message of `{name}` has no `{'` or `'.join(tags.content_keys)}`")
    if role == "observation" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    return Message(role, text_in(content, f"a message of `{name}`"))


def read_tools(value: Any) -> list[Json] | None:
    return _functions(value, "the list of tools") if value else None


def cut_out(text: str, opener: str, closer: str) -> tuple[str, list[str]]:
    """The text without its blocks, and what they held. A regular expression could take quadratic time."""
    kept, blocks, position = [], [], 0
    while (start := text.find(opener, position)) >= 0 and (end := text.find(closer, start + len(opener))) >= 0:
        kept.append(text[position:start])
        blocks.append(text[start + len(opener) : end])
        position = end + len(closer)
    return "".join(kept) + text[position:], blocks


def text_in(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_null(value):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if _is_parts(value):
        if other := next((part["type"] for part in value if part["type"] != "text"), None):
            raise BadRowError(f"{what} has a part of type {reprlib.repr(other)}, but only text is supported there")
        return "".join(text_in(part.get("text"), what) for part in value)
    raise BadRowError(f"{what} is {reprlib.repr(value)}, not text")


def list_in(value: Any, what: str) -> list[Any]:
    if not isinstance(items := _parsed(value or [], what), list):
        raise BadRowError(f"{what} is {reprlib.repr(value)}, not a list")
    return items


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for a missing value


def _function_message(content: Any) -> Message:
    if not isinstance(content, str):
        return Message("assistant", "", _calls(content))
    text, blocks = cut_out(content, *_CALL)
    if not blocks:
        rest, thoughts = cut_out(content, *THOUGHT)
        text, blocks = "".join(thought.join(THOUGHT) for thought in thoughts), [rest]
    return Message("assistant", text, tuple(call for block in blocks for call in _calls(block)))


def _calls(value: Any) -> tuple[Json, ...]:
    calls = []
    for function in (tool["function"] for tool in _functions(value, "a function call")):
        arguments = _parsed(function.get("arguments") or function.get("parameters") or {}, "a call's `arguments`")
        calls.append({"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return tuple(calls)


def _functions(value: Any, what: str) -> list[Json]:
    """Tools or calls, one or several, bare or in OpenAI's wrapping, which they all get."""
    value = _parsed(value, what)
    wrapped = []
    for item in value if isinstance(value, list) else [value]:
        function = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRowError(f"{what} holds {reprlib.repr(item)}, not an object with a `name`")
        is_wrapped = function is not item and item.get("type") == "function"
        wrapped.append(item if is_wrapped else {"type": "function", "function": function})
    return wrapped


def _is_parts(value: Any) -> bool:
    """OpenAI's list of typed parts, as opposed to a tool's own list."""
    kinds = ("text", "image", "image_url", "input_audio", "audio", "video", "file")
    return (
        isinstance(value, list) and bool(value) and all(isinstance(p, dict) and p.get("type") in kinds for p in value)
    )


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRowError(f"{what} is {reprlib.repr(value)}, which is not valid JSON") from None
