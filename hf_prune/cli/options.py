"""The options that several commands share."""

import argparse
import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ..calibration.statistics import names_statistics
from ..checkpoint.pretrained import load_model, load_on_disk, with_pipeline
from ..config import PruningConfig
from ..config.amounts import AMOUNTS
from ..data.files import is_plain_text
from ..data.sources import TextSource
from ..evaluation import Evaluation, Task
from ..evaluation.domains import named_texts
from ..support.checks import check_keys
from ..support.errors import PruningError
from ..workflow.one_shot import Healing
from .recipe_sections import calibrates, examples_from, read_healing
from .values import parse_yaml, setting

CONFIG_OPTIONS = ("method", *AMOUNTS, "structure", "layout", "scope", "group_size", "quantizer", "seed")


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", required=True, metavar="DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace a model or results that are in DIR")


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--structure",
        type=lambda text: [name.strip() for name in text.split(",")],
        action="extend",
        help="unit, head, layer, several as in unit,head, or all; or vocabulary, expert, weight, or N:M such as 2:4",
    )
    parser.add_argument("--layout", help="compact, portable or masked")
    parser.add_argument("--scope", help="global or layer")
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--quantizer", type=str.lower, help="keep widths that suit gguf, fp8, torchao or bitsandbytes")
    parser.add_argument("--seed", type=int)
    parser.add_argument(
        "--set", type=setting, action="append", default=[], metavar="KEY=VALUE", help="any other field of the config"
    )
    parser.add_argument(
        "--calibration",
        metavar="X",
        help='texts, images or audio: a file, a folder or a Hub data set ID[:CONFIG]; saved statistics; or "python"',
    )


def add_healing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--heal",
        type=setting,
        nargs="*",
        metavar="KEY=VALUE",
        help="then distil the unpruned model into it; takes data=X and the fields of HealConfig, such as samples=128",
    )


def healing_from(args: argparse.Namespace, calibration: object) -> Healing | None:
    settings = {key: text_from(given, args) if key == "data" else given for key, given in args.heal or ()}
    return None if args.heal is None else read_healing(settings, calibration, args.local_data)


def config_values(args: argparse.Namespace) -> dict[str, Any]:
    values = dict(args.set)
    for name in CONFIG_OPTIONS:
        given = vars(args).get(name)
        if name == "structure" and given and len(given) == 1:
            given = given[0]
        if given is not None and values.setdefault(name, given) != given:
            raise PruningError(f"--{name.replace('_', '-')} and --set {name}= disagree. Give one of them.")
    return values


def can_use_data(config: PruningConfig) -> bool:
    """Whether it calibrates, or runs the model on inputs: to count FLOPs, to time it, or to probe its parts."""
    is_probed = any(structure.needs_probe for structure in config.chosen_structures())
    return calibrates(config) or is_probed or config.measure in ("flops", "speedup")


def add_evaluation(parser: argparse.ArgumentParser, speed: bool) -> None:
    group = parser.add_argument_group("what to measure")
    group.add_argument(
        "--eval-text",
        action="append",
        default=[],
        metavar="[NAME=]X",
        help='a domain for perplexity and KL, such as "python:held-out"; may be repeated',
    )
    group.add_argument("--eval-samples", type=int, default=16, metavar="N", help="chunks of each; default: 16")
    group.add_argument("--eval-length", type=int, metavar="N", help="tokens in a chunk; default: 512")
    group.add_argument(
        "--task",
        action="append",
        default=[],
        metavar="NAME[,KEY=VALUE]",
        help="an lm-eval task, with any of limit, sample, shots and data: gsm8k_cot,limit=132; may be repeated",
    )
    group.add_argument("--run-code", action="store_true", help="allow tasks that execute what the model writes")
    group.add_argument(
        "--labelled",
        metavar="X",
        help="for accuracy, F1, correlation or word error rate: a file, folder or Hub data set",
    )
    group.add_argument(
        "--unlabelled", metavar="X", help="for agreement with the unpruned model: data as for calibration"
    )
    group.add_argument(
        "--unlabelled-samples",
        type=int,
        metavar="N",
        help="examples of that; default: 1000, or 100 if the model writes",
    )
    group.add_argument(
        "--split", help="of those data sets or folders; default: train for --eval-text, else test or validation"
    )
    group.add_argument("--speed", action=argparse.BooleanOptionalAction, default=speed, help="time both models")
    group.add_argument("--batch-size", type=int, metavar="N", help="for labelled and unlabelled data, and tasks")
    group.add_argument("--local-data", metavar="DIR", help="read DIR/NAME/SPLIT.parquet in place of the Hub's sets")
    add_text_columns(parser)
    add_resources(parser)


def add_text_columns(parser: argparse.ArgumentParser) -> None:
    columns = parser.add_mutually_exclusive_group()
    columns.add_argument("--text-column", metavar="NAME", help="of each table of texts")
    columns.add_argument("--text-template", metavar="TEXT", help='joins their columns, as in "{prompt} {completion}"')


def text_from(name: object, args: argparse.Namespace, split: str | None = None) -> object:
    """The name as it is or, if it may be a table's and options say how to read that, as a source."""
    may_be_table = isinstance(name, str) and not (names_statistics(name) or is_plain_text(Path(name)))
    if may_be_table and (args.text_column, args.text_template, split) != (None, None, None):
        return TextSource(name, column=args.text_column, template=args.text_template, split=split)
    return name


def add_resources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache", default=True, metavar="DIR", help="default: in the Hugging Face cache")
    parser.add_argument("--device", help='or "auto" to spread the model; default: the accelerator if there is one')
    parser.add_argument(
        "--low-memory",
        nargs="?",
        const="",
        metavar="DIR",
        help="keep the weights on disk, in DIR or the Hugging Face cache, for a model larger than memory",
    )


def evaluation_from(args: argparse.Namespace, length: int = 512) -> Evaluation:
    if args.split and not (args.eval_text or args.labelled or args.unlabelled):
        raise PruningError("--split would have no effect: it needs --eval-text, --labelled or --unlabelled.")
    names_text = (
        args.eval_text
        or args.unlabelled
        or vars(args).get("calibration")
        or "data" in dict(vars(args).get("heal") or ())
    )
    if (args.text_column or args.text_template) and not names_text:
        raise PruningError("--text-column and --text-template would have no effect: they need a table of texts.")
    texts: dict[str, object] = {}
    for text in args.eval_text:
        named = re.fullmatch(r"([\w -]+)=(.+)", text)
        domain = {named[1]: named[2]} if named else named_texts(text)
        domain = {name: text_from(data, args, args.split) for name, data in domain.items()}
        if domain.keys() & texts.keys():
            raise PruningError(f"Two texts are called {min(domain)!r}. Name each, as in --eval-text NAME=X.")
        texts |= domain
    length = length if texts else Evaluation.length
    examples: dict[str, Any] = {}
    if args.labelled is not None:
        examples |= examples_from("labelled", TextSource(args.labelled, split=args.split), args.local_data)
    if args.unlabelled is not None:
        source = text_from(args.unlabelled, args, args.split)
        examples |= examples_from(
            "unlabelled", source if isinstance(source, TextSource) else TextSource(source), args.local_data
        )
    return Evaluation(
        texts=texts,
        samples=args.eval_samples,
        length=length if args.eval_length is None else args.eval_length,
        tasks=list(map(_task, args.task)),
        unlabelled_samples=args.unlabelled_samples,
        **examples,
        **{name: getattr(args, name) for name in ("run_code", "speed", "batch_size", "local_data", "cache")},
    )


def _task(text: str) -> Task:
    name, *rest = text.split(",")
    pairs = [part.partition("=") for part in rest]
    check_keys("--task", [key for key, _, _ in pairs], [field.name for field in dataclasses.fields(Task)][1:])
    settings: Any = {key: value if key == "data" else parse_yaml(value, "--task") for key, _, value in pairs}
    return Task(name, **settings)


def load_on_device(name: str, device: str | None = None, low_memory: str | None = None) -> PreTrainedModel:
    """Under torchrun, each process takes the accelerator of its own number."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is None and accelerator is not None and "LOCAL_RANK" in os.environ:
        device = f"{accelerator.type}:{os.environ['LOCAL_RANK']}"
    place = device or accelerator or "cpu"
    if low_memory is None:
        return with_pipeline(load_model(name, device_map=place))
    if place == "auto":
        raise PruningError("--low-memory runs on one device. Name it, or leave --device out.")
    return with_pipeline(load_on_disk(name, place, low_memory or None))
