"""The plots of a sweep."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .plots import add_scale, draw_confusion, draw_kept, panels
from .results import Metric, Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

    from .sweeps import Point

_MOST_COLUMNS = 4
_STYLES = ("o-", "s-", "x--", "^-", "+--")
#: For each amount that a sweep may vary, the label of the x axis and a point's place on it.
_AXES: dict[str, tuple[str, Callable[[Point], float]]] = {
    "sparsity": ("sparsity, %", lambda point: 100 * point.sparsity),
    "flops": ("FLOPs kept, %", lambda p: 100 * (p.flops[1] / p.flops[0] if p.flops else p.config["flops"])),
    "size": ("size kept, %", lambda point: 100 * point.results.ratio("bytes")),
    "speedup": ("speed-up asked for", lambda point: point.config["speedup"]),
}


def plot_sweep(points: Sequence[Point], folder: Path) -> Iterator[str]:
    """Draw each plot that the points have the data for, and yield its name."""
    rows = [list(row) for _, row in itertools.groupby(points, lambda point: point.method)]
    first = points[0].results
    _quality(rows, first.headline_metrics(), folder / "quality.png")
    yield "quality"
    if first.speed_up is not None:
        _speed(rows, first, folder / "speed.png")
        yield "speed"
    if first.confusion:
        _grid(rows, folder / "confusion.png", _confusion, "share of the true class", (2.9, 2.7))
        yield "confusion"
    if with_experts := [row for row in rows if any(point.kept for point in row)]:
        _grid(with_experts, folder / "experts.png", _experts, "share kept", (3.2, 2.5))
        yield "experts"


def _lines(panel: Axes, rows: list[list[Point]], value: Callable[[Results], float], unpruned: float) -> None:
    """A line for each method."""
    label, place = _AXES[rows[0][0].measure]
    for row, style in zip(rows, itertools.cycle(_STYLES), strict=False):
        panel.plot(list(map(place, row)), [value(p.results) for p in row], style, ms=5, label=row[0].method)
    panel.axhline(unpruned, color="gray", linestyle=":", label="unpruned")
    panel.set_xlabel(label)


def _quality(rows: list[list[Point]], metrics: list[Metric], path: Path) -> None:
    columns = min(len(metrics), 3)
    with panels(path, columns, math.ceil(len(metrics) / columns), (4.2, 3.2)) as grid:
        for panel in grid.flat[len(metrics) :]:
            panel.remove()
        for panel, metric in zip(grid.flat, metrics, strict=False):
            _draw_metric(panel, rows, metric)
        grid[0, 0].fill_between([], [], color="gray", alpha=0.15, linewidth=0, label="95% interval")
        grid[0, 0].scatter([], [], s=8, color="gray", label="one random seed")
        grid[0, 0].legend()


def _draw_metric(panel: Axes, rows: list[list[Point]], metric: Metric) -> None:
    """Each method's line, with a band for its interval and a dot for each seed."""
    key = metric.dataset, metric.name
    _lines(panel, rows, lambda results: results[key].after, metric.before)
    _, place = _AXES[rows[0][0].measure]
    for line, row in zip(panel.lines, rows, strict=False):
        spans = [point.results[key].interval or (math.nan, math.nan) for point in row]
        low, high = ([metric.before + end for end in ends] for ends in zip(*spans, strict=True))
        panel.fill_between(line.get_xdata(), low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        for point in row:
            seeds = [draw[key].after for draw in point.draws]
            panel.scatter([place(point)] * len(seeds), seeds, s=8, color=line.get_color())
    panel.set(title=textwrap.fill(metric.dataset, 44, max_lines=2), ylabel=metric.name)


def _speed(rows: list[list[Point]], first: Results, path: Path) -> None:
    lines = {"latency, relative to unpruned": lambda results: results.ratio("latency")}
    if "decode" in first.costs:
        lines["decoding time, relative to unpruned"] = lambda results: 1 / results.speed_up
    if first.efficiency is not None:
        lines["efficiency: quality retained x speed-up"] = lambda results: results.efficiency
    with panels(path, len(lines), size=(4.2, 3.5)) as [axes]:
        for panel, (label, value) in zip(axes, lines.items(), strict=True):
            _lines(panel, rows, value, 1)
            panel.set(ylabel=label, ylim=(0, 1.1 * panel.get_ylim()[1]))
        axes[0].legend()


def _confusion(panel: Axes, point: Point) -> AxesImage:
    return draw_confusion(panel, point.results.confusion, "after", point.label)


def _experts(panel: Axes, point: Point) -> AxesImage:
    return draw_kept(panel, point.kept or [[1]], point.label)


def _grid(
    rows: list[list[Point]], path: Path, draw: Callable[[Axes, Point], AxesImage], scale: str, size: tuple[float, float]
) -> None:
    """A row for each method, and a column for each of a few amounts from the least pruned to the most."""
    shown = sorted({round(step * (len(rows[0]) - 1) / (_MOST_COLUMNS - 1)) for step in range(_MOST_COLUMNS)})
    with panels(path, len(shown), len(rows), size) as grid:
        for axes, row in zip(grid, rows, strict=True):
            for panel, index in zip(axes, shown, strict=True):
                image = draw(panel, row[index])
        add_scale(grid, image, scale)
