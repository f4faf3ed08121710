"""From a conversation to the pieces that are tokenised, by one of LLaMA-Factory's templates."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import UserError
from .conversations import Conversation, Turn, without_thought
from .jinja import render
from .messages import THOUGHT
from .templates import BOS, EOS, TEMPLATES, Part, Token, X
from .tokenizer_kinds import Tokenizer

EMPTY_THOUGHT = "".join(THOUGHT)
BETWEEN_TOOL_REPLIES = "\n</tool_response>\n<tool_response>\n"

_MARKER = re.compile(r"<\|\w+\|>|<reserved_\d+>")

Pieces = list[str | int]  # texts, each tokenised by itself, and ids
Exchange = tuple[list[int], list[int]]  # the ids that lead to an answer, and the answer's


@dataclass(frozen=True)
class ChatOptions:
    default_system: str | None = None
    enable_thinking: bool = True
    forgets_thoughts: bool = False  # all but the last answer's


class ChatFormat(ABC):
    description: str
    default_system: str
    stop_token: tuple[str, int]
    efficient_eos = False
    drops_thoughts = False  # even from the last answer

    @abstractmethod
    def parts(self, conversation: Conversation) -> list[Pieces]:
        """Two for each turn."""

    def exchanges(self, parts: list[list[int]]) -> list[Exchange]:
        """From the ids of `parts`."""
        return list(zip(parts[::2], parts[1::2], strict=True))


class NamedFormat(ChatFormat):
    def __init__(self, name: str, tokenizer: Tokenizer, options: ChatOptions) -> None:
        self.template = template = TEMPLATES[name]
        self.description, self.efficient_eos, self._options = name, template.efficient_eos, options
        self.default_system = template.default_system if options.default_system is None else options.default_system
        eos = template.eos or tokenizer.eos_token or "<|endoftext|>"
        self.spellings = {BOS: tokenizer.named_tokens.get("bos_token", ""), EOS: eos}
        texts = (piece if isinstance(piece, str) else piece.text for piece in (*template.user, *template.answer))
        self._ids = {}
        for token in filter(None, (*self.spellings.values(), *_MARKER.findall("".join(texts)))):
            if (found := tokenizer.id_of(token)) is None:
                raise UserError(
                    f"Template {name} needs the token {token}, which the model's tokenizer lacks. "
                    "Choose the model's own `template`, or leave it out."
                )
            self._ids[token] = found
        self.stop_token = eos, self._ids[eos]

    def parts(self, conversation: Conversation) -> list[Pieces]:
        template, options = self.template, self._options
        opening, before_prompt = self._filled(template.prefix), ""
        system = conversation.system or self.default_system
        if conversation.tools:
            system += render(template.tools.listing, tools=conversation.tools)
        # As in LLaMA-Factory, a `tools` of "[]" lists nothing, but still opens a system part.
        if system or conversation.tools is not None:
            if template.system_in_first_prompt:
                before_prompt = "".join(map(str, self._filled(template.system, system)))
            else:
                opening += self._filled(template.system, system)
        parts = []
        for number, turn in enumerate(conversation.turns, 1):
            may_think = number == len(conversation.turns) or not options.forgets_thoughts
            if template.thinks and not (may_think and options.enable_thinking):
                turn = without_thought(turn)
            source = opening + self._source(turn, before_prompt)
            calls = render(template.tools.calls, calls=turn.calls) if turn.calls else ""
            target = self._filled(template.answer, turn.answer + calls)
            if template.thinks and may_think and not any(tag.strip() in turn.answer for tag in THOUGHT):
                if options.enable_thinking:
                    target.insert(0, EMPTY_THOUGHT)
                else:
                    source.append(EMPTY_THOUGHT)
            parts += [source, target]
            opening, before_prompt = [], ""
        return parts

    def spelled(self, part: Part) -> Iterator[str]:
        """With the text of each token."""
        return (piece if isinstance(piece, str) else self.spellings.get(piece, piece.text) for piece in part)

    def _source(self, turn: Turn, before_prompt: str) -> Pieces:
        part = self.template.observation if turn.from_tools else ()
        return self._filled(part or self.template.user, before_prompt + BETWEEN_TOOL_REPLIES.join(turn.prompts))

    def _filled(self, part: Part, message: str = "") -> Pieces:
        return [
            self._ids[text] if isinstance(piece, Token) else text.replace(X, message)
            for piece, text in zip(part, self.spelled(part), strict=True)
            if text
        ]
