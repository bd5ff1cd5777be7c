"""What a model costs to store and to run."""

import functools
import platform
import time
from collections.abc import Mapping

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from ..calibration.batches import Batch
from ..calibration.samples import made_up_batch
from ..report import PruningReport
from ..runtime.running import eval_mode, input_device
from ..support.errors import PruningError
from .memory import peak_bytes
from .speed import decode, median_seconds

_SIZES = ("bytes", "parameters", "active_parameters")
_NEW_TOKENS = 32
#: Rounds of timing: as many as fit this many seconds, within these bounds.
_SECONDS, _FEWEST, _MOST = 1.0, 3, 101


def sizes(report: PruningReport) -> dict[str, tuple[float, float]]:
    """Each size before any pruning, and now."""
    return {name: (getattr(report, f"{name}_before"), getattr(report, f"{name}_after")) for name in _SIZES}


def random_batch(model: PreTrainedModel, tokens: int, seed: int) -> Batch:
    """One sample to time the model on, in the shape that its config gives."""
    if batch := made_up_batch(model, tokens, seed):
        return batch
    raise PruningError(
        f"The config of this {type(model).__name__} does not give the shape of its inputs, so it cannot be timed. "
        "Give labelled data, or pass speed=False (--no-speed)."
    )


def running_costs(models: Mapping[str, nn.Module], batch: Batch, generates: bool) -> dict[str, dict[str, float]]:
    """Time each model, in turns and as users run it, on the batch and in decoding."""

    @torch.no_grad()
    def forward(model: nn.Module) -> None:
        with eval_mode(model):
            batch.run(model)

    forwards = {name: functools.partial(forward, model) for name, model in models.items()}
    start = time.perf_counter()
    costs: dict[str, dict[str, float]] = {n: {"peak_bytes": peak_bytes(models[n], run)} for n, run in forwards.items()}
    spent = time.perf_counter() - start  # counting tensors slows a quick model most, so such a one is timed again
    seconds = sum(median_seconds(forwards, 1).values()) if spent < _SECONDS else spent
    rounds = min(max(int(_SECONDS / seconds), _FEWEST), _MOST)
    for name, seconds in median_seconds(forwards, rounds).items():
        costs[name]["latency"] = seconds
        if "input_ids" in batch.inputs:
            costs[name]["prefill"] = batch.inputs["input_ids"].numel() / seconds
    if generates:
        prompt = batch.inputs["input_ids"][:1, :1]
        runs = {name: functools.partial(decode, model, prompt, _NEW_TOKENS) for name, model in models.items()}
        for name, seconds in median_seconds(runs, _FEWEST).items():  # the median drops a first run that compiled
            costs[name]["decode"] = _NEW_TOKENS / seconds
    return costs


def describe_timing(model: nn.Module, batch: Batch, generates: bool) -> str:
    shape = " x ".join(map(str, next(iter(batch.inputs.values())).shape))
    unit = "tokens" if "input_ids" in batch.inputs else "values"
    decoding = f"; decode is {_NEW_TOKENS} tokens at batch 1" if generates else ""
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    return (
        f"Latency and peak memory are for one forward pass over {shape} {unit}{decoding}. "
        f"Times are medians, in {dtype} on {hardware(input_device(model))}."
    )


def hardware(device: torch.device) -> str:
    if device.type == "cpu":
        cpu = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
        name = f"{cpu} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    else:
        name = getattr(torch.get_device_module(device), "get_device_name", str)(device)
    return f"{name}, with torch {torch.__version__} and transformers {transformers.__version__}"
