"""The files that make a saved model chat and stop as it was trained."""

import json
from pathlib import Path
from typing import Any

from ..checkpoints_tools.hf_folder import CONFIG
from ..errors import UserError
from .chat_format import BETWEEN_TOOL_REPLIES, EMPTY_THOUGHT, ChatFormat, ChatOptions, NamedFormat
from .jinja import RenderError, literal, render
from .own_format import PROCESSORS_TEMPLATE_FILE, TEMPLATE_FILE, choose_format, own_template
from .templates import Part, X
from .tokenizer_kinds import Tokenizer, open_tokenizer, optional_json, token_text, tokenizer_files

GENERATION_CONFIG = "generation_config.json"

_WITH_DEFAULT_SYSTEM = """\
{{%- if messages[0].role != 'system' %}}
    {{%- set messages = [{{'role': 'system', 'content': {text}}}] + messages %}}
{{%- endif -%}}
"""
_CHAT = """\
{{%- set has_system = messages[0].role == 'system' %}}
{{%- set system %}}
    {{{{- (messages[0].content if has_system else '') or {default_system} }}}}
    {{%- if tools %}}{listing}{{% endif %}}
{{%- endset %}}
{{%- set opening = ({system}) if system else '' %}}
{{{{- {prefix} ~ {opening_alone} }}}}
{{%- set turns = messages[1:] if has_system else messages %}}
{{%- for message in turns %}}
    {{%- if message.role == 'assistant' %}}
        {{%- set calls = message.tool_calls %}}
        {{%- set text %}}
            {{{{- message.content or '' }}}}
            {{%- if calls %}}{{{{ '\\n' if message.content else '' }}}}{calls}{{% endif %}}
        {{%- endset %}}
        {{{{- {answer} }}}}
    {{%- elif message.role == 'user' %}}
        {{%- set text = {opening_in_prompt} ~ message.content %}}
        {{{{- {user} }}}}
    {{%- else %}}
        {{{{- ({between} if not loop.first and loop.previtem.role == message.role else {before}) ~ message.content }}}}
        {{{{- {after} if loop.last or loop.nextitem.role != message.role else '' }}}}
    {{%- endif %}}
{{%- endfor %}}
"""
_PARTS_AS_TEXT = """\
{%- set joined = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set text %}
        {%- for part in ([{'text': message.content}] if message.content is string else message.content or []) %}
            {%- if part.type == 'video' or 'video' in part %}<|vision_start|><|video_pad|><|vision_end|>
            {%- elif 'text' in part %}{{ part.text }}
            {%- else %}<|vision_start|><|image_pad|><|vision_end|>
            {%- endif %}
        {%- endfor %}
    {%- endset %}
    {%- set joined.messages = joined.messages + [dict(message, content=text)] %}
{%- endfor %}
{%- set messages = joined.messages -%}
"""
_NO_THINKING = (
    "{%- if add_generation_prompt and enable_thinking is false %}{{ " + literal(EMPTY_THOUGHT) + " }}{% endif %}\n"
)


def template_files(model_folder: Path, template: str | None, default_system: str | None = None) -> dict[str, bytes]:
    """Nothing for a model without a tokenizer, or where neither the job nor the model has a template to train with."""
    if not tokenizer_files(model_folder) or not (template or own_template(model_folder)):
        return {}
    tokenizer = open_tokenizer(model_folder)
    try:
        chat = choose_format(model_folder, tokenizer, template, ChatOptions(default_system))
    except UserError:
        if template:
            raise
        return {}
    return {name: text.encode() for name, text in changed_files(model_folder, tokenizer, chat).items()}


def stopping_as(model_folder: Path, adapter: Path) -> dict[str, bytes]:
    """Other trainers save a tokenizer with the trained EOS beside an adapter, but no generation config."""
    if not tokenizer_files(adapter) or (adapter / GENERATION_CONFIG).is_file():
        return {}
    tokenizer, before = open_tokenizer(adapter), optional_json(model_folder / GENERATION_CONFIG)
    if (stop_id := tokenizer.id_of(tokenizer.eos_token) if tokenizer.eos_token else None) is None:
        return {}
    after = before | _stopping_at(stop_id, before, optional_json(model_folder / CONFIG))
    return {GENERATION_CONFIG: (json.dumps(after, indent=2) + "\n").encode()} if after != before else {}


def changed_files(folder: Path, tokenizer: Tokenizer, chat: ChatFormat) -> dict[str, str]:
    stop, stop_id = chat.stop_token
    tokens = {"eos_token": stop, "pad_token": tokenizer.named_tokens.get("pad_token", stop)}
    names = ("tokenizer_config.json", "special_tokens_map.json", GENERATION_CONFIG)
    before = {name: optional_json(folder / name) for name in names}
    config, token_map, generation = after = [dict(before[name]) for name in names]
    for values in (config, token_map) if token_map else (config,):
        values |= {name: token for name, token in tokens.items() if token_text(values.get(name)) != token}
    model_config = optional_json(folder / CONFIG)
    generation |= _stopping_at(stop_id, generation, model_config)
    files = {}
    own = own_template(folder)
    if isinstance(chat, NamedFormat):
        source = _PARTS_AS_TEXT * ("vision_config" in model_config) + _jinja(chat)
    else:
        source = _with_default_system(own or "", chat.default_system)
    if source != own and not prompts_alike(own, source, tokenizer):
        files[TEMPLATE_FILE] = source
        if "chat_template" in config:  # older readers look only there
            config["chat_template"] = source
        if (folder / PROCESSORS_TEMPLATE_FILE).is_file():
            files[PROCESSORS_TEMPLATE_FILE] = json.dumps({"chat_template": source}, indent=2) + "\n"
    changed = ((name, values) for name, values in zip(names, after, strict=True) if values != before[name])
    return files | {name: json.dumps(values, indent=2, ensure_ascii=False) + "\n" for name, values in changed}


def _stopping_at(stop_id: int, generation: dict[str, Any], model_config: dict[str, Any]) -> dict[str, Any]:
    """transformers takes the ids from config.json only while there is no generation_config.json."""
    names = ("eos_token_id",) if generation else ("bos_token_id", "eos_token_id", "pad_token_id")
    ids = {name: value for name in names if (value := generation.get(name, model_config.get(name))) is not None}
    stops = ids.get("eos_token_id", [])
    stops = stops if isinstance(stops, list) else [stops]
    return ids if stop_id in stops else ids | {"eos_token_id": [stop_id, *stops]}


def prompts_alike(own: str | None, other: str, tokenizer: Tokenizer) -> bool:
    """Whether two chat templates ask for an answer in the same words."""
    system, user, answer = ({"role": role, "content": role.title()} for role in ("system", "user", "assistant"))
    variables = {"tools": None, "add_generation_prompt": True, **tokenizer.named_tokens}
    try:
        return own is not None and all(
            render(own, messages=messages, **variables) == render(other, messages=messages, **variables)
            for messages in ([user], [system, user, answer, user])
        )
    except RenderError:
        return False


def _with_default_system(source: str, text: str) -> str:
    return _WITH_DEFAULT_SYSTEM.format(text=literal(text)) + source if text else source


def _jinja(chat: NamedFormat) -> str:
    template = chat.template

    def around(part: Part) -> tuple[str, str]:
        before, _, after = "".join(chat.spelled(part)).partition(X)
        return literal(before), literal(after)

    def filled(part: Part, variable: str) -> str:
        return f" ~ {variable} ~ ".join(around(part))

    before, after = around(template.observation or template.user)
    source = _CHAT.format(
        default_system=literal(chat.default_system),
        listing=template.tools.listing,
        calls=template.tools.calls,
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
    return source + (_NO_THINKING if template.thinks else "")
