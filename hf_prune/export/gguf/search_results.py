"""What a search for a file size found: its table, its verdicts and its curve of KL against bytes."""

import dataclasses
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ...evaluation.plots import panels
from ...evaluation.results import Table
from ...support.formats import write_versioned
from ...support.tables import format_bytes, format_table, markdown_table, markdown_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NOTE = (
    "KL is from the unpruned model in 16 bits, in nats per token, by llama.cpp's own tool. ± is its standard error. "
    "Every file's importance matrix is from the same text."
)


@dataclass
class Candidate:
    #: None for quantisation alone.
    method: str | None
    sparsity: float
    kind: str
    size: int
    #: For each held-out text, the KL and its standard error.
    harms: dict[str, tuple[float, float]]

    @property
    def kl(self) -> float:
        return statistics.fmean(kl for kl, _ in self.harms.values())

    @property
    def pruning(self) -> str:
        return f"{self.method} at {self.sparsity:.0%}" if self.method else "unpruned"

    def __str__(self) -> str:
        return f"{self.pruning} in {self.kind}, {format_bytes(self.size)}, KL {self.kl:.3f}"


@dataclass
class SizeSearch:
    """`print` it for a table."""

    #: Each size as the user wrote it, and in bytes.
    sizes: dict[str, int]
    candidates: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @staticmethod
    def file_name(size: str) -> str:
        return f"model-{size}.gguf"

    def best(self, size: str, is_pruned: bool | None = None) -> Candidate | None:
        """The least harmed that fits: of all, or of those that are pruned or not."""
        fitting = (c for c in self.candidates if c.size <= self.sizes[size] and is_pruned in (None, bool(c.method)))
        return min(fitting, key=lambda candidate: candidate.kl, default=None)

    def verdict(self, size: str) -> str:
        if (best := self.best(size)) is None:
            return f"Nothing fits in {size}."
        rival = self.best(size, is_pruned=not best.method)
        if best.method:
            outcome = f"pruning wins: {best}. " + (
                f"Quantisation alone: {rival}." if rival else "No unpruned type fits."
            )
        else:
            outcome = f"quantisation alone wins, so do not prune: {best}." + (
                f" Best pruned: {rival}." if rival else ""
            )
        return f"In {size}, {outcome} The file is {self.file_name(size)}."

    def table(self) -> Table:
        rows = [
            [c.pruning, c.kind, format_bytes(c.size), *(f"{kl:.3f} ± {error:.3f}" for kl, error in c.harms.values())]
            for c in sorted(self.candidates, key=lambda candidate: candidate.size)
        ]
        return ["model", "type", "size", *(f"{domain} KL" for domain in self.candidates[0].harms)], rows

    def __str__(self) -> str:
        return "\n".join([format_table(*self.table()), "", *self.notes, *map(self.verdict, self.sizes)])

    def save(self, folder: Path) -> None:
        """Write results.json, results.md and the plot."""
        best = {size: dataclasses.asdict(found) if (found := self.best(size)) else None for size in self.sizes}
        write_versioned({"best": best, **dataclasses.asdict(self)}, folder, "results.json")
        verdicts = [markdown_text(self.verdict(size)) for size in self.sizes]
        parts = [
            *verdicts,
            markdown_table(*self.table()),
            _NOTE,
            *map(markdown_text, self.notes),
            "![KL against bytes](curve.png)",
        ]
        (folder / "results.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
        with panels(folder / "curve.png", 1, size=(5.5, 3.8)) as grid:
            self.draw(grid[0, 0])

    def draw(self, panel: "Axes") -> None:
        """A line for the unpruned model and for each pruned one."""
        for pruning in dict.fromkeys(candidate.pruning for candidate in self.candidates):
            own = sorted((c for c in self.candidates if c.pruning == pruning), key=lambda candidate: candidate.size)
            places = [(c.size / 1e6, c.kl) for c in own]
            panel.plot(*zip(*places, strict=True), "o-" if own[0].method else "s--", label=pruning)
            for candidate, place in zip(own, places, strict=True):
                panel.annotate(candidate.kind, place, xytext=(4, 4), textcoords="offset points", fontsize=7)
        panel.set(xlabel="file size, MB", ylabel="KL from the unpruned model", yscale="log")
        panel.margins(0.12)
        panel.legend()
