"""A run's curves as an SVG picture."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwright.tuning.tasks.task import Measure

Points = list[tuple[float, float]]

_WIDTH = 720
_HEIGHT = 260
_LEFT = 64
_RIGHT = 24
_TOP = 40
_BOTTOM = 40
_MOST_POINTS = 300
_COLOURS = {"training": "#0072b2", "held out": "#d55e00"}


def curves(lines: Sequence[Mapping[str, Any]], measure: Measure, chosen: int) -> str:
    """The losses and, below them, the held-out `measure`, from the `lines` of metrics.jsonl. `chosen` is marked."""
    panels = [("Loss", {"training": _thinned(_series(lines, "loss")), "held out": _series(lines, "eval_loss")})]
    if scores := _series(lines, f"eval_{measure.figure}"):
        panels.append((f"{measure.title}, %", {"held out": [(step, 100 * value) for step, value in scores]}))
    steps = max((line["step"] for line in lines), default=1)
    drawn = [
        f'<g transform="translate(0 {place * _HEIGHT})">{"".join(_panel(title, series, steps, chosen))}</g>'
        for place, (title, series) in enumerate(panels)
    ]
    size = f'width="{_WIDTH}" height="{len(panels) * _HEIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *drawn, "</svg>\n"])


def _series(lines: Sequence[Mapping[str, Any]], name: str) -> Points:
    start = [(0, line.get(f"initial_{name}")) for line in lines[:1]]
    return [(x, y) for x, y in (*start, *((line["step"], line.get(name)) for line in lines)) if y is not None]


def _thinned(points: Points) -> Points:
    """The means of neighbouring points, if there are more than can be seen."""
    size = math.ceil(len(points) / _MOST_POINTS) or 1
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(statistics.fmean(x for x, _ in run), statistics.fmean(y for _, y in run)) for run in runs]


def _tick(span: float) -> float:
    """A round step that cuts `span` into five parts or fewer."""
    unit = 10.0 ** math.floor(math.log10(span / 5))
    return next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 5)


def _panel(title: str, series: Mapping[str, Points], steps: int, chosen: int) -> Iterator[str]:
    highest = max((y for points in series.values() for _, y in points), default=0) or 1
    rise = _tick(highest)
    stride = max(round(_tick(steps)), 1)
    levels = math.ceil(highest / rise)
    floor = _HEIGHT - _BOTTOM

    def across(step: float) -> float:
        return round(_LEFT + step / steps * (_WIDTH - _LEFT - _RIGHT), 1)

    def up(value: float) -> float:
        return round(floor - value / (levels * rise) * (floor - _TOP), 1)

    yield f'<text x="{_LEFT}" y="24" font-weight="bold">{title}</text>'
    for value in (level * rise for level in range(levels + 1)):
        yield f'<path d="M{_LEFT} {up(value)}H{across(steps)}" stroke="#ddd"/>'
        yield f'<text x="{_LEFT - 8}" y="{up(value) + 4}" text-anchor="end">{value:.4g}</text>'
    for step in range(0, steps + 1, stride):
        yield f'<text x="{across(step)}" y="{floor + 16}" text-anchor="middle">{step:,}</text>'
    yield f'<text x="{across(steps / 2)}" y="{floor + 32}" text-anchor="middle">Step (dashed: the saved model)</text>'
    yield f'<path d="M{across(chosen)} {_TOP}V{floor}" stroke="#666" stroke-dasharray="4"/>'
    for place, (name, points) in enumerate(item for item in series.items() if item[1]):
        colour = _COLOURS[name]
        path = " ".join(f"{across(x)},{up(y)}" for x, y in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        for x, y in points if len(points) <= 50 else ():
            yield f'<circle cx="{across(x)}" cy="{up(y)}" r="2.5" fill="{colour}"/>'
        yield f'<text x="{across(steps) - 70 * place}" y="24" text-anchor="end" fill="{colour}">{name}</text>'
