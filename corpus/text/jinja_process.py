"""The process in which `jinja.py` renders templates. It answers each request on its standard input.

A template comes with the model, and one expression can take any time and memory. So the system keeps the limits, and
no operation of Jinja's has to be known here. This file runs by itself, and imports nothing of Shardline.
"""

import datetime
import functools
import json
import marshal
import re
import resource
import signal
import sys
import time
from typing import IO, Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

# The day that Llama 3.1's own template assumes. The real one would change the tokens between nodes, and on resuming.
TODAY = datetime.datetime(2024, 7, 26)

MOST_MEMORY = 2**30
# Processor time, which a busy host does not use up. Qwen's and Llama's take under a tenth of this.
SECONDS_AN_ITEM, SECONDS_A_BYTE = 0.001, 5 / 2**20
SPARE_SECONDS = 2.0
CHARACTERS_AN_ITEM, CHARACTERS_A_BYTE, SPARE_CHARACTERS = 2**10, 8, 2**16
LONGEST_FAULT = 1000

# transformers' own tag around an answer. Answers are found without it here.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Environment(ImmutableSandboxedEnvironment):
    """As transformers sets it up."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        self.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: TODAY.strftime(pattern))
        self._allowed: set[tuple[type, str]] = set()

    def make_globals(self, d: Any) -> dict[str, Any]:
        """Every rendering copies them, which is slow from Jinja's ChainMap."""
        return dict(super().make_globals(d))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """The verdict takes a dozen checks of the object's type, so it is remembered."""
        if (kind := (type(obj), attr)) not in self._allowed and super().is_safe_attribute(obj, attr, value):
            self._allowed.add(kind)
        return kind in self._allowed

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja gets to `message.role` only by way of an AttributeError, which is slow."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


class _LimitedTemplate:
    """What a row takes beyond its own time comes out of a reserve, so that being slow on every row ends too."""

    def __init__(self, source: str) -> None:
        self._source, self._spare_seconds = source, SPARE_SECONDS

    def answer(self, variables: dict[str, Any], size: int) -> dict[str, str]:
        items = 1 + sum(len(value) for value in variables.values() if isinstance(value, list))  # messages and tools
        seconds = self._spare_seconds + items * SECONDS_AN_ITEM + size * SECONDS_A_BYTE
        characters = SPARE_CHARACTERS + len(self._source) + items * CHARACTERS_AN_ITEM + size * CHARACTERS_A_BYTE
        deadline = time.process_time() + seconds
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even within a single operation
        try:
            text = self._compiled.render(variables)
            if len(text) > characters:
                return {"excess": f"it writes {len(text):,} characters for a conversation of {size:,} bytes"}
            return {"text": text}
        except (MemoryError, OverflowError):
            return {"excess": f"it needs over {MOST_MEMORY >> 30} GiB of memory, or too large a number or range"}
        except RecursionError:
            return {"excess": "it recurses too deeply"}
        except Exception as error:  # a template can fail in any way that an expression can
            return {"fault": str(error)[:LONGEST_FAULT] or type(error).__name__}
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            self._spare_seconds = min(max(0.0, deadline - time.process_time()), SPARE_SECONDS)

    @functools.cached_property
    def _compiled(self) -> Template:
        """Within the limits too, as Jinja works out constant expressions here."""
        return _Environment().from_string(_GENERATION_TAG.sub(_plain_block, self._source))


def _plain_block(tag: re.Match[str]) -> str:
    return f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}"


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def send(stream: IO[bytes], value: Any) -> None:
    message = marshal.dumps(value, 2)  # later versions write a repeated object once, which would hide its size
    stream.write(len(message).to_bytes(8, "little") + message)
    stream.flush()


def receive(stream: IO[bytes]) -> bytes:
    """Nothing once the other side has ended."""
    return stream.read(int.from_bytes(stream.read(8), "little"))


def serve() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    templates: list[_LimitedTemplate] = []
    while request := receive(sys.stdin.buffer):
        template, variables = marshal.loads(request)  # a new one's source, or an earlier one's index
        if isinstance(template, str):
            templates.append(_LimitedTemplate(template))
            template = -1
        send(sys.stdout.buffer, templates[template].answer(variables, len(request)))


if __name__ == "__main__":
    serve()
