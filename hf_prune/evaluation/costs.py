"""What a model costs to store and to run."""

import functools
import platform
import time
from collections.abc import Mapping

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..calibration.batches import Batch, context_length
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
    name, config = getattr(model, "main_input_name", None), getattr(model, "config", PreTrainedConfig())
    generator = torch.Generator().manual_seed(seed)
    if name == "input_ids":
        shape = (1, min(tokens, context_length(model)))
        inputs = {name: torch.randint(model.get_input_embeddings().num_embeddings, shape, generator=generator)}
    elif name == "pixel_values" and hasattr(config, "image_size") and not hasattr(config, "num_frames"):
        sides = config.image_size if isinstance(config.image_size, list | tuple) else [config.image_size] * 2
        inputs = {name: torch.randn(1, getattr(config, "num_channels", 3), *sides, generator=generator)}
    elif name == "input_features" and config.model_type == "whisper":
        inputs = {name: torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions, generator=generator)}
    else:
        raise PruningError(
            f"The config of this {type(model).__name__} does not give the shape of its inputs, so it cannot be timed. "
            "Give labelled data, or pass speed=False (--no-speed)."
        )
    if config.is_encoder_decoder and name != "pixel_values":
        inputs["decoder_input_ids"] = torch.zeros(1, 1, dtype=torch.long)
    return Batch(inputs, [0])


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
