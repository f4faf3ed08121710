"""How a template lists tools and writes calls. They are Jinja, so that a saved chat template has the very same."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from ..rows.cells import Json
from .jinja import literal, render
from .jinja_process import TODAY

# A caller may pass a call without its wrapping, and its arguments as JSON text.
_EACH_CALL = (
    "{% for call in calls %}{% set function = call.function or call %}{% set given = function.arguments or {} %}"
)
_EACH_CALL_AS_JSON = _EACH_CALL + "{% set arguments = given if given is string else given | tojson %}"


@dataclass(frozen=True)
class ToolFormat:
    listing: str  # of `tools`, each {"type": "function", "function": {...}}; it follows the system text
    calls: str  # of `calls`, each {"function": {"name": ..., "arguments": ...}}

    def list_tools(self, tools: Sequence[Json]) -> str:
        return render(self.listing, tools=tools)

    def write_calls(self, calls: Sequence[Json]) -> str:
        return render(self.calls, calls=[_as_passed(call["function"]) for call in calls]) if calls else ""


def _as_passed(function: Json) -> Json:
    """Arguments that are no object go as JSON text, or a string among them would be taken for that."""
    given = function["arguments"]
    return function if isinstance(given, dict) else function | {"arguments": json.dumps(given, ensure_ascii=False)}


def _say(text: str) -> str:
    return "{{ " + literal(text) + " }}"


QWEN_TOOLS = ToolFormat(
    listing=_say(
        "\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
        "You are provided with function signatures within <tools></tools> XML tags:\n<tools>"
    )
    # A flat tool that calls itself a function is listed without the wrapping.
    + r"{% for tool in tools %}{% set flat = tool.function and tool.function.type == 'function' %}"
    + r"{{ '\n' ~ (tool.function if flat else tool) | tojson }}{% endfor %}"
    + _say(
        "\n</tools>\n\nFor each function call, return a json object with function name and arguments within "
        '<tool_call></tool_call> XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n'
        "</tool_call>"
    ),
    calls=(
        _EACH_CALL_AS_JSON
        + r"""{{ '<tool_call>\n{"name": ' ~ function.name | tojson ~ ', "arguments": ' ~ arguments ~ '}' }}"""
        + r"{{ '\n</tool_call>' }}{{ '' if loop.last else '\n' }}{% endfor %}"
    ),
)

TAGGED_TOOLS = ToolFormat(
    listing=_say("\n\n# Tools\n\nYou have access to the following functions:\n\n<tools>")
    + r"{% for tool in tools %}{{ '\n' ~ tool.function | tojson }}{% endfor %}"
    + _say(
        "\n</tools>\n\nIf you choose to call a function ONLY reply in the following format with NO suffix:\n\n"
        "<tool_call>\n<function=example_function_name>\n"
        "<parameter=example_parameter_1>\nvalue_1\n</parameter>\n"
        "<parameter=example_parameter_2>\nThis is the value for the second parameter\nthat can span\nmultiple lines\n"
        "</parameter>\n</function>\n</tool_call>\n\n<IMPORTANT>\nReminder:\n"
        "- Function calls MUST follow the specified format: an inner <function=...></function> block must be nested "
        "within <tool_call></tool_call> XML tags\n"
        "- Required parameters MUST be specified\n"
        "- You may provide optional reasoning for your function call in natural language BEFORE the function call, "
        "but NOT after\n"
        "- If there is no function call available, answer the question like normal with your current knowledge and "
        "do not tell the user about function calls\n</IMPORTANT>"
    ),
    calls=(
        _EACH_CALL
        + r"{% if given is not mapping %}"  # Jinja cannot parse JSON text
        + r"{{ raise_exception('the arguments of a call must be an object of names and values') }}{% endif %}"
        + r"{{ '<tool_call>\n<function=' ~ function.name ~ '>\n' }}{% for name, value in given | items %}"
        + r"{{ '<parameter=' ~ name ~ '>\n' ~ (value if value is string else value | tojson) ~ '\n</parameter>\n' }}"
        + r"{% endfor %}{{ '</function>\n</tool_call>' }}{{ '' if loop.last else '\n' }}{% endfor %}"
    ),
)

LLAMA3_TOOLS = ToolFormat(
    listing=_say(
        f"Cutting Knowledge Date: December 2023\nToday Date: {TODAY:%d %b %Y}\n\n"
        "You have access to the following functions. To call a function, please respond with JSON for a function call. "
        'Respond in the format {"name": function name, "parameters": dictionary of argument name and its value}. '
        "Do not use variables.\n\n"
    )
    + r"{% for tool in tools %}{{ tool | tojson(indent=4) ~ '\n\n' }}{% endfor %}",
    calls=(
        r"{{ '[' if calls[1:] else '' }}"
        + _EACH_CALL_AS_JSON
        + r"""{{ '{"name": ' ~ function.name | tojson ~ ', "parameters": ' ~ arguments ~ '}' }}"""
        + r"{{ '' if loop.last else ', ' }}{% endfor %}{{ ']' if calls[1:] else '' }}"
    ),
)

PLAIN_TOOLS = ToolFormat(
    listing=_say("You have access to the following tools:\n")
    + (
        r"{% for tool in tools | map(attribute='function') %}{% set schema = tool.parameters or {} %}"
        r"{{ '> Tool Name: ' ~ tool.name ~ '\nTool Description: ' ~ (tool.description or '') ~ '\nTool Args:\n' }}"
        r"{% for name, field in (schema.properties or {}) | items %}"
        r"{{ '  - ' ~ name ~ ' (' ~ field.type ~ (', required' if name in (schema.required or []) else '') ~ '): ' }}"
        r"{{ field.description or '' }}"
        r"{% if field.enum %}{{ ', should be one of [' ~ field.enum | join(', ') ~ ']' }}{% endif %}"
        r"{% if field.get('items') %}{{ ', where each item should be ' ~ field['items'].type }}{% endif %}"
        r"{{ '\n' }}{% endfor %}{{ '\n' }}{% endfor %}"
    )
    + _say("Use the following format if using a tool:\n```\nAction: tool name (one of [")
    + r"{{ tools | map(attribute='function.name') | join(', ') }}"
    + _say(
        "])\nAction Input: the input to the tool, in a JSON format representing the kwargs "
        '(e.g. ```{"input": "hello world", "num_beams": 5}```)\n```\n'
    ),
    calls=(
        _EACH_CALL_AS_JSON
        + r"{{ 'Action: ' ~ function.name ~ '\nAction Input: ' ~ arguments }}"
        + r"{{ '' if loop.last else '\n' }}{% endfor %}"
    ),
)
