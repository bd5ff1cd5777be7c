"""Run the experiments of a YAML recipe, and write their models, results and plots."""

import argparse
import functools
import gc
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ..checkpoint.pretrained import load_processor
from ..evaluation.plots import plot_curves, plot_gate_histograms
from ..hub.card import copy_card
from ..support.errors import PruningError
from ..support.tables import format_table, markdown_table
from ..workflow.output import output_folder, set_aside
from . import options
from .experiment import check_targets, run_pretrained, run_training
from .recipe import Experiment, read_recipe
from .recipe_data import Splits, load_splits
from .values import setting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", help="a YAML file, or the name of a recipe that comes with hf_prune")
    parser.add_argument("overrides", type=setting, nargs="*", metavar="KEY=VALUE", help="such as data.path=FOLDER")
    parser.add_argument("--only", action="append", default=[], metavar="RUN", help="just this one of the recipe's runs")
    parser.add_argument("--run-code", action="store_true", help="allow task files, and tasks that execute code")
    options.add_resources(parser)
    parser.add_argument("--output", metavar="DIR", help="default: outputs/ and the recipe's name")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results in DIR")


def run(args: argparse.Namespace) -> None:
    experiments = read_recipe(args.recipe, args.overrides, args.only, args.run_code)
    inputs: list[object] = [args.recipe]
    for experiment in experiments.values():
        experiment.evaluation.cache = args.cache
        if experiment.training is not None:
            _apply_training_options(experiment, args)
        data_path = experiment.data.path if experiment.data else None
        inputs += (experiment.model, data_path, experiment.calibration, experiment.heal, experiment.evaluation)
    load = functools.partial(options.load_on_device, device=args.device, low_memory=args.low_memory)
    output = args.output or Path("outputs", Path(args.recipe).stem)
    final = Path(output).expanduser().resolve()
    results: dict[str, list[dict[str, object]]] = {}
    table = ""
    with output_folder(output, args.overwrite, inputs) as folder:
        try:
            for label, result in _results(experiments, folder, final, load):
                results.setdefault(label, []).append(result)
                table = _write_results(results, folder)
        except BaseException:
            if any(path.is_file() for path in folder.rglob("*")):
                print(f"What was finished is in {set_aside(folder, final)}", file=sys.stderr)
            raise
    print(f"{table}\nSaved to {output}")


def _apply_training_options(experiment: Experiment, args: argparse.Namespace) -> None:
    if args.low_memory is not None:
        raise PruningError("A run that trains keeps its model in memory, so --low-memory has no use. Leave it out.")
    if args.device not in (None, "cpu", str(torch.accelerator.current_accelerator(check_available=True))):
        raise PruningError(
            f"A run that trains takes the CPU or the default accelerator, not --device {args.device}. "
            "Choose among GPUs with CUDA_VISIBLE_DEVICES."
        )
    for settings in (experiment.training, experiment.finetune or {}):
        if settings.get("push_to_hub"):
            raise PruningError("A recipe cannot push to the Hub. Leave push_to_hub out, and run `hf-prune push` after.")
        if args.device == "cpu":
            settings["use_cpu"] = True


def _results(
    experiments: dict[str, Experiment], folder: Path, final: Path, load: Callable[[str], PreTrainedModel]
) -> Iterator[tuple[str, dict[str, object]]]:
    """Each run's name and result. The files in `folder` will move to `final`."""
    loaded: dict[str, tuple[Splits, dict[int, PreTrainedModel]]] = {}
    for name, experiment in experiments.items():
        if experiment.training is None:
            gc.collect()
            if not experiment.sweep:
                copy_card(final / name, folder / name)
            yield name, run_pretrained(experiment, folder / name, f"{final.name}/{name}", load)
            continue
        key = repr((experiment.data, experiment.model))
        if key not in loaded:
            tokenizer = load_processor(experiment.model) if isinstance(experiment.model, str) else None
            loaded = {key: (load_splits(experiment.data, tokenizer, experiment.model), {})}
            for other in experiments.values():
                if repr((other.data, other.model)) == key:
                    check_targets(other, loaded[key][0])
        splits, dense = loaded[key]
        for seed in experiment.seeds:
            place = f"{name}/seed-{seed}"
            if experiment.pruning:
                copy_card(final / place, folder / place)
            title = f"{final.name}/{place}"
            for control, result in run_training(experiment, splits, folder / place, seed, title, dense):
                label = f"{name}, {control} control" if control else name
                sparsity, accuracy = result["report"]["sparsity"], result["accuracy"]
                print(f"{label}, seed {seed}: sparsity {sparsity:.1%}, accuracy {accuracy:.2%}", flush=True)
                yield label, {"seed": seed, **result}


def _row(name: str, results: list[dict[str, Any]]) -> list[str]:
    def mean(values: list[float], form: str) -> str:
        return "" if None in values else format(statistics.mean(values), form)

    accuracies = [result["accuracy"] for result in results]
    spread = f" ({min(accuracies):.2%} to {max(accuracies):.2%})" if len(results) > 1 else ""
    return [
        name,
        mean([result["report"]["sparsity"] for result in results], ".1%"),
        mean([result["report"]["parameters_after"] for result in results], ",.0f"),
        mean([result["validation_accuracy"] for result in results], ".2%"),
        mean(accuracies, ".2%") + spread,
        mean([result["seconds"] for result in results], ".0f"),
    ]


def _write_results(results: dict[str, list[dict[str, Any]]], folder: Path) -> str:
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    results = {name: runs for name, runs in results.items() if "accuracy" in runs[0]}
    if not results:
        return ""
    header = ["run", "sparsity", "parameters", "validation accuracy", "test accuracy", "seconds"]
    rows = [_row(name, runs) for name, runs in results.items()]
    (folder / "results.md").write_text(markdown_table(header, rows) + "\n", encoding="utf-8")
    plot_curves({name: runs[0]["curve"] for name, runs in results.items()}, folder / "curves.png")
    if histograms := {name: runs[0]["gate_histogram"] for name, runs in results.items() if runs[0]["gate_histogram"]}:
        plot_gate_histograms(histograms, folder / "gates.png")
    return f"\n{format_table(header, rows)}\n"
