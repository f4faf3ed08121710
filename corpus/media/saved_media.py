"""The columns `images` and `videos` of a `tokenized_path`, which refer to media as LLaMA-Factory's do."""

import functools
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import UserError
from ...models.media import MediaSource
from ..batches.cache import cache_root
from ..batches.examples import Examples
from ..rows.example import Example
from ..rows.schema import SEEN
from .media_files import is_embedded

if TYPE_CHECKING:
    import pyarrow


class SavedMedia:
    """All cells of a column have one type, which depends on all rows. Only the process that saves reads them."""

    def __init__(self, splits: Collection[Examples]) -> None:
        self._splits = [examples for examples in splits if examples.have_media]

    def types(self) -> dict[str, "pyarrow.DataType"]:
        import pyarrow

        with_content = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
        types = {}
        for column, (embedded, as_frames) in self._forms.items():
            one = with_content if True in embedded else pyarrow.string()
            medium = pyarrow.list_(one) if True in as_frames else one
            types[column] = pyarrow.string() if len(as_frames) > 1 else pyarrow.list_(medium)
        return types

    def cells(self, sequences: Sequence[Example]) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for column, (embedded, as_frames) in self._forms.items():
            media = []
            for source in _origins(sequences, column):
                files = [_with_content(file) if True in embedded else file for file in source.files]
                media.append(files if _is_frames(source, column) else files[0])
            cells[column] = (json.dumps(media) if len(as_frames) > 1 else media) if media else None
        return cells

    @functools.cached_property
    def _forms(self) -> dict[str, tuple[set[bool], set[bool]]]:
        """By column: whether its files came from the rows themselves, and whether its media are lists of frames."""
        forms: dict[str, tuple[set[bool], set[bool]]] = {column: (set(), set()) for column in SEEN if self._splits}
        for item in (item for examples in self._splits for item in examples):
            for column, (embedded, as_frames) in forms.items():
                for source in _origins(item, column):
                    embedded.update(is_embedded(file, cache_root()) for file in source.files)
                    as_frames.add(_is_frames(source, column))
        if any(True in embedded and len(as_frames) > 1 for embedded, as_frames in forms.values()):
            raise UserError("`tokenized_path` cannot hold embedded videos beside lists of frames. Remove that key.")
        return forms


def _origins(sequences: Sequence[Example], column: str) -> list[MediaSource]:
    media = (medium for example in sequences for medium in example.media)
    return [medium.source for medium in media if medium.source and SEEN[medium.is_video] == column]


def _is_frames(source: MediaSource, column: str) -> bool:
    return column == "videos" and not source.stored_frames


def _with_content(file: str) -> dict[str, Any]:
    """The cache may be deleted, so what lies there is copied."""
    return {"bytes": Path(file).read_bytes(), "path": None} if is_embedded(file, cache_root()) else {"path": file}
