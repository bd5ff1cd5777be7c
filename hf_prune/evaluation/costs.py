"""What a model costs to store and to run."""

import functools
import platform
import time
from collections.abc import Mapping

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from ..calibration.batches import Batch, is_causal_lm
from ..calibration.samples import made_up_batch
from ..report import PruningReport
from ..runtime.lora import without_adapters
from ..runtime.running import eval_mode, input_device
from ..support.errors import PruningError
from .memory import peak_bytes
from .speed import Written, decode, median_seconds, most_new_tokens, write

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
        "Give labelled or unlabelled data, or pass speed=False (--no-speed)."
    )


def _tokens_to_decode(model: nn.Module, batch: Batch) -> int:
    """An encoder-decoder writes as many as the batch's decoder reads. 0 for a model that writes nothing."""
    model = without_adapters(model)
    if is_causal_lm(model):
        return _NEW_TOKENS if "input_ids" in batch.inputs else 0
    if isinstance(batch, Written):
        return most_new_tokens(model, min(batch.inputs["decoder_input_ids"].shape[1], _NEW_TOKENS))
    return 0


def _decode(model: PreTrainedModel, batch: Batch, count: int) -> None:
    if isinstance(batch, Written):
        inputs = {name: value for name, value in batch.inputs.items() if name != "decoder_input_ids"}
        write(model, inputs, min_new_tokens=count, max_new_tokens=count, num_beams=1)
    else:
        decode(model, batch.inputs["input_ids"][:1, :1], count)


def running_costs(runs: Mapping[str, tuple[nn.Module, Batch]]) -> dict[str, dict[str, float]]:
    """Time each model, in turns and as users run it, on its batch and in decoding."""

    @torch.no_grad()
    def forward(model: nn.Module, batch: Batch) -> None:
        with eval_mode(model):
            batch.run(model)

    forwards = {name: functools.partial(forward, *run) for name, run in runs.items()}
    start = time.perf_counter()
    costs: dict[str, dict[str, float]] = {n: {"peak_bytes": peak_bytes(runs[n][0], run)} for n, run in forwards.items()}
    spent = time.perf_counter() - start  # counting tensors slows a quick model most, so such a one is timed again
    seconds = sum(median_seconds(forwards, 1).values()) if spent < _SECONDS else spent
    rounds = min(max(int(_SECONDS / seconds), _FEWEST), _MOST)
    for name, seconds in median_seconds(forwards, rounds).items():
        costs[name]["latency"] = seconds
        if tokens := runs[name][1].tokens:
            costs[name]["prefill"] = tokens / seconds
    counts = {name: _tokens_to_decode(*run) for name, run in runs.items()}
    decodings = {name: functools.partial(_decode, *runs[name], count) for name, count in counts.items() if count}
    for name, seconds in median_seconds(decodings, _FEWEST).items():  # the median drops a first run that compiled
        costs[name]["decode"] = counts[name] / seconds
    return costs


def describe_timing(model: nn.Module, batch: Batch) -> str:
    shape = " x ".join(map(str, next(iter(batch.inputs.values())).shape))
    unit = "tokens" if "input_ids" in batch.inputs else "values"
    decoding = f"; decode is {count} tokens at batch 1" if (count := _tokens_to_decode(model, batch)) else ""
    if isinstance(batch, Written):
        decoding += ", with the encoder's pass"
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
