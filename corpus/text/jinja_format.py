"""From a conversation to the segments that are tokenised, by the model's own chat templates."""

import functools
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ...checkpoints_tools.hf_folder import PROCESSORS_TEMPLATE_FILE, TOKENIZER_CONFIG, jinja_templates
from ...errors import UserError
from ..rows.cells import BadRowError
from ..rows.conversations import Conversation, Turn
from .chat_format import ChatFormat, ChatOptions, Exchange, NamedFormat, Segments
from .jinja import RenderError
from .jinja_markup import JinjaMarkup, shared_start
from .tokenizer_kinds import Tokenizer, optional_json
from .tool_formats import PLAIN_TOOLS


def own_templates(folder: Path) -> dict[str, str]:
    """By name. As in transformers, files of their own win over the configs."""
    found = jinja_templates(folder) or optional_json(folder / TOKENIZER_CONFIG).get("chat_template")
    found = found or optional_json(folder / PROCESSORS_TEMPLATE_FILE).get("chat_template")
    if isinstance(found, list):
        found = {item.get("name"): item.get("template") for item in found if isinstance(item, dict)}
    named = found if isinstance(found, dict) else {"default": found}
    return {name: source for name, source in named.items() if source and isinstance(source, str)}


def own_template(folder: Path) -> str | None:
    """The one for a conversation without tools."""
    return own_templates(folder).get("default")


def name_for(templates: Mapping[str, str], has_tools: bool) -> str:
    """Of the template that `apply_chat_template` would choose."""
    return "tool_use" if has_tools and "tool_use" in templates else "default"


def choose_format(folder: Path, tokenizer: Tokenizer, template: str | None, options: ChatOptions) -> ChatFormat:
    if template is None and (templates := own_templates(folder)):
        try:
            return JinjaFormat(templates, tokenizer, options)
        except RenderError as error:
            raise UserError(f"The chat template in {folder} cannot be trained with: {error}. Set `template`.") from None
    return NamedFormat(template or "empty", tokenizer, options)


class JinjaFormat(ChatFormat):
    description = "the model's own"

    def __init__(self, templates: Mapping[str, str], tokenizer: Tokenizer, options: ChatOptions) -> None:
        self.templates, self.options, self._tokenizer = templates, options, tokenizer
        self.default_system = options.default_system or ""
        self.thinks = not options.enable_thinking or any("enable_thinking" in source for source in templates.values())
        self._markups = functools.cache(self._new_markup)
        name = name_for(templates, has_tools="default" not in templates)
        usual = self.markup(name)
        self.stop_token = usual.stop, tokenizer.special_ids[usual.stop]
        self.drops_thoughts = usual.drops_thoughts and options.enable_thinking is not False
        with suppress(RenderError):  # a template may refuse to be asked
            self.thinks_only_if_asked = bool(options.enable_thinking) and usual.leads != self._markups(name, True).leads

    def markup(self, name: str, thinks: bool = True) -> JinjaMarkup:
        """For a conversation with thinking, or one without: `enable_thinking: null` tells them apart."""
        wanted = self.options.enable_thinking
        # True is a job's default, so it leaves the template to its own.
        return self._markups(name, thinks if wanted is None else None if wanted else False)

    def parts(self, conversation: Conversation) -> list[Segments]:
        name = name_for(self.templates, bool(conversation.tools))
        markup = self.markup(name, any(turn.thinks for turn in conversation.turns))
        conversation = self._adapted(conversation, markup)
        leads = [
            (*markup.leads[turn.from_tools], *self.markup(name, turn.thinks).leads.get(turn.from_tools, ()))
            for turn in conversation.turns
        ]
        return [[text] for text in markup.texts(conversation, leads)]

    def exchanges(self, parts: list[list[int]]) -> list[Exchange]:
        found = []
        for number, (prompt, whole) in enumerate(super().exchanges(parts)):
            shared = shared_start(prompt, whole)  # a token across the boundary belongs to the answer
            found.append((whole[1 if number else 0 : shared], whole[shared:]))
        return found

    def _new_markup(self, name: str, enable_thinking: bool | None) -> JinjaMarkup:
        if name not in self.templates:
            raise RenderError(f"none is named `{name}`, only {', '.join(map(str, self.templates))}")
        switches = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        switches |= {"preserve_thinking": True} if self.options.preserve_thinking else {}
        return JinjaMarkup(self.templates[name], self._tokenizer, switches, needs_tools=name == "tool_use")

    def _adapted(self, conversation: Conversation, markup: JinjaMarkup) -> Conversation:
        """`saved_template.own_jinja` does the same in Jinja."""
        system, tools, turns = conversation
        system = system or self.default_system
        if self.options.enable_thinking is False:
            turns = list(map(Turn.without_thinking, turns))
        if not markup.takes_tools:
            turns = list(map(_in_plain_text, turns))
            if tools and not markup.needs_tools:
                system, tools = system + PLAIN_TOOLS.list_tools(tools), None
        if system and not markup.takes_system:
            raise BadRowError("it has a system prompt or tools, for which the model's chat template has no place")
        return Conversation(system, tools, turns)


def _in_plain_text(turn: Turn) -> Turn:
    answer = turn.answer + PLAIN_TOOLS.write_calls(turn.calls)
    return turn._replace(prompts=("\n".join(turn.prompts),), from_tools=False, answer=answer, calls=())
