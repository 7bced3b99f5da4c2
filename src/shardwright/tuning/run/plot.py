"""A run's curves as an SVG picture."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardwright.tuning.run.figures import NUMBERS
from shardwright.tuning.tasks.task import Measure

Points = list[tuple[float, float]]

_MOST_POINTS = 300
_MOST_MARKERS = 50
_COLOURS = {"training": "#0072b2", "held out": "#d55e00"}
# Labels stay text and are never read as formulas, and the same run gives the same file.
_STYLE = {"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "shardwright"}


def save_curves(path: Path, lines: Sequence[Mapping[str, Any]], measure: Measure, chosen: int) -> None:
    """Plot the losses and the held-out `measure` in the `lines` of metrics.jsonl, and mark the step `chosen`."""
    import matplotlib.style
    from matplotlib.figure import Figure

    panels = {"Loss": {"training": _thinned(_series(lines, "loss")), "held out": _series(lines, "eval_loss")}}
    scores = _series(lines, f"eval_{measure.figure}")
    if scores and measure.figure in NUMBERS:
        panels[measure.title] = {"held out": scores}
    elif scores:
        panels[f"{measure.title}, %"] = {"held out": [(step, 100 * value) for step, value in scores]}
    with matplotlib.style.context(["default", _STYLE]):  # The user's own style might need LaTeX.
        figure = Figure(figsize=(7.5, 2.8 * len(panels)), layout="constrained")
        for place, (title, series) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(len(panels), 1, place, title=title, xlabel="Step")
            for name, points in series.items():
                if points:
                    marker = "." if len(points) <= _MOST_MARKERS else ""
                    steps, values = zip(*points, strict=True)
                    axes.plot(
                        steps,
                        values,
                        color=_COLOURS[name],
                        marker=marker,
                        label=name,
                        gid=f"curve-{place}-{len(axes.lines)}",
                    )
            axes.axvline(chosen, color="grey", linestyle="--", label="saved model")
            axes.axhline(0, color="#ddd", zorder=0)
            axes.locator_params("x", integer=True)
            axes.grid(axis="y", color="#ddd")
            axes.legend()
        figure.savefig(path, metadata={"Date": None})


def _series(lines: Sequence[Mapping[str, Any]], name: str) -> Points:
    points = [(0, line.get(f"initial_{name}")) for line in lines[:1]]
    points += [(line["step"], line.get(name)) for line in lines]
    return [(step, value) for step, value in points if value is not None]


def _thinned(points: Points) -> Points:
    """The means of neighbouring points, if there are more than can be seen."""
    size = math.ceil(len(points) / _MOST_POINTS) or 1
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(statistics.fmean(x for x, _ in run), statistics.fmean(y for _, y in run)) for run in runs]
