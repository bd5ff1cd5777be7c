"""Seconds for each feature, in Python and on the command line, on a small random MoE and one ten times as deep."""

import contextlib
import functools
import io
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from reference_setting import GRANITE, machine, parser
from tokenizers.pre_tokenizers import ByteLevel

import hf_prune
from hf_prune.evaluation import Baseline, Evaluation, sweep
from hf_prune.evaluation.speed import median_seconds
from hf_prune.support.tables import format_table

load = transformers.AutoModelForCausalLM.from_pretrained
CONFIG = hf_prune.FisherConfig(sparsity=0.25, calibration_samples=8, calibration_length=256)
IMPORT = """from transformers import GraniteMoeForCausalLM
import time
start = time.perf_counter()
import hf_prune
print(time.perf_counter() - start)"""


def write_model(folder: Path, layers: int) -> None:
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_local_experts": 16, "num_attention_heads": 4}
    config = transformers.GraniteMoeConfig(vocab_size=384, num_hidden_layers=layers, **sizes)
    bytes_only = {piece: index for index, piece in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.GPT2Tokenizer(vocab=bytes_only, merges=[])
    torch.manual_seed(0)
    for part in (transformers.GraniteMoeForCausalLM(config), tokenizer):
        part.save_pretrained(folder)


def features(folder: Path) -> dict[str, float]:
    seconds: dict[str, float] = {}

    def timed(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            result = function(*args, **kwargs)
        seconds[name] = time.perf_counter() - start
        return result

    def step(model: Any) -> None:
        ids = torch.randint(384, (2, 256))
        model(ids, labels=ids).loss.backward()
        torch.optim.AdamW(model.parameters(), fused=True).step()

    original, pruned = folder / "original", folder / "pruned"
    model, evaluation = load(original), Evaluation(texts="python:held-out", samples=2, speed=False, cache=False)
    measured = timed("calibrate, 2k tokens", hf_prune.calibrate, model, CONFIG, "python")
    baseline = timed("evaluate the original, 1k tokens", Baseline, model, evaluation)
    timed("sweep, 4 models", sweep, model, [CONFIG], [0.1, 0.3], evaluation, measured)
    timed("select, refit and apply", hf_prune.apply_pruning, model, CONFIG, measured)
    timed("report", hf_prune.pruning_report, model)
    timed("save", model.save_pretrained, pruned)
    model = timed("load", load, pruned)
    timed("evaluate the pruned model", baseline.compare, model)
    healing = hf_prune.HealConfig(samples=8, rank=16)
    timed("heal with adapters, 2k tokens", hf_prune.heal, model, original, "python", healing)
    timed("a training step, pruned", step, model)
    timed("a training step, original", step, load(original))
    text = ["--eval-text", "python:held-out", "--eval-samples", "2", "--no-speed", "--cache", folder / "cache"]
    data = ["--calibration", "python", "--set", "calibration_samples=8", "--set", "calibration_length=256"]
    for command in (
        ["prune", original, "--sparsity", "0.25", "--output", folder / "cli", *data],
        ["inspect", pruned],
        ["eval", folder / "cli", "--unpruned", original, *text],
        ["sweep", original, "--sparsities", "0.1", "0.3", "--output", folder / "sweep", *data, *text],
    ):
        arguments = [str(part) for part in (Path(sys.executable).with_name("hf-prune"), *command)]
        timed(f"hf-prune {command[0]}", subprocess.run, arguments, check=True, capture_output=True)
    return seconds


def load_and_read(name: str | Path) -> None:
    """Loading only maps the file, so every page is touched too."""
    sum(parameter.detach().view(-1)[::1024].sum() for parameter in load(name).parameters())


def main() -> None:
    arguments = parser(__doc__, GRANITE)
    arguments.add_argument("--pruned", type=Path, help="a compact checkpoint of the model, to time loading it")
    args = arguments.parse_args()
    print(machine())
    transformers.logging.disable_progress_bar()
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3)]
    print(f"import hf_prune adds {statistics.median(imports):.2f} s")
    if args.pruned:
        runs = {str(name): functools.partial(load_and_read, name) for name in (args.model, args.pruned)}
        print("seconds to load:", median_seconds(runs, 5))
    columns = []
    for layers in (2, 20):
        with tempfile.TemporaryDirectory() as folder:
            write_model(Path(folder, "original"), layers)
            columns.append(features(Path(folder)))
    rows = [[name, *(f"{column[name]:.2f}" for column in columns)] for name in columns[0]]
    print(format_table(["seconds", "2 layers, 4M", "20 layers, 37M"], rows))


if __name__ == "__main__":
    main()
