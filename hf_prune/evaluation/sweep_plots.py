"""The plots of a sweep."""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .plots import add_scale, draw_confusion, draw_kept, panels

_MOST_COLUMNS = 4


def plot_sweep(points: Sequence[Any], folder: Path) -> Iterator[str]:
    """Draw each plot that the points have the data for, and yield its name."""
    methods: dict[str, list[Any]] = {}
    for point in points:
        methods.setdefault(point.method, []).append(point)
    first = points[0].results
    _quality(methods, folder / "quality.png")
    yield "quality"
    if first.speed_up is not None:
        _speed(methods, folder / "speed.png")
        yield "speed"
    if first.confusion:
        _grid(methods, folder / "confusion.png", _confusion, "share of the true class", (2.9, 2.7))
        yield "confusion"
    if with_experts := {name: row for name, row in methods.items() if any(point.kept for point in row)}:
        _grid(
            with_experts,
            folder / "experts.png",
            lambda p, x: draw_kept(p, x.kept or [[1]], x.label),
            "share kept",
            (3.2, 2.5),
        )
        yield "experts"


def _lines(
    panel: Any, methods: dict[str, list[Any]], value: Callable[[Any], float], unpruned: float, label: str
) -> None:
    for (name, row), style in zip(methods.items(), itertools.cycle(("o-", "s-", "x--", "^-", "+--")), strict=False):
        panel.plot([100 * point.sparsity for point in row], [value(p.results) for p in row], style, ms=5, label=name)
    panel.axhline(unpruned, color="gray", linestyle=":", label="unpruned")
    panel.set(xlabel="sparsity, %", ylabel=label)


def _quality(methods: dict[str, list[Any]], path: Path) -> None:
    metrics = next(iter(methods.values()))[0].results.headline_metrics()
    columns = min(len(metrics), 3)
    with panels(path, columns, math.ceil(len(metrics) / columns), (4.2, 3.2)) as grid:
        for panel in grid.flat[len(metrics) :]:
            panel.remove()
        for panel, metric in zip(grid.flat, metrics, strict=False):
            key = metric.dataset, metric.name
            _lines(panel, methods, lambda results, key=key: results[key].after, metric.before, metric.name)  # type: ignore[misc]
            for line, row in zip(list(panel.lines), methods.values(), strict=False):
                spans = [point.results[key].interval or (math.nan, math.nan) for point in row]
                low, high = ([metric.before + span[end] for span in spans] for end in (0, 1))
                panel.fill_between(line.get_xdata(), low, high, color=line.get_color(), alpha=0.15, linewidth=0)
                for point in row:
                    seeds = [draw[key].after for draw in point.draws]
                    panel.scatter([100 * point.sparsity] * len(seeds), seeds, s=8, color=line.get_color())
            panel.set_title(textwrap.fill(metric.dataset, 44, max_lines=2))
        grid[0, 0].legend()


def _speed(methods: dict[str, list[Any]], path: Path) -> None:
    first = next(iter(methods.values()))[0].results
    lines: dict[str, Callable[[Any], float]] = {
        "latency, relative to unpruned": lambda r: r.costs["latency"][1] / r.costs["latency"][0]
    }
    if "decode" in first.costs:
        lines["decoding time, relative to unpruned"] = lambda results: 1 / results.speed_up
    if first.efficiency is not None:
        lines["efficiency: quality retained x speed-up"] = lambda results: results.efficiency
    with panels(path, len(lines), size=(4.2, 3.5)) as [row]:
        for panel, (label, value) in zip(row, lines.items(), strict=True):
            _lines(panel, methods, value, 1, label)
            panel.set_ylim(bottom=0, top=1.1 * panel.get_ylim()[1])
        row[0].legend()


def _confusion(panel: Any, point: Any) -> Any:
    return draw_confusion(panel, point.results.confusion["after"], point.results.confusion["labels"], point.label)


def _grid(
    methods: dict[str, list[Any]], path: Path, draw: Callable[[Any, Any], Any], scale: str, size: tuple[float, float]
) -> None:
    """A row for each method, and a column for each of a few sparsities from the lowest to the highest."""
    count = len(next(iter(methods.values())))
    shown = sorted({round(step * (count - 1) / (_MOST_COLUMNS - 1)) for step in range(_MOST_COLUMNS)})
    with panels(path, len(shown), len(methods), size) as grid:
        for axes, row in zip(grid, methods.values(), strict=True):
            for panel, index in zip(axes, shown, strict=True):
                image = draw(panel, row[index])
        add_scale(grid, image, scale)
