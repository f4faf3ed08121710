"""Reads `[JOB.yaml] [key=value | --key value | --flag]...` into one flat set of keys."""

from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path

import yaml

from ..errors import UserError

LARGEST_FILE = 2**20
DEEPEST_NESTING = 50


def read_job(arguments: Sequence[str]) -> dict[str, object]:
    """The command line wins over the file. Its values stay text, and each key's type decides how to read them."""
    remaining = deque(arguments)
    files: list[str] = []
    overrides: dict[str, object] = {}
    while remaining:
        argument = remaining.popleft()
        key, equals, value = argument.removeprefix("--").partition("=")
        if not argument.startswith("--") and (not equals or not key.replace("-", "_").isidentifier()):
            files.append(argument)
            continue
        if not equals:
            value = remaining.popleft() if remaining and _is_value(remaining[0]) else "true"
        overrides[key.replace("-", "_")] = None if value in ("null", "None") else value
    if files[1:]:
        raise UserError(f"Unexpected argument `{files[1]}`. Give one job file, then key=value or --key value.")
    return {**(_read_file(Path(files[0])) if files else {}), **overrides}


def _is_value(argument: str) -> bool:
    """Whether it belongs to the `--key` before it, and is not the next setting after a bare flag."""
    key, equals, _ = argument.partition("=")
    return not argument.startswith("--") and not (equals and key.isidentifier())


def _read_file(path: Path) -> dict[str, object]:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        _check_limits(path, content)
        job, tree = yaml.safe_load(content), yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"Cannot read the job file {path}: {error.strerror}. Settings are written key=value.") from None
    except yaml.reader.ReaderError as error:
        line = content[: error.position].count(b"\n") + 1
        raise UserError(
            f"{path}, line {line} is not UTF-8 text. Convert it, for example with `iconv -f GB18030 -t UTF-8`."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML. Correct it:\n{error}") from None
    if tree is None or not isinstance(job, dict):
        raise UserError(f"{path} must hold `key: value` lines, with a space after each colon.")
    for key, count in Counter(str(key.value) for key, _ in tree.value).items():
        if count > 1:
            raise UserError(f"{path} sets `{key}` {count} times. Keep one.")
    return {str(key): value for key, value in job.items()}


def _check_limits(path: Path, content: bytes) -> None:
    if len(content) > LARGEST_FILE:
        raise UserError(
            f"{path} is over {LARGEST_FILE >> 20} MiB, so it is no job file. Data is given as dataset=PATH."
        )
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > DEEPEST_NESTING and event.start_mark:
            raise UserError(
                f"{path}, line {event.start_mark.line + 1} is nested over {DEEPEST_NESTING} levels deep. "
                "A job is a flat list of `key: value` lines."
            )
