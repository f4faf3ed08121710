"""One step of all ranks, as a picture and as a Chrome trace."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...checkpoints_tools.owned_folder import OwnedFolder
from ...parallel.comm.control import Control
from ...parallel.mesh import Layout
from ...parallel.timeline import Activity, Span

PICTURE, TRACE = "timeline.png", "timeline.json"

# Okabe and Ito's palette, which the colour-blind can tell apart, with idle time in grey.
COLOURS = {
    Activity.FORWARD: "#56B4E9",
    Activity.BACKWARD: "#009E73",
    Activity.INPUT_GRADIENT: "#0072B2",
    Activity.WEIGHT_GRADIENT: "#F0E442",
    Activity.UPDATE: "#CC79A7",
    Activity.PIPELINE_WAIT: "#DDDDDD",
    Activity.GRADIENT_SYNC: "#D55E00",
    Activity.DATA: "#000000",
}
NUMBERED_SHARE = 0.014  # of the step: a narrower span has no room for its micro-batch's number
OUTLINED_SHARE = 0.004  # and a narrower one than this would vanish under its outline


class Track(NamedTuple):
    rank: int
    node: int
    place: str
    spans: list[Span]  # on a clock that all tracks share


def gather_spans(spans: Sequence[Span], control: Control) -> list[list[Span]]:
    """By rank. Each rank's must end as it leaves one collective of all ranks."""
    everyone = control.gather([[span.kind.value, *span[1:]] for span in spans])
    return [[Span(Activity(kind), *rest) for kind, *rest in own] for own in everyone]


def aligned_tracks(by_rank: Sequence[Sequence[Span]], layout: Layout, node_of_rank: Sequence[int]) -> list[Track]:
    """In the order of the stages. Hosts' clocks differ, so the tracks are moved to end together."""
    longest = max(spans[-1].end for spans in by_rank)
    tracks = []
    for rank in layout.rank_order:
        shift = longest - by_rank[rank][-1].end
        spans = [span._replace(start=span.start + shift, end=span.end + shift) for span in by_rank[rank]]
        coordinate, replica = layout.place_of(rank)
        place = f"stage {coordinate.stage}"
        place += f", replica {replica // layout.cp}" * (layout.dp > 1) + f", CP {replica % layout.cp}" * (layout.cp > 1)
        place += f", TP {coordinate.tensor_index}" * (layout.tp > 1)
        tracks.append(Track(rank, node_of_rank[rank], place, spans))
    return tracks


def write_timeline(folder: OwnedFolder, tracks: Sequence[Track], title: str) -> None:
    with folder.staging() as staging:
        (staging / TRACE).write_text(json.dumps(_trace(tracks, title)) + "\n", encoding="utf-8")
        _draw(staging / PICTURE, tracks, title)


def remove_timeline(folder: OwnedFolder) -> None:
    """An earlier run's would pass for this one's."""
    for name in folder.own_files([PICTURE, TRACE]):
        (folder.path / name).unlink()


def _trace(tracks: Sequence[Track], title: str) -> dict[str, Any]:
    """A node is a process and a rank a thread. Perfetto takes id 0 for the kernel's idle task, so ids start at 1."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": node + 1, "args": {"name": f"node {node}"}}
        for node in sorted({track.node for track in tracks})
    ]
    for rank, node, place, spans in tracks:
        ids = {"pid": node + 1, "tid": rank + 1}
        events.append({"ph": "M", "name": "thread_name", **ids, "args": {"name": f"rank {rank}: {place}"}})
        for kind, micro_batch, start, end in spans:
            # Whole microseconds, or rounding could make neighbours overlap, and viewers drop those.
            first, last = round(start * 1e6), round(end * 1e6)
            details = {} if micro_batch is None else {"micro_batch": micro_batch}
            events.append({"ph": "X", "name": kind.value, **ids, "ts": first, "dur": last - first, "args": details})
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"title": title}}


def _draw(path: Path, tracks: Sequence[Track], title: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    seconds = tracks[0].spans[-1].end
    track_inches = min(0.5, max(0.22, 4 / len(tracks)), 300 / len(tracks))  # matplotlib draws at most 2**16 pixels
    figure = Figure(figsize=(14, 1.5 + track_inches * len(tracks)), dpi=110, layout="constrained")
    axes = figure.subplots()
    for height, track in enumerate(tracks):
        axes.broken_barh(
            [(span.start, span.seconds) for span in track.spans],
            (height - 0.42, 0.84),
            facecolors=[COLOURS[span.kind] for span in track.spans],
            edgecolors="white",
            linewidths=[0.5 * (span.seconds > OUTLINED_SHARE * seconds) for span in track.spans],
        )
        for span in track.spans:
            if span.kind.is_compute and span.micro_batch is not None and span.seconds > NUMBERED_SHARE * seconds:
                colour = "white" if span.kind in (Activity.BACKWARD, Activity.INPUT_GRADIENT) else "black"
                middle = (span.start + span.end) / 2
                axes.text(middle, height, str(span.micro_batch), ha="center", va="center", size=7, color=colour)
    labels = [f"rank {track.rank}: node {track.node}, {track.place}" for track in tracks]
    axes.set_yticks(range(len(tracks)), labels, size=8)
    axes.set(xlim=(0, seconds), ylim=(len(tracks) - 0.5, -0.5), xlabel="seconds", title=title)
    shown = {span.kind for track in tracks for span in track.spans}
    legend = [Patch(color=colour, label=kind.value) for kind, colour in COLOURS.items() if kind in shown]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path)
