"""Four dense models under a FLOP budget, in one shot: hf_prune, MLP units alone, and Torch-Pruning.

Every method is offered the same calibration data, from the train split, and is scored on the validation split.
"unpruned" and "units" also run with hf_prune 0.1.0 on the path, except on "ner", which needs the `entities` extra.
"torch_pruning" needs the `benchmark` extra.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from flops_cases import CASES, Case, count_flops, mlp_flops
from transformers import PreTrainedModel

import hf_prune
from hf_prune import FisherConfig, apply_pruning
from hf_prune.calibration.batches import make_batches

Row = dict[str, Any]
#: The pruned model, or None if the budget is out of reach, and what the method adds to its row.
Result = tuple[PreTrainedModel | None, Row]
_TIMED_TEXTS, _TIMED_IMAGES, _ROUNDS = 256, 32, 5


def unpruned(case: Case, model: PreTrainedModel, args: argparse.Namespace) -> Result:
    return model, {}


def with_defaults(case: Case, model: PreTrainedModel, args: argparse.Namespace) -> Result:
    config = FisherConfig(flops=case.flops)
    return apply_pruning(model, config, case.unlabelled(), case.tokenizer), {"version": hf_prune.__version__}


def units(case: Case, model: PreTrainedModel, args: argparse.Namespace) -> Result:
    mlp_share = mlp_flops(model, case.calibration) / count_flops(model, case.calibration)
    sparsity = (1 - case.flops) / mlp_share
    row = {"version": hf_prune.__version__, "sparsity": sparsity}
    if sparsity >= 1:
        return None, row | {"flops_without_mlps": 1 - mlp_share}
    config = FisherConfig(sparsity=sparsity, structure="unit")
    return apply_pruning(model, config, case.unlabelled(), case.tokenizer), row


def torch_pruning(case: Case, model: PreTrainedModel, args: argparse.Namespace) -> Result:
    from peer_torch_pruning import best_model

    pruned, row = best_model(case, model, args.bfloat16_search)
    return pruned, {"version": version("torch-pruning"), "bfloat16_search": args.bfloat16_search, **row}


METHODS: dict[str, Callable[[Case, PreTrainedModel, argparse.Namespace], Result]] = {
    "unpruned": unpruned,
    "hf_prune": with_defaults,
    "units": units,
    "torch_pruning": torch_pruning,
}


def quality(case: Case, method: str, args: argparse.Namespace) -> Row:
    model = case.load()
    splits = {"calibration_flops": case.calibration, "validation_flops": case.validation}
    before = {name: count_flops(model, examples) for name, examples in splits.items()}
    start, cpu_start = time.perf_counter(), time.process_time()
    pruned, details = METHODS[method](case, model, args)
    row: Row = {"method": method, "budget": case.flops, "metric": case.metric, "score": None}
    row |= {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    if pruned is not None:
        row |= {name: count_flops(pruned, examples) / before[name] for name, examples in splits.items()}
        if "score" not in details:
            row["score"] = case.evaluate(pruned, case.validation)
    return row | details


@torch.no_grad()
def speed(case: Case, models: list[PreTrainedModel]) -> list[float]:
    """For each round, the first model's time over the second's, on validation inputs batched as in calibration."""
    examples = case.validation[: _TIMED_TEXTS if case.reads_text else _TIMED_IMAGES]
    batches = make_batches(models[0], [sample[None] for example in examples for sample in example.inputs])
    ratios = []
    for number in range(1 + _ROUNDS):
        seconds = [0.0, 0.0]
        for batch in batches:
            for turn in (number % 2, 1 - number % 2):
                start = time.perf_counter()
                batch.run(models[turn])
                seconds[turn] += time.perf_counter() - start
        ratios.append(seconds[0] / seconds[1])
    return ratios[1:]  # the first round warms up


def speedup(case: Case, wanted: float) -> Row:
    pruned = case.load()
    start = time.perf_counter()
    apply_pruning(pruned, FisherConfig(speedup=wanted), case.unlabelled(), case.tokenizer)
    seconds = time.perf_counter() - start
    original = case.load()
    ratios = speed(case, [original, pruned])
    return {
        "method": "speedup",
        "budget": wanted,
        "speedup": statistics.median(ratios),
        "rounds": ratios,
        "seconds": seconds,
        "validation_flops": count_flops(pruned, case.validation) / count_flops(original, case.validation),
        "metric": case.metric,
        "score": case.evaluate(pruned, case.validation),
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    folders = ", ".join(case.folder for case in CASES.values())
    parser.add_argument("--data", type=Path, required=True, help=f"a folder of NAME/SPLIT.parquet files: {folders}")
    parser.add_argument("--cases", nargs="+", choices=CASES, help="default: all, or ner and vit with --speedup")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--speedup", type=float, help="in place of the methods, prune for this speed-up and time it")
    parser.add_argument("--output", type=Path, help="a file to append each row to, as a line of JSON")
    parser.add_argument("--tokens", type=int, default=32_768, help="the most calibration tokens")
    parser.add_argument("--images", type=int, default=128, help="calibration images")
    parser.add_argument("--limit", type=int, help="score only so many validation examples")
    parser.add_argument("--seed", type=int, default=0, help="for the choice of examples")
    parser.add_argument(
        "--bfloat16-search",
        action="store_true",
        help="take Torch-Pruning's gradients and rank its settings in bfloat16; its final scores stay in float32",
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    for name in args.cases or (["ner", "vit"] if args.speedup else CASES):
        case = CASES[name](args.data, args.tokens, args.images, args.limit, args.seed)
        setting = {
            "calibration_examples": len(case.calibration),
            "calibration_tokens": sum(example.tokens for example in case.calibration),
            "validation_examples": len(case.validation),
            "seed": args.seed,
            "threads": torch.get_num_threads(),
        }
        rows = [speedup(case, args.speedup)] if args.speedup else (quality(case, m, args) for m in args.methods)
        for row in rows:
            line = json.dumps({"case": name, **row, **setting})
            print(line, flush=True)
            if args.output:
                with args.output.open("a") as file:
                    print(line, file=file)


if __name__ == "__main__":
    main()
