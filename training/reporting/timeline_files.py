"""One step of all ranks, as a picture and as a Chrome trace."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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


@dataclass(frozen=True)
class Row:
    rank: int
    node: int
    place: str
    spans: list[Span]  # on a clock that all rows share


def gather_rows(spans: Sequence[Span], layout: Layout, node_of_rank: Sequence[int], control: Control) -> list[Row]:
    """Each rank's `spans` must end as it leaves one collective of all ranks."""
    everyone = control.gather([[span.kind.value, *span[1:]] for span in spans])
    return aligned_rows(
        [[Span(Activity(kind), *rest) for kind, *rest in own] for own in everyone], layout, node_of_rank
    )


def aligned_rows(spans_by_rank: Sequence[Sequence[Span]], layout: Layout, node_of_rank: Sequence[int]) -> list[Row]:
    """In the order of the stages. Hosts' clocks differ, so the rows are moved to end together."""
    longest = max(spans[-1].end for spans in spans_by_rank)
    rows = []
    for rank in layout.rank_order:
        shift = longest - spans_by_rank[rank][-1].end
        spans = [span._replace(start=span.start + shift, end=span.end + shift) for span in spans_by_rank[rank]]
        coordinate, replica = layout.place_of(rank)
        place = f"stage {coordinate.stage}"
        place += f", replica {replica}" * (layout.dp > 1) + f", TP {coordinate.tensor_index}" * (layout.tp > 1)
        rows.append(Row(rank, node_of_rank[rank], place, spans))
    return rows


def write_timeline(folder: OwnedFolder, rows: Sequence[Row], title: str) -> None:
    with folder.staging() as staging:
        (staging / TRACE).write_text(json.dumps(_trace(rows, title)) + "\n", encoding="utf-8")
        _draw(staging / PICTURE, rows, title)


def remove_timeline(folder: OwnedFolder) -> None:
    """An earlier run's would pass for this one's."""
    for name in folder.own_files([PICTURE, TRACE]):
        (folder.path / name).unlink()


def _trace(rows: Sequence[Row], title: str) -> dict[str, Any]:
    """A node is a process and a rank a thread. Perfetto takes id 0 for the kernel's idle task, so ids start at 1."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": node + 1, "args": {"name": f"node {node}"}}
        for node in sorted({row.node for row in rows})
    ]
    for row in rows:
        track = {"pid": row.node + 1, "tid": row.rank + 1}
        events.append({"ph": "M", "name": "thread_name", **track, "args": {"name": f"rank {row.rank}: {row.place}"}})
        for kind, micro_batch, start, end in row.spans:
            # Whole microseconds, or rounding could make neighbours overlap, and viewers drop those.
            first, last = round(start * 1e6), round(end * 1e6)
            details = {} if micro_batch is None else {"micro_batch": micro_batch}
            events.append({"ph": "X", "name": kind.value, **track, "ts": first, "dur": last - first, "args": details})
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"title": title}}


def _draw(path: Path, rows: Sequence[Row], title: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    seconds = rows[0].spans[-1].end
    row_inches = min(0.5, max(0.22, 4 / len(rows)), 300 / len(rows))  # matplotlib draws at most 2**16 pixels
    figure = Figure(figsize=(14, 1.5 + row_inches * len(rows)), dpi=110, layout="constrained")
    axes = figure.subplots()
    for height, row in enumerate(rows):
        axes.broken_barh(
            [(span.start, span.seconds) for span in row.spans],
            (height - 0.42, 0.84),
            facecolors=[COLOURS[span.kind] for span in row.spans],
            edgecolors="white",
            linewidths=[0.5 * (span.seconds > OUTLINED_SHARE * seconds) for span in row.spans],
        )
        for span in row.spans:
            if span.kind.is_compute and span.micro_batch is not None and span.seconds > NUMBERED_SHARE * seconds:
                colour = "white" if span.kind in (Activity.BACKWARD, Activity.INPUT_GRADIENT) else "black"
                middle = (span.start + span.end) / 2
                axes.text(middle, height, str(span.micro_batch), ha="center", va="center", size=7, color=colour)
    axes.set_yticks(range(len(rows)), [f"rank {row.rank}: node {row.node}, {row.place}" for row in rows], size=8)
    axes.set(xlim=(0, seconds), ylim=(len(rows) - 0.5, -0.5), xlabel="seconds", title=title)
    shown = {span.kind for row in rows for span in row.spans}
    legend = [Patch(color=colour, label=kind.value) for kind, colour in COLOURS.items() if kind in shown]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path)
