"""Compiles Jinja as transformers does for a chat template: in a sandbox, because it comes with the model."""

import datetime
import functools
import json
import re
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from jinja2 import Template

# The day that Llama 3.1's own template assumes. The real one would change the tokens between nodes, and on resuming.
TODAY = datetime.datetime(2024, 7, 26)

# transformers' own tag around an answer. Answers are found without it here.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class RenderError(Exception):
    pass


def render(source: str, **variables: Any) -> str:
    try:
        return _compiled(source).render(**variables)
    except Exception as error:  # a template can fail in any way that an expression can
        raise RenderError(str(error) or type(error).__name__) from None


def literal(text: str) -> str:
    """The Jinja expression for this text."""
    return json.dumps(text, ensure_ascii=False)


@functools.cache
def _compiled(source: str) -> "Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: TODAY.strftime(pattern))
    return environment.from_string(_GENERATION_TAG.sub(_plain_block, source))


def _plain_block(tag: re.Match[str]) -> str:
    return f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}"


def _refuse(message: str) -> NoReturn:
    raise RenderError(message)
