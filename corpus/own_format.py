"""From a conversation to the pieces that are tokenised, by the model's own chat template.

A template may write an answer differently once a later turn follows, so the conversation is rendered whole. A mark
after each prompt shows where to look for its answer, which runs from the generation prompt to the end-of-turn token.
"""

import itertools
import json
import operator
from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError
from .chat_format import ChatFormat, ChatOptions, Exchange, NamedFormat, Pieces
from .conversations import Conversation, Turn, without_thought
from .jinja import RenderError, render
from .messages import THOUGHT, BadRowError, Json
from .tokenizer_kinds import Tokenizer, optional_json
from .tool_formats import PLAIN_TOOLS

TEMPLATE_FILE = "chat_template.jinja"
PROCESSORS_TEMPLATE_FILE = "chat_template.json"  # where a processor of transformers 4 keeps its own

_MARK, _PROBE = "\ufdd0", "\ufdd1"  # Unicode keeps them for a program's own use
_PLAIN_TURN = Turn(("Question",), False, "Answer", ())


def own_template(folder: Path) -> str | None:
    if (folder / TEMPLATE_FILE).is_file():
        try:
            return (folder / TEMPLATE_FILE).read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot read {folder / TEMPLATE_FILE} ({error}). Save it as UTF-8.") from None
    found = optional_json(folder / "tokenizer_config.json").get("chat_template")
    found = found or optional_json(folder / PROCESSORS_TEMPLATE_FILE).get("chat_template")
    if isinstance(found, list):
        found = next((item.get("template") for item in found if item.get("name") == "default"), None)
    return found if found and isinstance(found, str) else None


def choose_format(folder: Path, tokenizer: Tokenizer, template: str | None, options: ChatOptions) -> ChatFormat:
    if template is None and (source := own_template(folder)):
        try:
            return OwnFormat(source, tokenizer, options)
        except RenderError as error:
            raise UserError(f"The chat template in {folder} cannot be trained with: {error}. Set `template`.") from None
    return NamedFormat(template or "empty", tokenizer, options)


class OwnFormat(ChatFormat):
    description = "the model's own"

    def __init__(self, source: str, tokenizer: Tokenizer, options: ChatOptions) -> None:
        self._source, self._options = source, options
        self.default_system = options.default_system or ""
        self._variables = {**tokenizer.named_tokens, **({} if options.enable_thinking else {"enable_thinking": False})}
        closing = self._render(_chat(_PLAIN_TURN._replace(answer=_PROBE))).partition(_PROBE)[2]
        if not (found := [token for token in tokenizer.special_ids if token.strip() and token in closing]):
            raise RenderError("it puts no special token after an answer, so the model could not learn to stop")
        stop = min(found, key=lambda token: (closing.index(token), -len(token)))
        self.stop_token = stop, tokenizer.special_ids[stop]
        self._leads = {False: self._find_leads([], from_tools=False)}
        self._takes_system = self._shows(_chat(_PLAIN_TURN)._replace(system=_PROBE), _PROBE)
        thinking = _PLAIN_TURN._replace(answer=_PROBE.join(THOUGHT) + "Answer")
        self.drops_thoughts = not self._shows(_chat(thinking), _PROBE)
        tool = {"type": "function", "function": {"name": "listed", "description": "", "parameters": {"properties": {}}}}
        call = _PLAIN_TURN._replace(calls=({"type": "function", "function": {"name": "called", "arguments": {}}},))
        with_tools = Conversation("", [tool], [call, Turn((_PROBE,), True, "Answer", ())])
        self._takes_tools = self._shows(with_tools, "listed", "called", _PROBE)
        if self._takes_tools:
            self._leads[True] = self._find_leads([call], from_tools=True)

    def parts(self, conversation: Conversation) -> list[Pieces]:
        """For each turn, the text up to its answer and that up to its end. Both start with the last end-of-turn token,
        so that they get the ids that they have within the whole."""
        conversation = self._adapted(conversation)
        text, *segments = self._render(conversation, marked=True).split(_MARK)
        if len(segments) != len(conversation.turns) or text + "".join(segments) != self._render(conversation):
            raise BadRowError("its answers cannot be found in what the model's chat template makes of it")
        stop = self.stop_token[0]
        parts: list[Pieces] = []
        for turn, segment in zip(conversation.turns, segments, strict=True):
            found = [(segment.find(lead), -len(lead)) for lead in self._leads[turn.from_tools] if lead in segment]
            place, minus_length = min(found, default=(len(segment), 0))
            start = place - minus_length
            inner_stops = json.dumps([turn.answer, turn.calls], ensure_ascii=False).count(stop)
            *answer, rest = segment[start:].split(stop, inner_stops + 1)
            if len(answer) <= inner_stops:
                raise BadRowError(f"the model's chat template does not end each of its answers with {stop}")
            parts += [[text + segment[:start]], [text + segment[: len(segment) - len(rest)]]]
            text = stop + rest
        return parts

    def exchanges(self, parts: list[list[int]]) -> list[Exchange]:
        found = []
        for number, (prompt, whole) in enumerate(super().exchanges(parts)):
            shared = _shared(prompt, whole)  # a token across the boundary belongs to the answer
            found.append((whole[1 if number else 0 : shared], whole[shared:]))
        return found

    def _adapted(self, conversation: Conversation) -> Conversation:
        system, tools, turns = conversation
        system = system or self.default_system
        if not self._options.enable_thinking:
            turns = list(map(without_thought, turns))
        if not self._takes_tools:
            system += render(PLAIN_TOOLS.listing, tools=tools) if tools else ""
            tools, turns = None, list(map(_in_plain_text, turns))
        if system and not self._takes_system:
            raise BadRowError("it has a system prompt or tools, for which the model's chat template has no place")
        return Conversation(system, tools, turns)

    def _find_leads(self, earlier: list[Turn], from_tools: bool) -> tuple[str, ...]:
        """What may stand between a prompt and its answer: a generation prompt can open a thought that history lacks."""
        asking = _chat(*earlier, Turn((_MARK,), from_tools, _PROBE, ()))
        asked, unasked = (
            self._render_messages(_messages(asking)[:-1], None, prompting).partition(_MARK)[2].lstrip()
            for prompting in (True, False)
        )
        later = self._render(_chat(*asking.turns, _PLAIN_TURN)).partition(_MARK)[2].partition(_PROBE)[0].lstrip()
        return (later,) if asked == unasked else (asked, asked[: _shared(asked, later)])

    def _shows(self, conversation: Conversation, *texts: str) -> bool:
        try:
            rendered = self._render(conversation)
        except RenderError:
            return False
        return all(text in rendered for text in texts)

    def _render(self, conversation: Conversation, marked: bool = False) -> str:
        return self._render_messages(_messages(conversation, marked), conversation.tools or None, prompting=False)

    def _render_messages(self, messages: list[Json], tools: list[Json] | None, prompting: bool) -> str:
        chat = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompting}
        return render(self._source, **chat, **self._variables)


def _shared(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the start that they have in common."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))


def _chat(*turns: Turn) -> Conversation:
    return Conversation("", None, list(turns))


def _in_plain_text(turn: Turn) -> Turn:
    calls = render(PLAIN_TOOLS.calls, calls=turn.calls) if turn.calls else ""
    return Turn(("\n".join(turn.prompts),), False, turn.answer + calls, ())


def _messages(conversation: Conversation, marked: bool = False) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": conversation.system}] if conversation.system else []
    for turn in conversation.turns:
        messages += [{"role": "tool" if turn.from_tools else "user", "content": text} for text in turn.prompts]
        if marked:  # before trailing whitespace, which the template may trim
            text = turn.prompts[-1]
            end = len(text.rstrip())
            messages[-1]["content"] = text[:end] + _MARK + text[end:]
        messages.append({"role": "assistant", "content": turn.answer})
        if turn.calls:  # templates put their own line break before the calls
            messages[-1] |= {"content": turn.answer.removesuffix("\n"), "tool_calls": list(turn.calls)}
    return messages
