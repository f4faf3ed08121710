"""Takes out of tools and calls the nulls that a table has put in, and leaves those that mean something.

A table gives each object the fields of all others in its column, and the nulls stay when it is written as JSON. Where
JSON Schema has no place for a null, it is always padding. In a row that is known to be `padded`, so is a null that its
type forbids. A table does not look into JSON text, so that counts as padded only if it shows padding itself.
"""

from typing import Any

from .cells import Json

AS_TEXT = "as_text"  # in a call until it is unpadded: whether the row has its arguments in JSON text

_VALUES = ("default", "const", "example")  # keywords that take any value
_LISTS_OF_VALUES = ("enum", "examples")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def unpadded_tool(schema: Any, padded: bool) -> Any:
    """A tool, or any schema in it."""
    if isinstance(schema, list):
        return [unpadded_tool(item, padded) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for key, value in schema.items():
        if value is None:
            if key in _VALUES and (not padded or _allows_null(schema)):
                kept[key] = None
        elif key in _VALUES + _LISTS_OF_VALUES:
            kept[key] = value
        elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            kept[key] = {name: unpadded_tool(each, padded) for name, each in value.items() if each is not None}
        else:
            kept[key] = unpadded_tool(value, padded)
    return kept


def unpadded_call(call: Json, tools: list[Json], padded: bool) -> Json:
    """The tools are unpadded already."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    schema = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)
    arguments = _unpadded_value(arguments, schema, padded and not call[AS_TEXT])
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _unpadded_value(value: Any, schema: Any, padded: bool) -> Any:
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [_unpadded_value(item, schema.get("items"), padded) for item in value]
    if not isinstance(value, dict):
        return value
    declared = schema.get("properties")
    closed = isinstance(declared, dict) and not schema.get("additionalProperties")
    declared = declared if isinstance(declared, dict) else {}

    def means_null(name: str) -> bool:
        return (not padded or _allows_null(declared[name])) if name in declared else not (padded or closed)

    return {
        name: _unpadded_value(item, declared.get(name), padded)
        for name, item in value.items()
        if item is not None or means_null(name)
    }


def _allows_null(schema: Any) -> bool:
    if not isinstance(schema, dict) or schema.get("nullable"):
        return True
    if isinstance(choices := schema.get("anyOf") or schema.get("oneOf"), list):
        return any(map(_allows_null, choices))
    types = schema.get("type") or "null"
    return "null" in (types if isinstance(types, list) else [types])
