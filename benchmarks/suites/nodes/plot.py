"""Draws the README's picture from the figures of two_nodes.py.

python benchmarks plot METRICS.json PICTURE.png
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

TRAINERS = {"zero3": ("DeepSpeed ZeRO-3", "#9aa0a6"), "shardline": ("Shardline", "#1f6fd0")}
TITLES = {"LoRA": "LoRA", "full": "Full training"}
INK = "#3c4043"


def draw_method(axes: Axes, figures: dict[str, Any], right: float) -> None:
    for key, (name, color) in TRAINERS.items():
        speed = figures[key]
        bar = axes.barh(name, speed, height=0.62, color=color)
        inside = speed > right / 4  # where the label cannot run into the ceiling's line
        place: dict[str, Any]
        place = {"padding": -36, "color": "white"} if inside else {"padding": 4, "color": INK}
        axes.bar_label(bar, [f"{speed:.2f}\N{MULTIPLICATION SIGN}"], fontweight="bold", **place)
    for speed, label, style in ((1, "one node", "-"), (figures["ceiling"], f"ceiling {figures['ceiling']:.2f}", "--")):
        axes.axvline(speed, color=INK, linestyle=style, linewidth=1, zorder=0)
        axes.text(speed, 1.02, label, transform=axes.get_xaxis_transform(), ha="center", color=INK, fontsize=9)
    axes.set_xlim(0, right)
    axes.set_ylim(len(TRAINERS) - 0.5, -0.5)
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)


def main(source: str, picture: str) -> None:
    results = json.loads(Path(source).read_text())
    methods = results["methods"]
    right = 1.1 * max(2, *(figures[key] for figures in methods.values() for key in ("ceiling", *TRAINERS)))
    figure = Figure(figsize=(8, 2.7), layout="constrained")
    panels = figure.subplots(1, len(methods), sharey=True, squeeze=False)[0]
    for axes, (method, figures) in zip(panels, methods.items(), strict=True):
        draw_method(axes, figures, right)
        axes.set_title(TITLES[method], loc="left", fontsize=11, fontweight="bold", pad=16)
    rate = round(results["rate"] / 1e6, 1)
    figure.suptitle(f"Speed on two nodes over the same trainer's one node, on a link of {rate:g} MB/s")
    note = f"A node is one CPU core. The ceiling is two unconnected processes.\nA Llama of {results['job']}."
    figure.supxlabel(note, fontsize=8.5, color=INK)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
