"""The Jinja that makes `apply_chat_template` render a conversation as it was trained.

A step rewrites `messages` or sets a variable for all that follows, so steps can stand before any template.
"""

import contextlib
import json
import re
from collections.abc import Collection
from typing import Any

from ..rows.conversations import ToolUse
from ..rows.thoughts import BLOCK, EMPTY_BLOCK, FIELDS
from .chat_format import BETWEEN_TOOL_REPLIES, ChatFormat, NamedFormat
from .jinja import RenderError, literal
from .jinja_format import JinjaFormat, name_for
from .templates import Part, X
from .tool_formats import PLAIN_TOOLS

_KEYS = re.compile(r"\{#- Shardline: (\{[^#]*\}) #\}")  # the first line of a saved named template

# vLLM passes the parts of a message only to a template that has a loop right over `message.content`.
_PARTS_AS_TEXT = """\
{%- set joined = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set text %}
        {%- if message.content is string %}{{ message.content }}
        {%- elif message.content %}
            {%- for part in message.content %}
                {%- if part.type in ('video', 'video_url') or part.video %}<|vision_start|><|video_pad|><|vision_end|>
                {%- elif part.text is string %}{{ part.text }}
                {%- else %}<|vision_start|><|image_pad|><|vision_end|>
                {%- endif %}
            {%- endfor %}
        {%- endif %}
    {%- endset %}
    {%- set joined.messages = joined.messages + [dict(message, content=text)] %}
{%- endfor %}
{%- set messages = joined.messages %}
"""
_SWITCH = """\
{{%- set {name} = {name} if {name} is boolean else {default} %}}
"""
_WITHOUT_BLOCKS = """\
{%- macro without_blocks(answer) %}
    {%- set kept %}
        {%- for piece in answer.split('</think>') %}
            {%- set piece = piece if loop.first else piece.lstrip('\\r\\n') %}
            {{- piece if loop.last else piece.split('<think>')[0] if '<think>' in piece else '' }}
        {%- endfor %}
    {%- endset %}
    {{- kept.lstrip('\\n') }}
{%- endmacro %}
"""
_WRAPPED_TOOLS = """\
{%- set wrapped = namespace(tools=[]) %}
{%- for tool in tools or [] %}
    {%- set as_is = tool.type == 'function' and tool.function %}
    {%- set tool = tool if as_is else {'type': 'function', 'function': tool.function or tool} %}
    {%- set wrapped.tools = wrapped.tools + [tool] %}
{%- endfor %}
{%- set tools = wrapped.tools %}
"""

# The steps before a model's own template.
_DEFAULT_SYSTEM = """\
{{%- if messages[0].role != 'system' or not messages[0].content %}}
    {{%- set others = messages[1:] if messages[0].role == 'system' else messages %}}
    {{%- set messages = [{{'role': 'system', 'content': {text}}}] + others %}}
{{%- endif %}}
"""
_NO_THINKING = """\
{{%- set unthinking = namespace(messages=[]) %}}
{{%- for message in messages %}}
    {{%- if message.role == 'assistant' and not enable_thinking %}}
        {{%- set others = message | items | rejectattr('0', 'in', {fields}) | list %}}
        {{%- set message = dict(others, content=without_blocks(message.content or '')) %}}
    {{%- endif %}}
    {{%- set unthinking.messages = unthinking.messages + [message] %}}
{{%- endfor %}}
{{%- set messages = unthinking.messages %}}
"""
_TOOLS_AS_TEXT = """\
{{%- if tools %}}
    {{%- set has_system = messages[0].role == 'system' %}}
    {{%- set listed %}}{{{{ messages[0].content if has_system else '' }}}}{listing}{{% endset %}}
    {{%- set messages = [{{'role': 'system', 'content': listed}}] + (messages[1:] if has_system else messages) %}}
{{%- endif %}}
{{%- set tools = none %}}
"""
_CALLS_AS_TEXT = """\
{{%- set plain = namespace(messages=[]) %}}
{{%- for message in messages %}}
    {{%- if message.tool_calls %}}
        {{%- set calls = message.tool_calls %}}
        {{%- set said = message.content ~ '\\n' if (message.content or '') | trim else '' %}}
        {{%- set text %}}{{{{ said }}}}{calls}{{% endset %}}
        {{%- set message = dict(message | items | rejectattr('0', 'eq', 'tool_calls') | list, content=text) %}}
    {{%- elif message.role == 'tool' and not loop.first and loop.previtem.role == 'tool' %}}
        {{%- set message = {{'role': 'user', 'content': plain.messages[-1].content ~ '\\n' ~ message.content}} %}}
        {{%- set plain.messages = plain.messages[:-1] %}}
    {{%- elif message.role == 'tool' %}}
        {{%- set message = {{'role': 'user', 'content': message.content}} %}}
    {{%- endif %}}
    {{%- set plain.messages = plain.messages + [message] %}}
{{%- endfor %}}
{{%- set messages = plain.messages %}}
"""
# Around it, as its prompt may open a thought whatever it is passed.
_WITHOUT_OPENING = """\
{{%- set whole_text %}}
{template}{{% endset %}}
{{%- set opens = add_generation_prompt and not enable_thinking and whole_text.endswith({opening}) %}}
{{{{- whole_text[:-({opening} | length)] if opens else whole_text }}}}
"""

# A named template.
_CHAT = """\
{{%- macro text_of(message) %}}
    {{{{- message.content if message.content is string else (message.content or []) | map(attribute='text') | join }}}}
{{%- endmacro %}}
{{%- set has_system = messages[0].role in ('system', 'developer') %}}
{{%- set system %}}
    {{{{- (text_of(messages[0]) if has_system else '') or {default_system} }}}}
    {{%- if tools %}}{listing}{{% endif %}}
{{%- endset %}}
{{%- set opening = ({system}) if system else '' %}}
{{{{- {prefix} ~ {opening_alone} }}}}
{{%- set turns = messages[1:] if has_system else messages %}}
{{%- for message in turns %}}
    {{%- set text = text_of(message) %}}
    {{%- if message.role == 'assistant' %}}
        {{%- set calls = message.tool_calls or [] %}}
        {{%- if calls %}}
            {{%- set text = text ~ '\\n' if text | trim else '' %}}
        {{%- endif %}}
{thinking}\
        {{%- set text %}}{{{{ text }}}}{calls}{{% endset %}}
        {{{{- {answer} }}}}
    {{%- elif message.role == 'user' %}}
        {{%- set text = {opening_in_prompt} ~ text %}}
        {{{{- {user} }}}}
    {{%- elif message.role in ('system', 'developer') %}}
        {{%- set system = text %}}
        {{{{- {system} }}}}
    {{%- else %}}
        {{{{- ({between} if not loop.first and loop.previtem.role == message.role else {before}) ~ text }}}}
        {{{{- {after} if loop.last or loop.nextitem.role != message.role else '' }}}}
    {{%- endif %}}
{{%- endfor %}}
"""
_THINKING = """\
        {{%- set thought = {thought} %}}
        {{%- if not ({keeps}) %}}
            {{%- set text = without_blocks(text) %}}
        {{%- elif thought is string and thought | trim and '</think>' not in text %}}
            {{%- set text = {opener} ~ thought.strip('\\n') ~ {closer} ~ text.lstrip('\\n') %}}
        {{%- endif %}}
        {{%- if {may_think} and '<think>' not in text and '</think>' not in text %}}
            {{%- set text = {empty} ~ text %}}
        {{%- endif %}}
"""
_PROMPT_NOT_TO_THINK = f"{{{{- {literal(EMPTY_BLOCK)} if add_generation_prompt and not enable_thinking else '' }}}}\n"


def trained_templates(chat: ChatFormat, sees: bool, tool_uses: Collection[ToolUse]) -> dict[str, str]:
    """By name. A model that `sees` takes images and videos as parts of a message."""
    opening = _PARTS_AS_TEXT if sees else ""
    if isinstance(chat, NamedFormat):
        return {"default": _keys_line(chat) + opening + named_jinja(chat)}
    assert isinstance(chat, JinjaFormat)
    names = chat.templates.keys() & {"default", "tool_use"}
    with_tools = {name_for(chat.templates, use == "listed") for use in tool_uses}
    return {**chat.templates, **{name: opening + own_jinja(chat, name, name in with_tools) for name in names}}


def keys_of(source: str | None) -> dict[str, Any] | None:
    """The keys that a saved named template was made with."""
    with contextlib.suppress(ValueError, RecursionError):
        if found := _KEYS.match(source or ""):
            keys: dict[str, Any] = json.loads(found[1])
            return keys
    return None


def _keys_line(chat: NamedFormat) -> str:
    options = chat.options
    keys = {
        "template": chat.description,
        "default_system": options.default_system,
        "enable_thinking": options.enable_thinking,
    }
    return "{#- Shardline: " + json.dumps(keys).replace("#", "\\u0023") + " #}\n"


def own_jinja(chat: JinjaFormat, name: str, with_tools: bool) -> str:
    steps, source, thinking = [], chat.templates[name], chat.options.enable_thinking
    if chat.default_system:
        steps.append(_DEFAULT_SYSTEM.format(text=literal(chat.default_system)))
    if not thinking:
        steps.append(_switch(chat))
    if chat.options.preserve_thinking and "preserve_thinking" in source:
        steps.append(_SWITCH.format(name="preserve_thinking", default="true"))
    if thinking is False:
        steps += [_WITHOUT_BLOCKS, _NO_THINKING.format(fields=list(FIELDS))]
    with contextlib.suppress(RenderError):  # then no row was trained with this one
        if with_tools and not (markup := chat.markup(name)).takes_tools:
            steps += [] if markup.needs_tools else [_WRAPPED_TOOLS, _TOOLS_AS_TEXT.format(listing=PLAIN_TOOLS.listing)]
            steps.append(_CALLS_AS_TEXT.format(calls=PLAIN_TOOLS.calls))
        if not thinking and (opening := chat.markup(name, thinks=False).unanswered_opening()):
            # Jinja drops a template's last line break.
            source = _WITHOUT_OPENING.format(template=source.removesuffix("\n"), opening=literal(opening))
    return "".join(steps) + source


def named_jinja(chat: NamedFormat) -> str:
    template = chat.template

    def around(part: Part) -> tuple[str, str]:
        before, _, after = "".join(chat.spelled(part)).partition(X)
        return literal(before), literal(after)

    def filled(part: Part, variable: str) -> str:
        return f" ~ {variable} ~ ".join(around(part))

    before, after = around(template.observation or template.user)
    source = _WRAPPED_TOOLS + _CHAT.format(
        default_system=literal(chat.default_system),
        listing=template.tools.listing,
        calls=template.tools.calls,
        thinking=_thinking(chat) if template.thinks else "",
        prefix=around(template.prefix)[0],
        system=filled(template.system, "system"),
        opening_alone="''" if template.system_in_first_prompt else "opening",
        opening_in_prompt="(opening if loop.first else '')" if template.system_in_first_prompt else "''",
        user=filled(template.user, "text"),
        answer=filled(template.answer, "text"),
        before=before,
        between=literal(BETWEEN_TOOL_REPLIES),
        after=after,
    )
    return _switch(chat) + _WITHOUT_BLOCKS + source + _PROMPT_NOT_TO_THINK if template.thinks else source


def _switch(chat: ChatFormat) -> str:
    return _SWITCH.format(name="enable_thinking", default="false" if chat.options.enable_thinking is False else "true")


def _thinking(chat: NamedFormat) -> str:
    """`NamedFormat.parts` does the same in Python."""
    may_think = "loop.last" if chat.options.forgets_thoughts else "true"
    return _THINKING.format(
        thought=" or ".join(f"message.{field}" for field in FIELDS),
        keeps=f"{may_think} and enable_thinking" if chat.options.enable_thinking is False else may_think,
        may_think=may_think,
        opener=literal(BLOCK[0]),
        closer=literal(BLOCK[1]),
        empty=literal(EMPTY_BLOCK),
    )
