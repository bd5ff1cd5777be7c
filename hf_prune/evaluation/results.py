"""What an evaluation found: as data, as tables and as a file."""

import dataclasses
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ..checkpoint.fingerprints import matches
from ..support.errors import PruningError
from ..support.formats import read_versioned, write_versioned
from ..support.tables import format_bytes, format_flops, format_table

RESULTS_NAME = "evaluation.json"
#: The kind of a metric that holds the pruned model's predictions against the unpruned model's.
AGREEMENT = "agreement"
#: Metrics that are shown in percent though less is better, and those that are not though they lie between 0 and 1.
_RATES = ("word error rate", "words changed")
_COEFFICIENTS = ("Spearman correlation", "rank correlation", "mean cosine", "output cosine", "neighbour overlap")
#: A header and rows.
Table = tuple[list[str], list[list[str]]]
#: For each cost, its label and its format.
COSTS = {
    "bytes": ("stored", format_bytes),
    "parameters": ("parameters", "{:,.0f}".format),
    "active_parameters": ("active parameters", "{:,.0f}".format),
    "flops": ("FLOPs per sample", format_flops),
    "peak_bytes": ("peak memory", format_bytes),
    "latency": ("latency", lambda seconds: f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"),
    "prefill": ("prefill", "{:,.1f} tokens/s".format),
    "decode": ("decode", "{:,.1f} tokens/s".format),
}


@dataclass(kw_only=True)
class Metric:
    """One figure, for the unpruned and the pruned model on the same examples."""

    dataset: str
    name: str
    before: float
    after: float
    #: The 95% interval of `after - before`, or None if there were too few examples.
    interval: tuple[float, float] | None
    #: Which examples, in words.
    examples: str
    higher_is_better: bool
    #: "text"; "classification" or "score" against labels; "agreement"; "choice" or "generation" for a task.
    kind: str
    hub_id: str | None = None

    @property
    def is_score(self) -> bool:
        """Whether more is better, and 1 is the best."""
        lowest = -1 if self.name in _COEFFICIENTS else 0
        return self.higher_is_better and lowest <= min(self.before, self.after) <= max(self.before, self.after) <= 1

    @property
    def is_share(self) -> bool:
        """Whether it is shown in percent."""
        return self.name in _RATES or (self.is_score and self.name not in _COEFFICIENTS)

    @property
    def harm(self) -> float:
        """How much worse the pruned model is: as a share for perplexity, else in the metric's own units."""
        if self.name == "perplexity":
            return self.after / self.before - 1
        return self.before - self.after if self.higher_is_better else self.after - self.before

    @property
    def is_worse(self) -> bool:
        """Whether the whole interval is on the bad side of no change."""
        return self.interval is not None and (self.interval[1] < 0 if self.higher_is_better else self.interval[0] > 0)

    def show(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else f"{value:,.{self._digits}f}"

    def show_change(self, value: float) -> str:
        return f"{100 * value:+.1f}" if self.is_share else f"{value:+,.{self._digits}f}"

    def margin(self) -> str:
        """The distance from the change to the farther end of its interval."""
        distances = [abs(end - self.after + self.before) for end in self.interval or ()]
        return f" ±{self.show_change(max(distances)).removeprefix('+')}" if distances else ""

    @property
    def _digits(self) -> int:
        return 2 if self.name == "perplexity" else 4 if self.name in _COEFFICIENTS else 3

    def row(self) -> list[str]:
        change = self.show_change(self.after - self.before) + (" points" if self.is_share else "")
        interval = " to ".join(map(self.show_change, self.interval)) if self.interval else "too few examples"
        return [self.dataset, self.name, self.show(self.before), self.show(self.after), change, interval, self.examples]


def _longer_if_same(first: str | None, second: str | None) -> str | None:
    """Of two fingerprints of one model, the one that covers more."""
    short, long = sorted((first or "", second or ""), key=len)
    return long if short and matches(short, long) else None


@dataclass(kw_only=True)
class Results:
    """`print` it for tables. `results["wiki", "kl"]` is one of its metrics."""

    metrics: list[Metric]
    #: For each of `COSTS` that was measured, its values before and after.
    costs: dict[str, tuple[float, float]]
    #: The `labels`, and the counts `before` and `after`, with a row for each true class.
    confusion: dict[str, list[Any]] = field(default_factory=dict)
    #: What was timed, and on what.
    timing: str | None = None
    #: The fingerprint of the pruned model.
    model: str
    #: How many times the model that it is compared with had been pruned itself.
    earlier_steps: int = 0
    #: The fingerprint of the model that it is compared with.
    baseline_model: str | None = None
    #: Whether either model ran with hooks, which no checkpoint holds.
    hooked: bool = False

    def __getitem__(self, key: tuple[str, str]) -> Metric:
        return {(metric.dataset, metric.name): metric for metric in self.metrics}[key]

    @property
    def baseline(self) -> str:
        """What to call the model that it is compared with."""
        return "before" if self.earlier_steps else "unpruned"

    @property
    def caveat(self) -> str | None:
        text = "The model that it is compared with was pruned already. The loss against the original is not measured."
        return text if self.earlier_steps else None

    @property
    def agreement_note(self) -> str | None:
        names = ", ".join(dict.fromkeys(metric.name for metric in self.metrics if metric.kind == AGREEMENT))
        return f"Measured against the unpruned model's own predictions: {names}." if names else None

    def added_to(self, older: Self) -> Self:
        """These results, with whatever else was measured on the same model before, against the same baseline."""
        model = _longer_if_same(self.model, older.model)
        baseline = _longer_if_same(self.baseline_model, older.baseline_model)
        is_same_baseline = baseline or self.baseline_model == older.baseline_model
        if not (model and is_same_baseline and older.earlier_steps == self.earlier_steps):
            return self
        metrics = {(metric.dataset, metric.name): metric for metric in (*older.metrics, *self.metrics)}
        merged = dataclasses.replace(self, metrics=list(metrics.values()), model=model, baseline_model=baseline)
        merged.costs, merged.timing = older.costs | self.costs, self.timing or older.timing
        merged.confusion = self.confusion or older.confusion
        return merged

    def quality_table(self) -> Table:
        header = ["data", "metric", self.baseline, "pruned", "change", "95% interval", "examples"]
        return header, [metric.row() for metric in self.metrics]

    def headline_metrics(self) -> list[Metric]:
        """KL for each text, accuracy for a classifier, and all the other metrics."""
        return [m for m in self.metrics if m.kind not in ("text", "classification") or m.name in ("kl", "accuracy")]

    @property
    def retained(self) -> float | None:
        """The lowest share that is left of any score, or else of the inverse perplexity, or else the lowest agreement.

        For an error rate, the score is the share of words that are right.
        """
        headline = self.headline_metrics()
        scores = [(m.before, m.after) for m in headline if m.is_score and m.kind != AGREEMENT]
        scores += [(1 - m.before, 1 - m.after) for m in headline if m.name in _RATES and m.kind != AGREEMENT]
        scores = scores or [(m.after, m.before) for m in self.metrics if m.name == "perplexity"]
        scores = scores or [(m.before, m.after) for m in headline if m.is_score]
        return min((max(after / before, 0) for before, after in scores if before > 0), default=None)

    def ratio(self, cost: str) -> float:
        """A cost's value after pruning, over its value before."""
        return self.costs[cost][1] / self.costs[cost][0]

    @property
    def speed_up(self) -> float | None:
        """In decoding, for a model that generates, or else in latency."""
        if "decode" in self.costs:
            return self.ratio("decode")
        return 1 / self.ratio("latency") if "latency" in self.costs else None

    @property
    def efficiency(self) -> float | None:
        """The efficiency coefficient: quality retained times speed-up."""
        return None if self.retained is None or self.speed_up is None else self.retained * self.speed_up

    def shown_costs(self) -> list[str]:
        """Those of `COSTS` that were measured. Without experts, every parameter is active, which goes unsaid."""
        before = {name: values[0] for name, values in self.costs.items()}
        has_experts = before.get("active_parameters", 0) < before.get("parameters", 0)
        return [name for name in COSTS if name in self.costs and (has_experts or name != "active_parameters")]

    def cost_table(self) -> Table:
        return ["", self.baseline, "pruned", "ratio"], [
            [COSTS[name][0], *map(COSTS[name][1], self.costs[name]), f"{self.ratio(name):.2f}x"]
            for name in self.shown_costs()
        ]

    def __str__(self) -> str:
        quality = [format_table(*self.quality_table())] if self.metrics else []
        quality += filter(None, [self.agreement_note])
        return "\n\n".join([*quality, format_table(*self.cost_table()), *filter(None, [self.timing, self.caveat])])

    def to_dict(self) -> dict[str, object]:
        return dataclasses.asdict(self)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        write_versioned(self.to_dict(), folder, RESULTS_NAME)

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str]) -> Self:
        file = Path(folder, RESULTS_NAME)
        values = read_versioned(file)
        try:
            metrics = [Metric(**{**m, "interval": m["interval"] and tuple(m["interval"])}) for m in values["metrics"]]
            return cls(**{**values, "metrics": metrics, "costs": {k: tuple(v) for k, v in values["costs"].items()}})
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise PruningError(f"Cannot read {file} as results: {error}") from error
