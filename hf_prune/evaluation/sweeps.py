"""Methods times amounts of pruning, from one calibration."""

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
from ..config.amounts import AMOUNTS, describe_amount
from ..engine.sharing import calibrate_for_all
from ..methods import RandomConfig
from ..record.history import new_record
from ..report import pruning_report
from ..structures.routed import kept_shares
from ..support.checks import check_integer, check_number
from ..support.errors import PruningError, suggest
from ..support.files import staged
from ..support.formats import write_versioned
from ..support.sentence import unwrapped
from ..support.tables import format_bytes, format_flops, format_table, markdown_table, markdown_text
from .baseline import Baseline
from .results import COSTS, Metric, Results, Table
from .settings import Evaluation
from .sweep_grid import Amounts, Methods, severity, sweep_grid
from .sweep_plots import plot_sweep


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
    #: FLOPs per sample before and after, if they were counted.
    flops: list[float] = field(default_factory=list)

    @property
    def measure(self) -> str:
        """Which of `AMOUNTS` was asked for."""
        return next(name for name in AMOUNTS if self.config.get(name) is not None)

    @property
    def label(self) -> str:
        amount = f"{100 * self.config['sparsity']:g}%" if self.measure == "sparsity" else describe_amount(self.config)
        return f"{self.method} at {amount}"


@dataclass
class Sweep:
    """`print` it for a table."""

    points: list[Point]
    budget: dict[str, float]

    @property
    def best(self) -> Point | None:
        """The smallest model within the budget. Of two of one size, the sparser, and then the less harmed.

        Under `flops`, `size` or `speedup`, it is the least harmed of those at the tightest such limit.
        Random pruning is judged by its worst seed.
        """

        def harms(point: Point) -> Iterator[tuple[float, float]]:
            for key, limit in self.budget.items():
                for metric in point.results.metrics:
                    if _matches(key, metric.dataset, metric.name):
                        draws = point.draws or [point.results]
                        yield max(draw[metric.dataset, metric.name].harm for draw in draws), limit

        def rank(point: Point) -> tuple[float, ...]:
            total = sum(harm for harm, _ in harms(point))
            if point.measure != "sparsity":
                return -severity(point.config), total
            return point.results.costs["bytes"][1], -round(point.sparsity, 3), total

        within = [point for point in self.points if all(harm <= limit + 1e-12 for harm, limit in harms(point))]
        return min(within, key=rank, default=None) if self.budget else None

    def verdict(self) -> str:
        limits = ", ".join(f"{key} {limit:g}" for key, limit in self.budget.items())
        if self.best is None:
            return f"No model is within the budget ({limits})." if limits else "No quality budget was given."
        size = format_bytes(self.best.results.costs["bytes"][1])
        word = "smallest" if self.best.measure == "sparsity" else "best"
        return f"The {word} model within the budget ({limits}) is {self.best.label}: {size}."

    def table(self) -> Table:
        first = self.points[0].results
        costs = [name for name in ("bytes", "active_parameters") if name in first.shown_costs()]
        ratios = [name for name in ("speed_up", "efficiency") if getattr(first, name) is not None]
        columns = [["method", first.baseline, *(point.method for point in self.points)]]
        if self.points[0].measure != "sparsity":
            columns.append(["asked for", "", *(describe_amount(point.config) for point in self.points)])
        columns.append(["sparsity", "", *(f"{point.sparsity:.1%}" for point in self.points)])
        for name in costs:
            (label, show), after = COSTS[name], (point.results.costs[name][1] for point in self.points)
            columns.append([label, show(first.costs[name][0]), *map(show, after)])
        if counted := [point.flops[0] for point in self.points if point.flops]:
            flops = (format_flops(point.flops[1]) if point.flops else "" for point in self.points)
            columns.append(["FLOPs", "" if first.earlier_steps else format_flops(counted[0]), *flops])
        for metric in first.headline_metrics():
            cells = (_with_spread(point.results[metric.dataset, metric.name], point.draws) for point in self.points)
            columns.append([f"{metric.dataset} {metric.name}", metric.show(metric.before), *cells])
        for ratio in ratios:
            cells = (f"{getattr(point.results, ratio):.2f}" for point in self.points)
            columns.append([ratio.replace("_", "-"), "1.00", *cells])
        header, *rows = map(list, zip(*columns, strict=True))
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
    """In any letter case, and with an underscore for a space."""
    key, *spellings = (
        text.lower().replace(" ", "_") for text in (key, name, name.partition(",")[0], f"{dataset}/{name}")
    )
    return key in spellings


def sweep(
    model: nn.Module | Callable[[], nn.Module],
    methods: Methods,
    sparsities: Sequence[float] | None = None,
    evaluation: Evaluation | None = None,
    calibration: object = None,
    tokenizer: object = None,
    budget: Mapping[str, float] | None = None,
    random_seeds: int = 3,
    *,
    flops: Sequence[float] | None = None,
    sizes: Sequence[float | str] | None = None,
    speedups: Sequence[float] | None = None,
) -> Sweep:
    """Prune and measure a copy of the model for each method and amount, and for a random control.

    Args:
        model: The unpruned model, which is left as it is; or a function that loads it, to hold one model at a time.
        methods: Names or configs, or configs by the names to show. Their own amount is replaced.
        sparsities, flops, sizes, speedups: The amounts, as a config takes them. Give one of these lists.
        budget: For a metric, such as "kl" or "wiki/kl", how much worse it may get.
        random_seeds: How many times random pruning is drawn at each amount.
    """
    check_integer("random_seeds", random_seeds, 2)
    amounts = Amounts.among({"sparsities": sparsities, "flops": flops, "sizes": sizes, "speedups": speedups})
    grid = sweep_grid(methods, amounts)
    limits = {str(key): check_number(f"The budget for {key}", limit, 0) for key, limit in (budget or {}).items()}
    if not (evaluation and evaluation.has_quality):
        raise PruningError(
            "A sweep needs something to measure quality on: texts, tasks, or labelled or unlabelled data."
        )
    beside = model if isinstance(model, nn.Module) else None
    original = unwrapped(model() if beside is None else beside)
    calibrate = calibrate_for_all(original, [config for _, config in grid], calibration, tokenizer)
    baseline = Baseline(original, evaluation, tokenizer)
    names = baseline.metric_names()
    for key in limits:
        if not any(_matches(key, *pair) for pair in names):
            known = sorted({name for _, name in names})
            raise PruningError(f"The budget names {key!r}, and the metrics are {known}.{suggest(key, known)}")
    sums = calibrate(baseline.cache, [])
    del original, calibrate

    def measure(name: str, config: PruningConfig) -> Point:
        gc.collect()  # a model with hooks is in reference cycles
        pruned = unwrapped(apply_pruning(model() if beside is None else copy.deepcopy(beside), config, sums))
        results, record = baseline.compare(pruned, beside), new_record(pruned)
        sparsity = pruning_report(pruned).sparsity
        return Point(name, record.configs[-1], sparsity, results, kept_shares(pruned), flops=list(record.flops))

    points = []
    for name, config in logging.tqdm(grid, desc="Sweeping"):
        point = measure(name, config)
        if isinstance(config, RandomConfig):
            others = [dataclasses.replace(config, seed=config.seed + n) for n in range(1, random_seeds)]
            point.draws = [point.results, *(measure(name, other).results for other in others)]
            point.results = _mean_of(point.draws)
        points.append(point)
    return Sweep(points, limits)
