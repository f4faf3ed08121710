"""A process that opens images and videos. It is run by its path and imports no torch, so it is small and quick.

It reads a line of JSON, and answers with another and then the pixels. It ends when its parent does.
"""

import bisect
import contextlib
import errno
import functools
import itertools
import json
import math
import signal
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, UnidentifiedImageError

HOSTS_ERRORS = (errno.EIO, errno.ESTALE, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
SLACK_SECONDS = 0.5  # by which a whole video may end before its header says
UNDECODABLE_FRAMES = 16  # that a video may have: damaged ones, or those that lean on frames before its start


def probe(file: str, is_video: bool) -> dict[str, Any]:
    """It reads the whole file, so that one that is cut off shows now and not a day into training."""
    checksum = 0
    with Path(file).open("rb") as content:
        while block := content.read(2**20):
            checksum = zlib.crc32(block, checksum)
    if is_video:
        return {"checksum": checksum, **_probe_video(file)}
    with Image.open(file) as image:
        if image.mode[0] in "IF":  # converting would clip it to white or black
            raise ValueError("it has more than 8 bits a pixel: convert it")
        size = image.size
        image.draft(None, (1, 1))
        image.load()
    return {"checksum": checksum, "size": size}


def _probe_video(file: str) -> dict[str, Any]:
    """Only the first frame is decoded. The others are counted, as many headers do not state them."""
    with _video(file) as (container, stream):
        size, frames, keyed = None, 0, False
        ends = dict.fromkeys((each.index for each in container.streams), 0.0)
        for packet in container.demux():
            if packet.size and (time := packet.dts if packet.pts is None else packet.pts) is not None:
                end = float((time + (packet.duration or 0)) * packet.time_base)
                ends[packet.stream.index] = max(ends.get(packet.stream.index, 0.0), end)
            if packet.stream.index == stream.index:
                if packet.is_corrupt:
                    raise ValueError(f"it is cut off or damaged at frame {frames:,}")
                keyed |= packet.is_keyframe  # a video that was cut without encoding it again may start before one
                frames += keyed and _is_frame(packet)
                size = size or next(((frame.width, frame.height) for frame in packet.decode()), None)
        if size is None or not frames:
            raise ValueError("it has no frame")
        if (last := max(ends.values())) and last + SLACK_SECONDS < (stated := (container.duration or 0) / 1e6):
            raise ValueError(f"it is cut off after {last:.1f} of {stated:.1f} seconds")
        measured = ends[stream.index] - float((stream.start_time or 0) * stream.time_base)
        seconds = float(stream.duration * stream.time_base) if stream.duration else measured
        seconds = seconds if seconds > 0 else frames / float(stream.guessed_rate)
        frame_rate = float(stream.average_rate or frames / seconds)
        return {"size": size, "frames": frames, "seconds": seconds, "frame_rate": frame_rate}


def decode(files: Sequence[str], frames: Sequence[int], sizes: Sequence[Sequence[int]]) -> tuple[bytes, list[int]]:
    """These frames of one video or, without any, these pictures: in RGB, and resized to each size in turn.

    With the damaged frames on the way, for each of which the one before it stands in.
    """
    damaged: list[int] = []
    if not frames:
        return _resized(map(Image.open, files), sizes), damaged
    try:
        return _resized(_frames_by_seeking(files[0], frames), sizes), damaged
    except (_InexactSeekError, ValueError):  # PyAV's error for invalid data is one
        return _resized(_frames_by_counting(files[0], frames, damaged), sizes), damaged


class _InexactSeekError(Exception):
    """The video's time stamps may not lead to the frames that counting would."""


def _resized(images: Iterable[Image.Image], sizes: Sequence[Sequence[int]]) -> bytes:
    parts = []
    for image in images:
        for width, height in sizes:
            image = image.resize((width, height)).convert("RGB")
        parts.append(image.tobytes())
    return b"".join(parts)


def _frames_by_seeking(file: str, wanted: Sequence[int]) -> Iterator[Image.Image]:
    """It skips to the last key frame before each, as a rank may want only the end, or little of a long video."""
    with _video(file) as (container, stream):
        keyed = itertools.dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))
        packets = [(packet.pts, packet.is_keyframe) for packet in keyed if _is_frame(packet)]
    times = sorted({time for time, _ in packets if time is not None})
    keys = sorted(time for time, is_key in packets if is_key and time is not None)
    with _video(file) as (container, stream):
        decoded = container.decode(stream)
        frame = next(decoded, None)
        # AVI stores no times of presentation, and FFmpeg guesses them.
        if container.format.name == "avi" or not wanted[-1] < len(times) == len(packets) or _time_of(frame) != times[0]:
            raise _InexactSeekError
        for time in map(times.__getitem__, wanted):
            if (before := bisect.bisect_right(keys, time)) and keys[before - 1] > _time_of(frame):
                container.seek(keys[before - 1], stream=stream)
                decoded = container.decode(stream)
                if _time_of(frame := next(decoded, None)) != keys[before - 1]:  # the picture is not yet whole there
                    raise _InexactSeekError
            while _time_of(frame) < time:
                frame = next(decoded, None)
            if frame is None or frame.pts != time:
                raise _InexactSeekError
            yield frame.to_image()


def _is_frame(packet: Any) -> bool:
    return bool(packet.size and not packet.is_discard)


def _time_of(frame: Any) -> float:
    return math.inf if frame is None or frame.pts is None else float(frame.pts)


def _frames_by_counting(file: str, wanted: Sequence[int], damaged: list[int]) -> Iterator[Image.Image]:
    with _video(file) as (container, stream):
        decoded, frame, count = _past_damage(container.demux(stream), damaged), None, 0
        for index in wanted:
            while count <= index and (following := next(decoded, None)) is not None:
                frame, count = following, count + 1
            if frame is None or index >= count + UNDECODABLE_FRAMES:
                raise ValueError(f"only {count:,} of its frames can be decoded")
            yield frame.to_image()


def _past_damage(packets: Iterable[Any], damaged: list[int]) -> Iterator[Any]:
    """Preparation cannot find a few bad packets, and a run that stopped for them could not resume on a mended file."""
    last: list[Any] = []
    for number, packet in enumerate(packets):
        try:
            frames = packet.decode()
        except ValueError:
            damaged.append(number)
            if len(damaged) > max(UNDECODABLE_FRAMES, number // 2):
                raise
            frames = last
        last = frames[-1:] or last
        yield from frames


@contextlib.contextmanager
def _video(file: str) -> Iterator[tuple[Any, Any]]:
    import av

    opener: Any = functools.partial(av.open, str(Path(file).absolute()))  # or a name with a colon would be an address
    try:
        container = opener()
    except UnicodeDecodeError:  # of a title, say. From version 19 PyAV has neither this error nor this option
        container = opener(metadata_errors="ignore")
    with container:
        if not container.streams.video:
            raise ValueError("it has no video stream")
        container.streams.video[0].thread_count = 1  # other processes have the other cores
        yield container, container.streams.video[0]


def serve() -> None:
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        request, pixels = json.loads(line), b""
        try:
            if "sizes" in request:
                pixels, damaged = decode(**request)
                reply: dict[str, Any] = {"bytes": len(pixels), "damaged": damaged}
            else:
                reply = probe(**request)
        except UnidentifiedImageError:
            reply = {"fault": "it is no image that Pillow knows"}
        except Exception as error:  # each codec has its own kinds
            of_host = isinstance(error, ImportError | MemoryError) or (
                type(error) is OSError and error.errno in HOSTS_ERRORS
            )
            reply = {"fault": getattr(error, "strerror", None) or str(error) or repr(error), "of_host": of_host}
        sys.stdout.buffer.writelines([json.dumps(reply).encode(), b"\n", pixels])
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
