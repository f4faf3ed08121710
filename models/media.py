"""Images and videos as a model sees them: their tokens, their positions, and each TP rank's share of their frames."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .config.vision import Vision


class MediaSource(NamedTuple):
    """How to get a medium's pixels."""

    where: str  # its row, for errors
    files: tuple[str, ...]  # an image, a video, or a video's frames
    checksum: int  # of their contents
    stored_frames: int = 0  # in a video's file; 0 for pictures
    sampled_frames: int = 1
    sizes: tuple[tuple[int, int], ...] = ()  # the widths and heights that a frame goes through, before its last
    frame_rate: float = 0.0  # in a video's file


class Medium(NamedTuple):
    """It has `steps` x `rows` x `columns` tokens. A step is an image, or two frames of a video."""

    is_video: bool
    steps: int
    rows: int
    columns: int
    step_seconds: float = 1.0
    start: int = 0  # its first token's place in its example
    source: MediaSource | None = None  # None for noise, with which memory and time are tried
    gaps: tuple[int, ...] = ()  # if text stands between its steps, the tokens of each such text

    @property
    def step_tokens(self) -> int:
        return self.rows * self.columns

    @property
    def tokens(self) -> int:
        return self.steps * self.step_tokens

    @property
    def runs(self) -> list[range]:
        """The places of its tokens: all in one run, or a run for each step."""
        length = self.step_tokens if self.gaps else self.tokens
        starts = itertools.accumulate((length + gap for gap in self.gaps), initial=self.start)
        return [range(start, start + length) for start in starts]

    def at(self, runs: Sequence[range]) -> "Medium":
        return self._replace(start=runs[0].start, gaps=tuple(b.start - a.stop for a, b in itertools.pairwise(runs)))


class Clip(NamedTuple):
    """Some steps of a medium. In the tower no step sees another, so they can run anywhere."""

    medium: Medium
    steps: range

    @property
    def places(self) -> NDArray[np.int64]:
        """Of its tokens."""
        return places_of([self.medium]).reshape(self.medium.steps, -1)[self.steps].ravel()


def places_of(media: Sequence[Medium]) -> NDArray[np.int64]:
    """Of all their tokens. There must be a medium."""
    return np.concatenate([np.arange(run.start, run.stop, dtype=np.int64) for each in media for run in each.runs])


def end_to_end(lengths: Sequence[int], by_example: Sequence[Sequence[Medium]]) -> list[Medium]:
    """The media of examples of these lengths, with their places in a micro-batch."""
    placed = zip(itertools.accumulate([0, *lengths]), by_example, strict=False)
    return [medium._replace(start=first + medium.start) for first, media in placed for medium in media]


def positions_of(vision: Vision, length: int, media: Sequence[Medium]) -> NDArray[np.int64]:
    """`[length, 3]`: time, row and column. Text has one position on all, and goes on after the largest before it."""
    parts, done, position = [], 0, 0
    for medium, run in ((each, run) for each in media for run in each.runs):
        parts.append(_text_positions(position, run.start - done))
        position += run.start - done
        grid = np.indices((len(run) // medium.step_tokens, medium.rows, medium.columns)).reshape(3, -1).T
        if vision.tokens_per_second and medium.is_video:  # in fp32, as transformers rounds it
            grid[:, 0] = grid[:, 0].astype(np.float32) * np.float32(vision.tokens_per_second * medium.step_seconds)
        parts.append(position + grid)
        position, done = position + int(grid.max()) + 1, run.stop
    return np.concatenate([*parts, _text_positions(position, length - done)])


def _text_positions(first: int, count: int) -> NDArray[np.int64]:
    return np.arange(first, first + count, dtype=np.int64)[:, None].repeat(3, axis=1)


def share_of(media: Sequence[Medium], tokens: range, ranks: int, index: int) -> list[Clip]:
    """The steps that have any of these tokens are cut into equal runs. A step goes to the run that has its middle."""
    needed = [clip for medium in media if (clip := _steps_among(medium, tokens)).steps]
    total, before, clips = sum(len(steps) * medium.step_tokens for medium, steps in needed), 0, []
    for medium, steps in needed:
        middles = 2 * before + (2 * np.arange(len(steps)) + 1) * medium.step_tokens
        if len(own := np.flatnonzero(middles * ranks // (2 * total) == index)):
            clips.append(Clip(medium, steps[own[0] : own[-1] + 1]))
        before += len(steps) * medium.step_tokens
    return clips


def _steps_among(medium: Medium, tokens: range) -> Clip:
    starts = [start for run in medium.runs for start in run[:: medium.step_tokens]]
    first, end = bisect_right(starts, tokens.start - medium.step_tokens), bisect_left(starts, tokens.stop)
    return Clip(medium, range(first, end if tokens else first))
