"""Reads the messages of one row, and notes each of their fields that is not used."""

import itertools
import json
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .cells import BadRowError, Json, functions_in, is_null, is_parts, parsed, text_in
from .padding import AS_TEXT
from .schema import Role, Tags
from .thoughts import BLOCK, CLOSE, FIELDS, OPEN, Thought

_CALL = ("<tool_call>", "</tool_call>")
# What OpenAI, ms-swift, Fireworks, Axolotl and others call the mark of whether a message is trained.
_MARKS = ("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "train", "trainable", "training")
_MARK_VALUES = dict.fromkeys(("0", "0.0", "false"), False) | dict.fromkeys(("1", "1.0", "true"), True)
_LONGEST_NAME = 60


class Message(NamedTuple):
    role: Role
    text: str  # before calls, with the line break that parts it from them
    calls: tuple[Json, ...] = ()
    thought: Thought | None = None
    trained: bool = True


class MessageReader:
    """Each field is taken out of a copy of its message as it is read, so what is left is what was not used."""

    def __init__(self, tags: Tags, train_on_prompt: bool) -> None:
        self.tags, self._train_on_prompt = tags, train_on_prompt
        self.unused: set[str] = set()  # each goes on from "so many rows have"
        self.padded = False  # whether a table has given one message the fields of another

    def read(self, items: Iterable[Any]) -> list[Message]:
        """An assistant's messages and calls in a row become one."""
        messages: list[Message] = []
        for role, group in itertools.groupby(map(self._message, items), lambda message: message.role):
            run = list(group)
            messages += [self._one_answer(run)] if role == "assistant" else run
        return messages

    def _message(self, item: Any) -> Message:
        tags = self.tags
        if not isinstance(item, dict) or tags.role_in(item) is None:
            raise BadRowError(f"the message {reprlib.repr(item)} has no `{'` or `'.join(tags.role_keys)}`")
        fields = dict(item)
        name, content = _take(fields, tags.role_keys), _take(fields, tags.content_keys)
        if (role := tags.roles.get(str(name)) or tags.roles.get(str(name).strip().lower())) is None:
            raise BadRowError(f"the role {reprlib.repr(name)} is none of the `tags` ({', '.join(tags.roles)})")
        if role in ("assistant", "function"):
            message = self._answer(role, content, fields)
        else:
            self.padded |= "tool_calls" in fields and fields["tool_calls"] is None
            message = self._prompt(role, f"a message of `{name}`", content, fields)
        self._note(fields)
        return message

    def _prompt(self, role: Role, what: str, content: Any, fields: Json) -> Message:
        if content is None and role != "system":
            raise BadRowError(f"{what} has no `{'` or `'.join(self.tags.content_keys)}`")
        if role == "observation" and isinstance(content, dict | list) and not is_parts(content):
            content = json.dumps(content, ensure_ascii=False)
        for key in _MARKS:
            if key in fields and _mark(fields[key]) is self._train_on_prompt:  # it asks for what happens anyway
                del fields[key]
        return Message(role, self._text(content, what))

    def _answer(self, role: Role, content: Any, fields: Json) -> Message:
        in_parts = ""
        if is_parts(content):
            in_parts = "".join(self._thinking(part) for part in content if part["type"] in FIELDS)
            content = [part for part in content if part["type"] not in FIELDS] or None
        thought, trained = _take_thought(fields, in_parts), self._take_marks(fields)
        if key := next((key for key in ("tool_calls", "function_call") if fields.get(key)), None):
            text, calls = self._text(content, "a message"), self._calls(fields.pop(key))
            text = text + "\n" if text.strip() else ""
        elif role == "function":
            text, blocks = _text_and_calls(content)
            calls = tuple(call for block in blocks for call in self._calls(block))
        else:
            text, calls = self._text(content, "a message of `assistant`"), ()
        return Message("assistant", text, calls, thought, trained)

    def _one_answer(self, run: list[Message]) -> Message:
        if not run[1:]:
            return run[0]
        text, calls = "".join(part.text for part in run), tuple(call for part in run for call in part.calls)
        spoken = [part for part in run if part.text.strip()]
        if calls and not (spoken and spoken[-1].calls):
            parting = "" if text.endswith(f"{CLOSE}\n\n") else "\n"  # calls follow thinking as an answer does
            text = text + parting if spoken else ""
        thoughts = [part.thought for part in run if part.thought]
        thought = thoughts[0]._replace(text="\n".join(each.text for each in thoughts)) if thoughts else None
        if len({part.trained for part in run}) > 1:
            self.unused.add("an answer of which only a part is marked as not to be trained, so none of it is")
        return Message("assistant", text, calls, thought, all(part.trained for part in run))

    def _take_marks(self, fields: Json) -> bool:
        marks = {key: _mark(value) for key in _MARKS if not is_null(value := fields.pop(key, None))}
        for key in (key for key, mark in marks.items() if mark is None):
            self.unused.add(f"a `{key}` other than 0 or 1, which is not used: the answer is trained as with 1")
        return False not in marks.values()

    def _text(self, content: Any, what: str) -> str:
        text = text_in(content, what)
        for part in content if is_parts(content) else ():
            self._note(part, "a part of a message", used=("type", "text"))
        return text

    def _thinking(self, part: Json) -> str:
        key = part["type"] if part.get(part["type"]) else "text"
        self._note(part, "a part of a message", used=("type", key))
        return self._text(part.get(key), "a part of thinking")

    def _calls(self, value: Any) -> tuple[Json, ...]:
        calls = []
        for call in functions_in(value, "a function call"):
            function = call["function"]
            key = "arguments" if function.get("arguments") else "parameters"
            self._note(call, "a call", used=("type", "function"))
            self._note(function, "a call", used=("type", "name", key))
            arguments = parsed(function.get(key) or {}, "a call's `arguments`")
            as_text = isinstance(value, str) or isinstance(function.get(key), str)
            calls.append({"function": {"name": function["name"], "arguments": arguments}, AS_TEXT: as_text})
        return tuple(calls)

    def _note(self, fields: Json, place: str = "a message", used: Sequence[str] = ()) -> None:
        for key, value in fields.items():
            if key not in used and not is_null(value) and value not in ("", [], {}):
                self.unused.add(f"`{key[:_LONGEST_NAME]}` in {place}, which is not used")


def _take(fields: Json, keys: Sequence[str]) -> Any:
    """The first that is not null."""
    return next((fields.pop(key) for key in keys if fields.get(key) is not None), None)


def _take_thought(fields: Json, in_parts: str) -> Thought | None:
    found = [Thought(text, key) for key in FIELDS if isinstance(text := fields.get(key), str) and text.strip()]
    taken = Thought(in_parts, "thinking") if in_parts.strip() else next(iter(found), None)
    for thought in found:
        if taken and thought.text == taken.text:  # servers send it under two names
            del fields[thought.field]
    return taken


def _mark(value: Any) -> bool | None:
    return _MARK_VALUES.get(str(value).strip().lower())


def _text_and_calls(content: Any) -> tuple[str, list[Any]]:
    """Of a function's message: calls in tags among text, or bare ones beside thinking."""
    if not isinstance(content, str):
        return "", [content]
    text, blocks = _cut_out(content, *_CALL)
    if blocks:
        return text, blocks
    rest, thoughts = _cut_out(content, *BLOCK)  # with these line breaks, a block cannot lie inside JSON
    if not thoughts and content.lstrip().startswith(OPEN):
        thinking, _, rest = content.lstrip().partition(CLOSE)
        return f"{thinking}{CLOSE}\n\n", [rest]
    return "".join(thought.join(BLOCK) for thought in thoughts), [rest]


def _cut_out(text: str, opener: str, closer: str) -> tuple[str, list[str]]:
    """The text without its blocks, and what they held. A regular expression could take quadratic time."""
    kept, blocks, position = [], [], 0
    while (start := text.find(opener, position)) >= 0 and (end := text.find(closer, start + len(opener))) >= 0:
        kept.append(text[position:start])
        blocks.append(text[start + len(opener) : end])
        position = end + len(closer)
    return "".join(kept) + text[position:], blocks
