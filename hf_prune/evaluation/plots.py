"""Plots of training runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def _panels(columns: int) -> tuple[Any, Any]:
    from matplotlib.figure import Figure  # not pyplot, which would pick a backend for the whole process

    figure = Figure(figsize=(4.5 * columns, 3.4), layout="constrained")
    return figure, figure.subplots(1, columns, squeeze=False)[0]


def plot_curves(curves: Mapping[str, Sequence[Mapping[str, float]]], path: Path) -> None:
    """Loss and sparsity against steps, a line for each run."""
    figure, panels = _panels(2)
    for panel, key in zip(panels, ("loss", "sparsity"), strict=True):
        for name, curve in curves.items():
            panel.plot([entry["step"] for entry in curve], [entry.get(key, 0) for entry in curve], label=name)
        panel.set(xlabel="step", ylabel="training loss" if key == "loss" else key)
    panels[0].legend()
    figure.savefig(path, dpi=120)


def plot_gate_histograms(histograms: Mapping[str, Sequence[int]], path: Path) -> None:
    """How many gates ended at each value from 0 to 1, a panel for each run."""
    figure, panels = _panels(len(histograms))
    for panel, (name, counts) in zip(panels, histograms.items(), strict=True):
        panel.stairs(counts, [index / len(counts) for index in range(len(counts) + 1)], fill=True)
        panel.set(title=name, xlabel="gate", ylabel="count", yscale="log")
    figure.savefig(path, dpi=120)
