"""From a module to an ONNX graph of standard operators, by transformers' exporter."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import nn
from transformers.exporters import OnnxConfig, OnnxExporter

from ..samples import Tensors

#: The first with a Gelu operator.
_OPSET = 20


def trace(module: nn.Module, inputs: Tensors, others: Tensors) -> ir.Model:
    """Each size in which `others` differ from the inputs is left open."""
    inputs = {name: value.contiguous().clone() for name, value in inputs.items()}
    open_sizes = {
        name: {
            axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(value.shape) if size != others[name].shape[axis]
        }
        for name, value in inputs.items()
    }
    with _quietly():
        graph = (
            OnnxExporter().export(module, inputs, OnnxConfig(dynamic_shapes=open_sizes, opset_version=_OPSET)).program
        )
    _keep_norms_apart(graph)
    ClearMetadataAndDocStringPass()(graph)  # stack traces, with the paths of this computer
    return graph


def _keep_norms_apart(model: ir.Model) -> None:
    """ONNX Runtime would fuse an Add and a layer norm into a CPU kernel that is several times slower than the two.

    Pruning shrinks neither, so that kernel would take much of a pruned model's time. A Sum is left alone.
    """
    for node in model.graph:
        before = node.inputs[0].producer() if node.op_type == "LayerNormalization" and node.inputs[0] else None
        if before is not None and before.op_type == "Add":
            before.op_type = "Sum"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter prints each of its stages, warns of its own internals, and on an error prints the whole graph."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(level)
