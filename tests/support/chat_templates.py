"""Chat templates that behave as those of published models do, and tiny models that have them."""

import json

from shardline.checkpoints_tools.hf_folder import read_companions

from .corpus import QWEN, model_with
from .jobs import REFERENCE

QWEN3 = REFERENCE / "models" / "qwen3"
BAR = "\uff5c"
R1_BOS, R1_EOS = (f"<{BAR}{edge}▁of▁sentence{BAR}>" for edge in ("begin", "end"))
R1_USER, R1_ASSISTANT = f"<{BAR}User{BAR}>", f"<{BAR}Assistant{BAR}>"

# It knows neither tools nor thinking, as SmolLM2's.
PLAIN = r"""{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ message.content ~ '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' }}
"""
# Without thinking, every answer follows an empty block, as in SmolLM3's.
SWITCH = r"""{%- set opening = '<think>\n\n</think>\n' if enable_thinking is false else '' %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ (opening if message.role == 'assistant' else '') }}
    {{- message.content ~ '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' ~ opening if add_generation_prompt else '' }}
"""
# The second of two named templates, as in Hermes. It fails without tools.
TOOL_USE = r"""{{- '<|im_start|>system\nFunctions: ' ~ tools | list | tojson ~ '<|im_end|>\n' }}
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' ~ call.function | tojson ~ '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' }}
"""
# It takes tools and `reasoning_content`, and keeps thinking only after the user's last message, as Qwen3's.
REASONING = r"""{{- '<|im_start|>tools\n' ~ tools | tojson ~ '<|im_end|>\n' if tools else '' }}
{%- for message in messages %}
    {%- set text = message.content %}
    {%- if message.role == 'assistant' %}
        {%- set inline = text.split('</think>')[0].split('<think>')[-1] if '</think>' in text else '' %}
        {%- set thought = (message.reasoning_content or inline).strip('\n') %}
        {%- set text = text.split('</think>')[-1].lstrip('\n') %}
        {%- if 'user' not in messages[loop.index:] | map(attribute='role') | list and (thought or loop.last) %}
            {%- set text = '<think>\n' ~ thought ~ '\n</think>\n\n' ~ text %}
        {%- endif %}
    {%- endif %}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ text }}
    {%- for call in message.tool_calls or [] %}{{ '<tool_call>' ~ call.function | tojson }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}
"""
# As Qwen3.6's: tools before the system text, calls in tags, parts read in a macro, and a prompt that opens a thought.
# Every answer since the last query has a block, and a user's message that is a tool's reply is no query.
TAGGED = r"""{%- macro shown(content) %}
    {%- if content is string %}{{ content }}
    {%- else %}
        {%- for part in content %}
            {{- part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}
        {%- endfor %}
    {%- endif %}
{%- endmacro %}
{%- set query = namespace(place=0) %}
{%- for message in messages %}
    {%- if message.role == 'user' and not (shown(message.content) | trim).endswith('</tool_response>') %}
        {%- set query.place = loop.index %}
    {%- endif %}
{%- endfor %}
{%- set system = shown(messages[0].content) | trim if messages[0].role == 'system' else '' %}
{%- set opening = [tools | tojson if tools else '', system] | select | join('\n\n') %}
{{- '<|im_start|>system\n' ~ opening ~ '<|im_end|>\n' if opening else '' }}
{%- for message in messages %}
    {%- set text = shown(message.content) | trim %}
    {%- if message.role == 'assistant' %}
        {%- set inline = text.split('</think>')[0].split('<think>')[-1] if '</think>' in text else '' %}
        {{- '<|im_start|>assistant\n' }}
        {%- if preserve_thinking or loop.index > query.place %}
            {{- '<think>\n' ~ (message.reasoning_content or inline) | trim ~ '\n</think>\n\n' }}
        {%- endif %}
        {{- text.split('</think>')[-1] | trim }}
        {%- for call in message.tool_calls or [] %}
            {{- '<tool_call>\n<function=' ~ call.function.name ~ '>\n' }}
            {%- for key, value in call.function.arguments.items() %}
                {{- '<parameter=%s>\n%s\n</parameter>\n' % (key, value) }}
            {%- endfor %}
            {{- '</function>\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- elif message.role != 'system' %}
        {%- set text = '<tool_response>\n' ~ text ~ '\n</tool_response>' if message.role == 'tool' else text %}
        {{- '<|im_start|>user\n' ~ text ~ '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' ~ ('\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}
"""
# It thinks only if it is asked to, as Qwen3.5-0.8B's.
QUIET = TAGGED.replace("enable_thinking is false", "enable_thinking is not true")
# It removes all thinking, and opens a thought when it prompts.
R1 = r"""{{- bos_token }}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}{{ 'ASSISTANT' ~ message.content.split('</think>')[-1] ~ eos_token }}
    {%- else %}{{ ('USER' if message.role == 'user' else '') ~ message.content }}
    {%- endif %}
{%- endfor %}
{{- 'ASSISTANT<think>\n' if add_generation_prompt else '' }}
""".replace("USER", R1_USER).replace("ASSISTANT", R1_ASSISTANT)
NAMED = {"default": PLAIN, "tool_use": TOOL_USE, "rag": "{{ documents }}"}


def with_template(folder, source):
    return model_with(folder, QWEN3, chat_template=source)


def with_named_list(folder):
    return model_with(folder, QWEN, chat_template=[{"name": name, "template": text} for name, text in NAMED.items()])


def with_named_files(folder):
    (model_with(folder, QWEN) / "additional_chat_templates").mkdir()
    for name, text in NAMED.items():
        file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
        (folder / file).write_text(text)
    return folder


def r1_distill(folder):
    """The tiny Qwen3, with the markers and the template of DeepSeek-R1's distills."""
    tokens = {"bos_token": R1_BOS, "eos_token": R1_EOS, "pad_token": R1_EOS}
    model_with(folder, QWEN3, chat_template=R1, tokenizer_class="PreTrainedTokenizerFast", **tokens)
    text = json.dumps(json.loads((folder / "tokenizer.json").read_bytes()), ensure_ascii=False)
    markers = {"<|endoftext|>": R1_BOS, "<|im_end|>": R1_EOS, "<|im_start|>": R1_USER, "<tool_call>": R1_ASSISTANT}
    for old, new in markers.items():
        text = text.replace(old, new)
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    return folder


def with_a_marked_letter(folder):
    """Gives the tokenizer there one token for a letter and a combining mark that NFC leaves apart. Returns both."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary, letter, (first, second) = tokenizer["model"]["vocab"], "q", "\u00cc\u0123"  # the bytes of U+0301
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}  # or their ids would move
    for pair in ([letter, first], [letter + first, second]):
        vocabulary["".join(pair)] = len(vocabulary)
        tokenizer["model"]["merges"].append(pair)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return "q\u0301", len(vocabulary) - 1


def saved(folder, model, changes):
    """The files that a run writes beside its weights."""
    folder.mkdir()
    for name, content in (read_companions(model) | changes).items():
        (folder / name).write_bytes(content)
    return folder
