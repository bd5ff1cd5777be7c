"""Methods times sparsities, from one calibration."""

import copy
import dataclasses
import gc
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers.utils import logging

from ..api import apply_pruning
from ..config import PruningConfig
from ..engine.sharing import calibrate_for_all
from ..methods import RandomConfig
from ..report import pruning_report
from ..structures.routed import kept_shares
from ..support.checks import check_integer, check_number
from ..support.errors import PruningError, suggest
from ..support.files import staged
from ..support.formats import write_versioned
from ..support.tables import format_bytes, format_table, markdown_table, markdown_text
from .baseline import Baseline, Evaluation
from .results import Metric, Results, Table
from .sweep_plots import plot_sweep

Methods = Sequence[str | PruningConfig] | Mapping[str, PruningConfig]
#: The settings that the random control takes from the first method: what is pruned, and under which rules.
_CONTROL_TARGETS = ("structure", "target_modules", "exclude_modules")
_CONTROL_RULES = ("group_size", "min_units", "scope", "layout", "keep_experts", "seed")


@dataclass
class Point:
    method: str
    config: dict[str, Any]
    #: The sparsity that was achieved.
    sparsity: float
    #: For random pruning, the mean of `draws`, with intervals that span all of theirs.
    results: Results
    #: For each layer of experts, the share of each expert that was kept.
    kept: list[list[float]]
    #: For random pruning, the results of each seed, counting up from the config's.
    draws: list[Results] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{self.method} at {100 * self.config['sparsity']:g}%"


@dataclass
class Sweep:
    """`print` it for a table."""

    points: list[Point]
    budget: dict[str, float]

    @property
    def best(self) -> Point | None:
        """The smallest model within the budget. Of two of one size, the sparser, and then the less harmed.

        Random pruning is judged by its worst seed.
        """

        def harms(point: Point) -> Iterator[tuple[float, float]]:
            for key, limit in self.budget.items():
                for metric in point.results.metrics:
                    if _matches(key, metric.dataset, metric.name):
                        draws = point.draws or [point.results]
                        yield max(draw[metric.dataset, metric.name].harm for draw in draws), limit

        def rank(point: Point) -> tuple[float, ...]:
            return point.results.costs["bytes"][1], -round(point.sparsity, 3), sum(harm for harm, _ in harms(point))

        within = [point for point in self.points if all(harm <= limit + 1e-12 for harm, limit in harms(point))]
        return min(within, key=rank, default=None) if self.budget else None

    def verdict(self) -> str:
        limits = ", ".join(f"{key} {limit:g}" for key, limit in self.budget.items())
        if self.best is None:
            return f"No model is within the budget ({limits})." if limits else "No quality budget was given."
        size = format_bytes(self.best.results.costs["bytes"][1])
        return f"The smallest model within the budget ({limits}) is {self.best.label}: {size}."

    def table(self) -> Table:
        first = self.points[0].results
        ratios = [name for name in ("speed_up", "efficiency") if getattr(first, name) is not None]
        header = ["method", "sparsity", "stored", "active parameters"]
        header += [f"{m.dataset} {m.name}" for m in first.headline_metrics()] + [r.replace("_", "-") for r in ratios]
        sizes = [format_bytes(first.costs["bytes"][0]), f"{first.costs['active_parameters'][0]:,}"]
        quality = [metric.show(metric.before) for metric in first.headline_metrics()]
        rows = [[first.baseline, "", *sizes, *quality, *("1.00" for _ in ratios)]]
        for point in self.points:
            results = point.results
            sizes = [format_bytes(results.costs["bytes"][1]), f"{results.costs['active_parameters'][1]:,}"]
            quality = [_with_spread(metric, point.draws) for metric in results.headline_metrics()]
            speed = [f"{getattr(results, ratio):.2f}" for ratio in ratios]
            rows.append([point.method, f"{point.sparsity:.1%}", *sizes, *quality, *speed])
        return header, rows

    def __str__(self) -> str:
        return f"{format_table(*self.table())}\n\n{self.verdict()}"

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write results.json, results.md and the plots."""
        first = self.points[0].results
        examples = "; ".join(dict.fromkeys(f"{metric.dataset}: {metric.examples}" for metric in first.metrics))
        notes = f"± covers the 95% interval of the change. {examples}. "
        notes += f"Random pruning has the mean and the range of its seeds. {first.timing or ''} {first.caveat or ''}"
        parts = [markdown_text(self.verdict()), markdown_table(*self.table()), markdown_text(notes.strip())]
        with staged(folder) as staging:
            write_versioned(
                {"best": self.best and self.best.label, **dataclasses.asdict(self)}, staging, "results.json"
            )
            parts += [f"![{name}]({name}.png)" for name in plot_sweep(self.points, staging)]
            (staging / "results.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _with_spread(metric: Metric, draws: Sequence[Results]) -> str:
    """The pruned model's figure, with its margin or, over several seeds, with their range."""
    if not draws:
        return metric.show(metric.after) + metric.margin()
    values = [draw[metric.dataset, metric.name].after for draw in draws]
    return f"{metric.show(metric.after)} ({len(draws)} seeds: {metric.show(min(values))} to {metric.show(max(values))})"


def _mean_of(draws: Sequence[Results]) -> Results:
    """Costs and confusion matrices are the first draw's. No card takes the result, as it is of no one model."""
    metrics = []
    for same in zip(*(draw.metrics for draw in draws), strict=True):
        ends = [end for metric in same for end in metric.interval or ()]
        mean = statistics.fmean(metric.after for metric in same)
        metrics.append(dataclasses.replace(same[0], after=mean, interval=(min(ends), max(ends)) if ends else None))
    return dataclasses.replace(draws[0], metrics=metrics, model="")


def _matches(key: str, dataset: str, name: str) -> bool:
    return key.lower() in (name.lower(), name.lower().partition(",")[0], f"{dataset}/{name}".lower())


def sweep(
    model: nn.Module | Callable[[], nn.Module],
    methods: Methods,
    sparsities: Sequence[float],
    evaluation: Evaluation,
    calibration: object = None,
    tokenizer: object = None,
    budget: Mapping[str, float] | None = None,
    random_seeds: int = 3,
) -> Sweep:
    """Prune and measure a copy of the model for each method and sparsity, and for a random control.

    Args:
        model: The unpruned model, which is left as it is; or a function that loads it, to hold one model at a time.
        methods: Names or configs, or configs by the names to show. Their own sparsity is replaced.
        budget: For a metric, such as "kl" or "wiki/kl", how much worse it may get.
        random_seeds: How many times random pruning is drawn at each sparsity.
    """
    check_integer("random_seeds", random_seeds, 2)
    grid = _grid(methods, sparsities)
    limits = {str(key): check_number(f"The budget for {key}", limit, 0) for key, limit in (budget or {}).items()}
    if not evaluation.has_quality:
        raise PruningError("A sweep needs something to measure quality on: texts, tasks or labelled data.")
    beside = model if isinstance(model, nn.Module) else None
    original = model() if beside is None else beside
    calibrate = calibrate_for_all(original, [config for _, config in grid], calibration, tokenizer)
    baseline = Baseline(original, evaluation, tokenizer)
    names = baseline.metric_names()
    for key in limits:
        if not any(_matches(key, *pair) for pair in names):
            known = sorted({name for _, name in names})
            raise PruningError(f"The budget names {key!r}, and the metrics are {known}.{suggest(key, known)}")
    sums = calibrate(baseline.cache)
    del original, calibrate

    def measure(name: str, config: PruningConfig) -> Point:
        gc.collect()  # a model with hooks is in reference cycles
        pruned = apply_pruning(model() if beside is None else copy.deepcopy(beside), config, sums)
        results = baseline.compare(pruned, beside)
        return Point(name, config.to_dict(), pruning_report(pruned).sparsity, results, kept_shares(pruned))

    points = []
    for name, config in logging.tqdm(grid, desc="Sweeping"):
        point = measure(name, config)
        if isinstance(config, RandomConfig):
            others = [dataclasses.replace(config, seed=config.seed + n) for n in range(1, random_seeds)]
            point.draws = [point.results, *(measure(name, other).results for other in others)]
            point.results = _mean_of(point.draws)
        points.append(point)
    return Sweep(points, limits)


def _grid(methods: Methods, sparsities: Sequence[float]) -> list[tuple[str, PruningConfig]]:
    if not (isinstance(sparsities, list | tuple) and sparsities and methods) or isinstance(methods, str):
        raise PruningError("A sweep needs a list of methods and a list of sparsities, with at least one of each.")
    if not isinstance(methods, Mapping):
        configs = [PruningConfig.from_dict({"method": m, "sparsity": 0}) if isinstance(m, str) else m for m in methods]
        methods = {config.method: config for config in configs}
        if len(methods) < len(configs):
            raise PruningError("To sweep one method with several settings, pass a dict that names each config.")
    named = {str(name): config for name, config in methods.items()}
    if not any(isinstance(config, RandomConfig) for config in named.values()):
        first = next(iter(named.values()))
        named["random control" if "random" in named else "random"] = RandomConfig(
            sparsity=first.sparsity, **{key: getattr(first, key) for key in _CONTROL_TARGETS + _CONTROL_RULES}
        )
    grid = []
    for name, config in named.items():
        configs = [dataclasses.replace(config, sparsity=sparsity) for sparsity in sparsities]
        by_sparsity = {config.sparsity or 0: config for config in configs}
        grid += [(name, by_sparsity[sparsity]) for sparsity in sorted(by_sparsity)]
    return grid
