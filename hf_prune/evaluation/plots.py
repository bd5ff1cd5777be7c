"""Plots of one model or training run, and the parts that the plots of a sweep share with them."""

import contextlib
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .confusion import most_harmed_classes
from .results import AGREEMENT, Metric, Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

_LONGEST_NAME = 18
_COLOURS = {"worse": "tab:red", "not clearly worse": "tab:gray", "disagreement with the unpruned model": "tab:blue"}


@contextlib.contextmanager
def panels(path: Path, columns: int, rows: int = 1, size: tuple[float, float] = (4.5, 3.4)) -> Iterator[np.ndarray]:
    """Yield a grid of axes, and save it. Dollar signs in a name stay text."""
    import matplotlib
    from matplotlib.figure import Figure  # not pyplot, which would pick a backend for the whole process

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        yield figure.subplots(rows, columns, squeeze=False)
        figure.savefig(path, dpi=110)


def plot_curves(curves: Mapping[str, Sequence[Mapping[str, float]]], path: Path) -> None:
    """Loss and sparsity against steps, a line for each run."""
    with panels(path, 2) as [row]:
        for panel, key in zip(row, ("loss", "sparsity"), strict=True):
            for name, curve in curves.items():
                panel.plot([entry["step"] for entry in curve], [entry.get(key, 0) for entry in curve], label=name)
            panel.set(xlabel="step", ylabel="training loss" if key == "loss" else key)
        row[0].legend()


def plot_gate_histograms(histograms: Mapping[str, Sequence[int]], path: Path) -> None:
    """How many gates ended at each value from 0 to 1, a panel for each run."""
    with panels(path, len(histograms)) as [row]:
        for panel, (name, counts) in zip(row, histograms.items(), strict=True):
            panel.stairs(counts, [index / len(counts) for index in range(len(counts) + 1)], fill=True)
            panel.set(title=name, xlabel="gate", ylabel="count", yscale="log")
            panel.yaxis.set_major_formatter("{x:,.0f}")
            panel.yaxis.set_minor_formatter("")


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def draw_confusion(panel: "Axes", confusion: Mapping[str, list], side: str, title: str) -> "AxesImage":
    """Shares of each true class, on a square-root scale so that rare mistakes show."""
    from matplotlib.colors import PowerNorm

    confusion = most_harmed_classes(confusion)
    matrix, labels = np.array(confusion[side]), list(map(_short, confusion["labels"]))
    shares = matrix / matrix.sum(1, keepdims=True).clip(1)
    image = panel.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1))
    panel.set(title=title, xlabel="predicted", ylabel="true")
    size = 9 if len(labels) <= 10 else 6
    panel.set_xticks(range(len(labels)), labels, size=size, rotation=90 if max(map(len, labels)) > 2 else 0)
    panel.set_yticks(range(len(labels)), labels, size=size)
    return image


def draw_kept(panel: "Axes", kept: Sequence[Sequence[float]], title: str) -> "AxesImage":
    width = max(map(len, kept))
    image = panel.imshow([[*row, *[np.nan] * (width - len(row))] for row in kept], vmin=0, vmax=1, aspect="auto")
    panel.set(title=title, xlabel="expert", ylabel="layer of experts")
    panel.locator_params(integer=True)
    return image


def add_scale(grid: np.ndarray, image: "AxesImage", label: str) -> None:
    grid[0, 0].figure.colorbar(image, ax=grid, label=label, shrink=min(1, 1.5 / len(grid)))


def plot_kept(kept: Sequence[Sequence[float]], path: Path) -> None:
    with panels(path, 1, size=(6, 3.8)) as grid:
        add_scale(grid, draw_kept(grid[0, 0], kept, "What is left of each expert"), "share kept")


def plot_confusion(confusion: Mapping[str, Any], path: Path) -> None:
    with panels(path, 2, size=(4.4, 4)) as grid:
        for panel, side, title in zip(grid[0], ("before", "after"), ("unpruned", "pruned"), strict=True):
            image = draw_confusion(panel, confusion, side, title)
        add_scale(grid, image, "share of the true class")


def changes_by_axis(results: Results) -> dict[str, list[Metric]]:
    """The metrics that `plot_changes` draws, under the label of the axis that they share."""
    metrics = results.headline_metrics()
    groups = {
        "change in points": [metric for metric in metrics if metric.is_share],
        "change": [metric for metric in metrics if metric.is_score and not metric.is_share],
        "KL in nats per token": [metric for metric in metrics if metric.name == "kl"],
    }
    return {label: group for label, group in groups.items() if group}


def _verdict(metric: Metric) -> str:
    if metric.kind == AGREEMENT:
        return "disagreement with the unpruned model"
    return "worse" if metric.is_worse else "not clearly worse"


def plot_changes(results: Results, path: Path) -> None:
    """A bar for the change in each score, and for each KL, with its interval."""
    groups, legend = changes_by_axis(results), {}
    with panels(path, len(groups), size=(5.6, 1.4 + 0.55 * max(map(len, groups.values())))) as [row]:
        for panel, (label, group) in zip(row, groups.items(), strict=True):
            for index, metric in enumerate(group):
                scale, verdict = 100 if metric.is_share else 1, _verdict(metric)
                legend[verdict] = panel.barh(
                    index, scale * (metric.after - metric.before), 0.6, color=_COLOURS[verdict]
                )
                if metric.interval:
                    [legend["95% interval"]] = panel.plot([scale * end for end in metric.interval], [index] * 2, "k|-")
            names = [
                textwrap.fill(m.dataset, 26, max_lines=3) + ("" if m.name == "kl" else f"\n{m.name}") for m in group
            ]
            panel.set_yticks(range(len(group)), names)
            panel.locator_params("x", nbins=5)
            panel.axvline(0, color="black", linewidth=0.8)
            panel.set(xlabel=label, ylim=(len(group) - 0.4, -0.6))
        row[0].figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False)
