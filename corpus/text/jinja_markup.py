"""What one of a model's chat templates can write, and where the answers lie in its text.

A template may write an answer differently once a later turn follows, so the conversation is rendered whole. A mark
after each prompt shows where to look for its answer, which runs from the generation prompt to the end-of-turn token.
"""

import itertools
import json
import operator
from collections.abc import Iterator, Sequence

from ..rows.cells import BadRowError, Json
from ..rows.conversations import Conversation, Turn
from ..rows.thoughts import BLOCK
from .jinja import RenderError, render
from .tokenizer_kinds import Tokenizer

_MARK, _PROBE = "\ufdd0", "\ufdd1"  # Unicode keeps them for a program's own use
# Qwen's templates take a user's message that ends with this tag for a tool's reply, so a mark must not follow it.
_REPLY_END = "</tool_response>"
_PLAIN_TURN = Turn(("Question",), False, "Answer")
_CALLING_TURN = _PLAIN_TURN._replace(calls=({"type": "function", "function": {"name": "called", "arguments": {}}},))
_TOOL = {"type": "function", "function": {"name": "listed", "description": "", "parameters": {"properties": {}}}}


class JinjaMarkup:
    def __init__(self, source: str, tokenizer: Tokenizer, switches: dict[str, bool], needs_tools: bool) -> None:
        """The `switches` are passed to the template. The one named tool_use `needs_tools`."""
        self._source, self.needs_tools = source, needs_tools
        self._variables = {**tokenizer.named_tokens, **switches}
        closing = self._render(self._chat(_PLAIN_TURN._replace(answer=_PROBE))).partition(_PROBE)[2]
        if not (found := [token for token in tokenizer.special_ids if token.strip() and token in closing]):
            raise RenderError("it puts no special token after an answer, so the model could not learn to stop")
        self.stop = min(found, key=lambda token: (closing.index(token), -len(token)))
        self.takes_system = self._shows(self._chat(_PLAIN_TURN)._replace(system=_PROBE), _PROBE)
        thinking = _PLAIN_TURN._replace(answer=_PROBE.join(BLOCK) + "Answer")
        self.drops_thoughts = not self._shows(self._chat(thinking), _PROBE)
        with_tools = Conversation("", [_TOOL], [_CALLING_TURN, Turn((_PROBE,), True, "Answer")])
        self.takes_tools = self._shows(with_tools, "listed", "called", _PROBE)
        # What may stand between a prompt and its answer, by whether the prompt is from tools.
        self.leads = {False: self._find_leads([], from_tools=False)}
        if self.takes_tools:
            self.leads[True] = self._find_leads([_CALLING_TURN], from_tools=True)

    def texts(self, conversation: Conversation, leads: Sequence[Sequence[str]]) -> Iterator[str]:
        """For each turn, the text up to its answer, which follows one of its `leads`, and the text up to its end.

        Both start with the last end-of-turn token, so that they get the ids that they have within the whole.
        """
        text, *segments = self._render(conversation, marked=True).split(_MARK)
        if len(segments) != len(conversation.turns) or text + "".join(segments) != self._render(conversation):
            raise BadRowError("its answers cannot be found in what the model's chat template makes of it")
        for turn, segment, own_leads in zip(conversation.turns, segments, leads, strict=True):
            found = [(segment.find(lead), -len(lead)) for lead in own_leads if lead in segment]
            place, minus_length = min(found, default=(len(segment), 0))
            start = place - minus_length
            thought = turn.thought.text if turn.thought and turn.thought.text.strip() in segment else ""
            inner_stops = json.dumps([thought, turn.answer, turn.calls], ensure_ascii=False).count(self.stop)
            *answer, rest = segment[start:].split(self.stop, inner_stops + 1)
            if len(answer) <= inner_stops:
                raise BadRowError(f"the model's chat template does not end each of its answers with {self.stop}")
            yield text + segment[:start]
            yield text + segment[: len(segment) - len(rest)]
            text = self.stop + rest

    def unanswered_opening(self) -> str:
        """The end of the generation prompt that an answer without thinking does not follow, such as R1's `<think>`."""
        asked, shared = self.leads[False][0], self.leads[False][-1]
        after_prompt = self._render(self._chat(_PLAIN_TURN), marked=True).partition(_MARK)[2]
        return "" if asked in after_prompt else asked.removeprefix(shared)

    def _find_leads(self, earlier: list[Turn], from_tools: bool) -> tuple[str, ...]:
        """There may be two: a generation prompt can open a thought that history lacks."""
        asking = self._chat(*earlier, Turn((_MARK,), from_tools, _PROBE))
        asked, unasked = (
            self._render_messages(messages_of(asking)[:-1], asking.tools, prompting).partition(_MARK)[2].lstrip()
            for prompting in (True, False)
        )
        later = self._render(self._chat(*asking.turns, _PLAIN_TURN)).partition(_MARK)[2].partition(_PROBE)[0].lstrip()
        return (later,) if asked == unasked else (asked, asked[: shared_start(asked, later)])

    def _chat(self, *turns: Turn) -> Conversation:
        return Conversation("", [_TOOL] if self.needs_tools else None, list(turns))

    def _shows(self, conversation: Conversation, *texts: str) -> bool:
        try:
            rendered = self._render(conversation)
        except RenderError:
            return False
        return all(text in rendered for text in texts)

    def _render(self, conversation: Conversation, marked: bool = False) -> str:
        text = self._render_messages(messages_of(conversation, marked), conversation.tools or None, prompting=False)
        return text.replace(_MARK * 2 + _REPLY_END, _REPLY_END + _MARK)

    def _render_messages(self, messages: list[Json], tools: list[Json] | None, prompting: bool) -> str:
        chat = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompting}
        return render(self._source, **chat, **self._variables)


def shared_start(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the start that they have in common."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))


def _marked(prompt: str) -> str:
    """Before trailing whitespace, which the template may trim. A double mark is moved past its tag once rendered."""
    text = prompt.rstrip()
    marked = text.removesuffix(_REPLY_END) + _MARK * 2 + _REPLY_END if text.endswith(_REPLY_END) else text + _MARK
    return marked + prompt[len(text) :]


def messages_of(conversation: Conversation, marked: bool = False) -> list[Json]:
    """As `apply_chat_template` hands them to a template."""
    messages: list[Json] = [{"role": "system", "content": conversation.system}] if conversation.system else []
    for turn in conversation.turns:
        messages += [{"role": "tool" if turn.from_tools else "user", "content": text} for text in turn.prompts]
        if marked:
            messages[-1]["content"] = _marked(turn.prompts[-1])
        messages.append({"role": "assistant", "content": turn.answer})
        if turn.thought:
            messages[-1] |= {"reasoning_content": turn.thought.text, "thinking": turn.thought.text}
        if turn.calls:  # templates put their own line break before the calls
            messages[-1] |= {"content": turn.answer.removesuffix("\n"), "tool_calls": list(turn.calls)}
    return messages
