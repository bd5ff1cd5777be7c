"""Compare methods and amounts of pruning from one calibration, and name the smallest model within a quality budget."""

import argparse
import functools

from ..checkpoint.pretrained import load_processor
from ..config import METHODS, PruningConfig
from ..evaluation import sweep
from ..evaluation.sweep_grid import AMOUNT_LISTS, Amounts
from ..export.gguf.search import search_sizes
from ..record.history import JsonObject
from ..support.cache import Cache
from ..support.checks import check_choice
from ..support.errors import PruningError
from ..training import Teacher
from ..workflow.output import output_folder
from . import options
from .recipe_sections import calibration_for, read_calibration
from .values import setting, value

_DEFAULT_SPARSITIES = [0.1, 0.2, 0.3, 0.4]
_DEFAULT_SPARSITIES_OF_FILES = [0.125, 0.25, 0.5]
_EXAMPLES = (
    "shares of the targets to remove; default: 0.1 0.2 0.3 0.4",
    "shares of the whole model's FLOPs to keep: 0.7 0.5",
    "shares of its bytes to keep, or how many: 300MB 200MB",
    "how many times as fast it must run on this device: 1.5 2",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a Hub id")
    amounts = parser.add_argument_group("how much to prune: one of these")
    for name, example in zip(AMOUNT_LISTS, _EXAMPLES, strict=True):
        amounts.add_argument(f"--{name}", dest=f"all_{name}", type=value, nargs="+", metavar="X", help=example)
    parser.add_argument("--methods", type=str.lower, nargs="+", default=["fisher"], help="a random control is added")
    parser.add_argument(
        "--budget", type=setting, action="append", default=[], metavar="METRIC=HARM", help="kl=0.2, or entity_f1=1%%"
    )
    files = parser.add_argument_group("to search pruning and quantisation together, for files of the given --sizes")
    files.add_argument("--format", type=str.lower, choices=["gguf"], help="it needs llama.cpp, and --eval-text")
    files.add_argument("--quantize", nargs="+", metavar="TYPE", help="the types to choose from; default: IQ1_S to Q8_0")
    options.add_healing(parser)
    options.add_output(parser)
    options.add_config(parser)
    options.add_evaluation(parser, speed=True)


def run(args: argparse.Namespace) -> None:
    values = options.config_values(args)
    for option, name in {"methods": "method", **AMOUNT_LISTS}.items():
        if name in values:
            raise PruningError(f"A sweep varies the {name}. Give --{option} in place of --set {name}=.")
    lists = {name: given for name in AMOUNT_LISTS if (given := getattr(args, f"all_{name}"))}
    if args.format:
        return _search_files(args, values, lists)
    if args.quantize or args.heal is not None:
        raise PruningError("In a sweep, each of --quantize and --heal needs --format gguf.")
    lists = lists or {"sparsities": _DEFAULT_SPARSITIES}
    shared = {**values, **Amounts.among(lists).setting()}
    configs = [PruningConfig.from_dict({**shared, "method": method}) for method in args.methods]
    structure = configs[0].structure
    for index, (method, config) in enumerate(zip(args.methods, configs, strict=True)):
        if structure in config.structures:  # so that like is compared with like
            configs[index] = PruningConfig.from_dict({**shared, "method": method, "structure": structure})
    evaluation = options.evaluation_from(args)
    load = functools.partial(options.load_on_device, args.model, args.device, args.low_memory)
    if args.calibration and not any(map(options.can_use_data, configs)):
        raise PruningError("These methods read no data, so --calibration has no use. Leave it out.")
    calibration = calibration_for(configs, options.text_from(args.calibration, args), args.local_data)
    with output_folder(args.output, args.overwrite, (args.model, calibration, evaluation)) as folder:
        processor = load_processor(args.model)
        result = sweep(
            load,
            configs,
            evaluation=evaluation,
            calibration=calibration,
            tokenizer=processor,
            budget=dict(args.budget),
            **lists,
        )
        print(result)
        result.save(folder)
    print(f"\nSaved to {args.output}")


def _search_files(args: argparse.Namespace, values: JsonObject, lists: dict[str, list[float | str]]) -> None:
    if "sizes" not in lists:
        raise PruningError("--format gguf searches for files of a size. Give --sizes, as in --sizes 400MB.")
    for option in ("all_flops", "all_speedups", "budget", "task", "labelled", "unlabelled", "eval_length"):
        if getattr(args, option):
            name = option.removeprefix("all_").replace("_", "-")
            raise PruningError(f"--format gguf ranks files by their KL on --eval-text, and takes no --{name}.")
    configs = [
        PruningConfig.from_dict(
            {"structure": _structure_of(method), **values, "quantizer": "gguf", "method": method, "sparsity": sparsity}
        )
        for method in args.methods
        for sparsity in lists.get("sparsities", _DEFAULT_SPARSITIES_OF_FILES)
    ]
    held_out = {
        name: read_calibration(data, args.local_data) for name, data in options.evaluation_from(args).texts.items()
    }
    named = options.text_from(args.calibration, args)
    calibration, healing = read_calibration(named, args.local_data), options.healing_from(args, named)
    load = functools.partial(options.load_on_device, args.model, args.device, args.low_memory)
    with output_folder(args.output, args.overwrite, (args.model, calibration, healing, *held_out.values())) as folder:
        make_teacher = None
        if healing:
            make_teacher = functools.partial(Teacher, data=healing.data, config=healing.config, cache=args.cache)
        given = calibration, make_teacher, held_out, args.eval_samples, Cache(args.cache), folder
        result = search_sizes(args.model, load, configs, lists["sizes"], args.quantize, *given)
        print(result)
        result.save(folder)
    print(f"\nSaved to {args.output}")


def _structure_of(method: str) -> str:
    """A GGUF file stores zeros as it does other weights, so only a structure that changes shapes makes it smaller."""
    check_choice("method", method, METHODS)
    if usable := [name for name in ("unit", "expert") if name in METHODS[method].config_class.structures]:
        return usable[0]
    raise PruningError(f"{method} only sets weights to zero, which makes no GGUF file smaller.")
