"""Spells `<image>` and `<video>` with a model's own tokens, before the text is tokenised."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..text.chat_format import Segments


@dataclass(frozen=True)
class Markers:
    """One pad token stands for a whole run of them. It is repeated once the text is tokenised."""

    image: str
    video: str
    start: str
    end: str

    def spelled(self, parts: Sequence[Segments], times: Sequence[Sequence[float]]) -> list[Segments]:
        """`parts` are two for each turn. `times` are those of each video's steps, if the model reads them as text.

        They cannot be put in later, as the first may share a token with the text before it.
        """
        videos = ["".join(f"<{time:.1f} seconds>{self._framed(self.video)}" for time in own) for own in times]
        found = []
        for source, target in zip(parts[::2], parts[1::2], strict=True):
            waiting = iter(videos)
            # With a model's own template, the target begins with the source once more.
            found += [self._spelled(source, waiting), self._spelled(target, iter(videos))]
            videos = list(waiting)
        return found

    def _spelled(self, part: Segments, videos: Iterator[str]) -> Segments:
        def spelled(text: str) -> str:
            text = text.replace("<image>", self._framed(self.image)).replace("<video>", self._framed(self.video))
            marker = f"{re.escape(self._framed(self.video))}|{re.escape(self.video)}"
            return re.sub(marker, lambda found: next(videos, found[0]), text)

        return [spelled(segment) if isinstance(segment, str) else segment for segment in part]

    def _framed(self, pad: str) -> str:
        return self.start + pad + self.end
