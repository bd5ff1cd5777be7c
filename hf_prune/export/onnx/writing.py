"""Trace, save, run in ONNX Runtime and compare."""

import collections
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from transformers import PreTrainedModel

from ...support.errors import PruningError
from ..agreement import Agreement, describe
from ..samples import Tensors
from .graphs import PAST, Whole, graphs_of, run_graphs
from .int8 import PEAK, Peaks, Scales, quantized, with_peaks
from .tracing import trace

#: The relative error that another order of float32 operations can explain.
_ROUNDING = 1e-3
#: The faster kind of int8 must be close, or the other is taken. That may lose more, for nothing else is left.
_BOUNDS = {
    Scales.PER_CHANNEL: {"moved_probability": 0.02, "relative_error": 0.1},
    Scales.PER_BLOCK: {"moved_probability": 0.1, "relative_error": 0.2},
}
#: Protobuf's limit is 2 GiB. Beyond this, the weights go into a file of their own.
_ONE_FILE_BYTES = 1_900_000_000


def traced_graphs(model: PreTrainedModel, batches: Sequence[Tensors]) -> dict[str, ir.Model]:
    modules = graphs_of(model)

    def last_inputs(batch: Tensors) -> dict[str, Tensors]:
        seen = {}

        def call(name: str, inputs: Tensors) -> Tensors:
            seen[name] = inputs
            return modules[name](**inputs)

        run_graphs(model, call, batch)
        return seen

    try:
        others, inputs = map(last_inputs, batches)
        return {name: trace(module, inputs[name], others[name]) for name, module in modules.items()}
    except Exception as error:  # the model, torch.export and the translation to ONNX share no base class
        cause = " ".join(str(error).split())
        raise PruningError(f"{type(model).__name__} cannot be exported to ONNX: {cause:.400}") from error


def write_float(
    model: PreTrainedModel, graphs: Mapping[str, ir.Model], batches: Sequence[Tensors], folder: Path
) -> str:
    found = _save_and_compare(model, graphs, batches, folder)
    if wrong := {name: own.relative_error for name, own in found.items() if not own.relative_error <= _ROUNDING}:
        raise PruningError(
            f"{type(model).__name__} cannot be exported to ONNX: ONNX Runtime gives other outputs than the model, "
            f"with these relative errors: {wrong}."
        )
    return f"In float32, the largest relative error is {max(own.relative_error for own in found.values()):.1g}."


def write_int8(
    model: PreTrainedModel,
    graphs: Mapping[str, ir.Model],
    batches: Sequence[Tensors],
    folder: Path,
    kinds: list[Scales],
) -> str:
    """With the first of these kinds of scales that keeps the outputs."""
    peaks = _peaks(model, graphs, batches[0], folder)
    for scales in kinds:
        small = {name: quantized(graph, scales, peaks[name]) for name, graph in graphs.items()}
        found = _save_and_compare(model, small, batches, folder)
        if "sentence_embedding" in found:
            del found["last_hidden_state"]
        if all(own.is_within(**_BOUNDS[scales]) for own in found.values()):
            return f"In int8, with {scales.value}: {describe(found)}."
    raise PruningError(f"int8 changes this model too much: {describe(found)}. Export it without --quantize.")


def _peaks(model: PreTrainedModel, graphs: Mapping[str, ir.Model], batch: Tensors, folder: Path) -> dict[str, Peaks]:
    """For each graph. Outliers stay in the same few features whatever the input, so one batch finds them."""
    sessions = _saved_sessions({name: with_peaks(graph) for name, graph in graphs.items()}, folder)
    peaks: dict[str, Peaks] = {name: {} for name in graphs}

    def call(name: str, inputs: Tensors) -> Tensors:
        outputs = _run(sessions, name, inputs)
        for key in [key for key in outputs if key.startswith(PEAK)]:
            value = key.removeprefix(PEAK)
            peaks[name][value] = np.maximum(outputs.pop(key).numpy(), peaks[name].get(value, 0))
        return outputs

    run_graphs(model, call, batch)
    return peaks


def _saved_sessions(graphs: Mapping[str, ir.Model], folder: Path) -> dict[str, onnxruntime.InferenceSession]:
    """Write the graphs over any earlier ones, and open the files as a user would."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # its own default counts cores that it may not use
    options.log_severity_level = 4  # errors are raised, and need not be printed too
    sessions = {}
    for name, graph in graphs.items():
        file, weights = folder / f"{name}.onnx", folder / f"{name}.onnx.data"
        size = sum(value.const_value.nbytes for value in graph.graph.initializers.values() if value.const_value)
        weights.unlink(missing_ok=True)
        ir.save(graph, file, external_data=weights.name if size > _ONE_FILE_BYTES else None)
        sessions[name] = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return sessions


def _save_and_compare(
    model: PreTrainedModel, graphs: Mapping[str, ir.Model], batches: Sequence[Tensors], folder: Path
) -> dict[str, Agreement]:
    found: dict[str, Agreement] = collections.defaultdict(Agreement)
    try:
        call = functools.partial(_run, _saved_sessions(graphs, folder))
        for batch in batches:
            outputs = run_graphs(model, call, batch)
            for name, expected in Whole(model)(**batch).items():
                if outputs[name].shape != expected.shape:
                    raise ValueError(f"{name} is {list(outputs[name].shape)}, and not {list(expected.shape)}.")
                real = _real_positions(model, batch, expected)
                is_logits = name.endswith("logits") and expected.shape[-1] > 1 and expected.ndim < 4
                found[name].add(expected[real].float(), outputs[name][real].float(), is_logits)
    except OSError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise PruningError(f"The export of {type(model).__name__} fails in ONNX Runtime: {error!s:.400}") from error
    return dict(found)


def _real_positions(model: PreTrainedModel, batch: Tensors, output: torch.Tensor) -> torch.Tensor | slice:
    """An index that leaves the padding out of an output for each token."""
    mask = None if model.config.is_encoder_decoder else batch.get("attention_mask")
    return mask.bool() if mask is not None and output.shape[:-1] == mask.shape else slice(None)


def _run(sessions: Mapping[str, onnxruntime.InferenceSession], name: str, inputs: Tensors) -> Tensors:
    session, feed = sessions[name], {key: value.contiguous().numpy() for key, value in inputs.items()}
    rows = len(next(iter(feed.values())))
    for wanted in session.get_inputs():
        if wanted.name.startswith(PAST) and wanted.name not in feed:
            feed[wanted.name] = np.zeros((rows, wanted.shape[1], 0, wanted.shape[3]), np.float32)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(torch.from_numpy, session.run(None, feed)), strict=True))
