"""What a row of any conversation format means. All are read as one list of messages, which is then paired up."""

import json
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from .layouts import Layout, Tags
from .messages import THOUGHT, BadRowError, Json, Message, cut_out, is_null, list_in, read_message, read_tools, text_in

MOST_BYTES = 2**22  # about a million tokens, which take seconds to tokenise


class Turn(NamedTuple):
    prompts: tuple[str, ...]  # the user's text, or the replies of tools
    from_tools: bool
    answer: str
    calls: tuple[Json, ...]  # they follow the answer's text


class Conversation(NamedTuple):
    system: str
    tools: list[Json] | None
    turns: list[Turn]


def conversations_of(fields: Json, layout: Layout) -> tuple[Conversation, ...]:
    """One, or the chosen and the rejected one."""
    cells = {meaning: fields.get(column) for meaning, column in layout.columns.items()}
    cells = {meaning: value for meaning, value in cells.items() if not is_null(value)}
    try:
        system, tools = text_in(cells.get("system"), "the system prompt"), read_tools(cells.get("tools"))
        opening = list(_opening(cells, layout))
        endings = [meaning for meaning in ("response", "chosen", "rejected") if meaning in layout.columns]
        versions = [_ended(opening, cells.get(meaning), layout.columns[meaning], layout.tags) for meaning in endings]
        found = tuple(_paired(messages, system, tools, layout) for messages in versions or [opening])
        size = max(len(json.dumps(version, ensure_ascii=False).encode()) for version in found)
    except UnicodeEncodeError:
        raise BadRowError("it has half of a \\u surrogate pair") from None
    except (TypeError, RecursionError) as error:
        raise BadRowError(f"its tools or calls cannot be written as JSON ({error})") from None
    if size > MOST_BYTES:
        raise BadRowError(f"it has {size / 2**20:,.1f} MiB of text, and the limit is {MOST_BYTES >> 20}")
    if found[1:] and _without_last_answer(found[0]) != _without_last_answer(found[1]):
        raise BadRowError("chosen and rejected differ before their last answers")
    return found


def without_thought(turn: Turn) -> Turn:
    return turn._replace(answer=cut_out(turn.answer, *THOUGHT)[0].lstrip("\n"))


def _opening(cells: Json, layout: Layout) -> Iterator[Message]:
    for pair in list_in(cells.get("history"), "the history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRowError(f"the history holds {reprlib.repr(pair)}, not a [prompt, answer] pair")
        yield Message("user", text_in(pair[0], "a prompt in the history"))
        yield Message("assistant", text_in(pair[1], "an answer in the history"))
    if "messages" in cells or isinstance(cells.get("prompt"), list):
        messages = list_in(cells.get("messages", cells.get("prompt")), "the conversation")
        yield from (read_message(message, layout.tags) for message in messages)
    elif given := [meaning for meaning in ("prompt", "query") if meaning in cells]:
        texts = (text_in(cells[meaning], f"`{layout.columns[meaning]}`") for meaning in given)
        yield Message("user", "\n".join(filter(None, texts)))


def _ended(opening: list[Message], value: Any, column: str, tags: Tags) -> list[Message]:
    """The answer is text, a message, messages, or a whole conversation, which replaces the opening's turns."""
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, dict) and tags.role_in(item) is not None for item in items):
        return [*opening, Message("assistant", text_in(value, f"`{column}`"))]
    messages = [read_message(item, tags) for item in items]
    if messages[1:] and messages[0].role == "user":
        return [message for message in opening[:1] if message.role == "system"] + messages
    return messages if messages[1:] and messages[0].role == "system" else opening + messages


def _paired(messages: list[Message], system: str, tools: list[Json] | None, layout: Layout) -> Conversation:
    first = 0
    if messages and messages[0].role == "system":
        system, first = messages[0].text, 1
    turns: list[Turn] = []
    waiting: list[Message] = []
    for number, message in enumerate(messages[first:], first + 1):
        if message.role == "assistant" and waiting:
            if not message.calls and not message.text.strip():
                raise BadRowError("an answer is empty")
            prompts = tuple(prompt.text for prompt in waiting)
            turns.append(Turn(prompts, waiting[0].role == "observation", message.text, message.calls))
            waiting = []
        elif (message.role == "user" and not waiting) or (
            message.role == "observation" and (not waiting or waiting[0].role == "observation")
        ):
            waiting.append(message)
        elif not messages[1:]:
            raise BadRowError("it has no prompt")
        else:
            due = "an answer" if waiting else "a prompt"
            raise BadRowError(f"roles are out of order: message {number} is the {message.role}'s, where {due} is due")
    if waiting or not turns:
        raise BadRowError("it ends without an answer" if waiting else "it has no messages")
    return Conversation(_with_thinking_switch(system, tools) if layout.thinking_switch else system, tools, turns)


def _with_thinking_switch(system: str, tools: list[Json] | None) -> str:
    """What LLaMA-Factory's `formatting: openai` makes of a system prompt."""
    if tools is None and ("detailed thinking on" in system or "detailed thinking off" in system):
        return system
    return (system and system + "\n") + ("detailed thinking off" if tools is None else "")


def _without_last_answer(conversation: Conversation) -> tuple[object, ...]:
    return conversation.system, conversation.turns[:-1], conversation.turns[-1].prompts
