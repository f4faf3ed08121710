"""Whether a model's chat templates already render as the trained ones do, so that they can stay as they are."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping

from ..rows.cells import Json
from ..rows.conversations import Conversation, ToolUse, Turn
from ..rows.thoughts import Thought
from .jinja import RenderError, render
from .jinja_format import name_for
from .jinja_markup import messages_of
from .tokenizer_kinds import Tokenizer

_LOOP_OVER_PARTS = re.compile(r"for \w+ in \w+(\.content|\[.content.\])")

_TURNS = [
    Turn(("One",), False, "Two"),
    Turn((" Three \n",), False, "\n Four \n"),
    Turn(("Five",), False, "<think>\nSix\n</think>\n\nSeven"),
    Turn(("Eight",), False, "<think>Nine</think>Ten"),
    Turn(("Eleven",), False, "Twelve", thought=Thought("Thirteen")),
    Turn(("Fourteen",), False, "Fifteen"),
]
_SCHEMA = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "A <port>."}},
    "required": ["port"],
}
_TOOLS = [{"type": "function", "function": {"name": name, "description": "É.", "parameters": _SCHEMA}} for name in "fg"]
_CALL = {"type": "function", "function": {"name": "f", "arguments": {"port": "Sète"}}}
_TOOL_TURNS = [
    Turn(("One",), False, "", (_CALL,)),
    Turn((" Two ",), True, "Three\n", (_CALL, _CALL), Thought("Four")),
    Turn(("Five", '{"six": 6}'), True, "Seven"),
    Turn(("Eight",), False, "Nine"),
]
_PARTS = [{"type": "text", "text": "One"}, {"type": "image"}, {"type": "video"}, {"type": "text", "text": "Two"}]


def probes(tool_uses: Collection[ToolUse], sees: bool, thinks: bool) -> Iterator[Json]:
    """Arguments of `apply_chat_template`: conversations, cut after each prompt and each answer."""
    kinds = [(None, _TURNS), *((_TOOLS if use == "listed" else None, _TOOL_TURNS) for use in tool_uses)]
    switches = [{}, {"enable_thinking": False}] if thinks else [{}]
    for system, (tools, turns), switch in itertools.product(("", " System\n"), kinds, switches):
        for count in range(1, len(turns) + 1):
            messages = messages_of(Conversation(system, tools, turns[:count]))
            yield {"messages": messages[:-1], "tools": tools, "add_generation_prompt": True, **switch}
            yield {"messages": messages, "tools": tools, "add_generation_prompt": False, **switch}
    if sees:
        yield {"messages": [{"role": "user", "content": _PARTS}], "tools": None, "add_generation_prompt": True}


def rendered(templates: Mapping[str, str], probe: Json, tokenizer: Tokenizer) -> str | None:
    """None if the template refuses."""
    try:
        source = templates[name_for(templates, bool(probe["tools"]))]
        return render(source, **probe, documents=None, **tokenizer.named_tokens)
    except (KeyError, RenderError):
        return None


def loops_over_parts(templates: Mapping[str, str]) -> bool:
    """Only then does vLLM leave it to the template where media go."""
    return all(map(_LOOP_OVER_PARTS.search, templates.values()))
