"""Putting a graph's linear layers and embeddings into int8. Their inputs are quantized as it runs."""

import enum
import itertools
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from .attention import fuse_attention

#: Without VNNI, x86 adds pairs of products in 16 bits. Weights of 7 bits cannot overflow those.
_LARGEST_WITHOUT_OVERFLOW, _LARGEST = 63, 127
_BLOCK = 64
#: A layer with fewer outputs, such as a classifier, costs next to nothing, and each of its errors counts.
_FEWEST_OUTPUTS = 16
#: Tables of positions and token types are small, and stay as they are.
_FEWEST_ROWS = 1024
#: An input is evened out if its largest feature is so many times the one at this quantile. That costs a pass over it.
_OUTLIER_RATIO, _USUAL_QUANTILE = 6, 0.95
_RUNTIME_DOMAIN = "com.microsoft"
PEAK = "peak of "
#: For each input of a linear layer, by name, the largest magnitude of each feature on some data.
Peaks: TypeAlias = dict[str | None, np.ndarray]


class Scales(enum.Enum):
    PER_CHANNEL = "one scale for each output of a layer, and one for its whole input"
    #: Slower, but an outlier spoils only its own block, and no sample depends on the others in its batch.
    PER_BLOCK = f"one scale for each block of {_BLOCK} weights or inputs"


def with_peaks(model: ir.Model) -> ir.Model:
    """A copy with one more output for each input of a linear layer, named `PEAK` and then that input's name."""
    model, tape = model.clone(), ir.tape.Tape()
    rows = tape.op("Constant", [], {"value_ints": [0]})
    for value in dict.fromkeys(node.inputs[0] for node in model.graph if _linear_weight(node) is not None):
        sizes = tape.op("Abs", [tape.op("Flatten", [value], {"axis": -1})])
        peak = ir.val(f"{PEAK}{value and value.name}", ir.DataType.FLOAT)
        model.graph.outputs.append(tape.op("ReduceMax", [sizes, rows], {"keepdims": 0}, output=peak))
    model.graph.extend(tape.nodes)
    NameFixPass()(model)
    return model


def quantized(model: ir.Model, scales: Scales, peaks: Peaks | None = None) -> ir.Model:
    """With `peaks`, features that are far larger than the rest are scaled down first, and their weights up."""
    model = model.clone()
    fuse_attention(model)
    writer = _Writer(model, peaks or {})
    for node in list(model.graph):
        if (output := writer.replacement(node, scales)) is not None:
            old = node.outputs[0]
            output.name, output.type, output.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(output, replace_graph_outputs=True)
            model.graph.insert_before(node, writer.tape.nodes)
            model.graph.remove(node, safe=True)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    return model


class _Writer:
    """Records on `tape` the nodes that replace one node."""

    def __init__(self, model: ir.Model, peaks: Peaks) -> None:
        self.model, self.tape, self.numbers = model, ir.tape.Tape(), itertools.count()
        self.excess = {name: excess for name, own in peaks.items() if (excess := _excess(own)) is not None}
        #: Queries, keys and values share their input in these forms too.
        self.even_inputs: dict[ir.Value, ir.Value] = {}
        self.quantized_inputs: dict[ir.Value, list[ir.Value]] = {}

    def replacement(self, node: ir.Node, scales: Scales) -> ir.Value | None:
        self.tape = ir.tape.Tape()
        inputs, settings = [value for value in node.inputs if value is not None], node.attributes
        if node.op_type == "Gather" and settings.get_int("axis", 0) == 0:
            table = _matrix(inputs[0])
            return self._embedding(inputs[1], table) if table is not None and len(table) >= _FEWEST_ROWS else None
        if (rows := _linear_weight(node)) is None:
            return None
        product = (self._by_channel if scales is Scales.PER_CHANNEL else self._by_block)(*self._even(inputs[0], rows))
        return self.tape.op("Add", [product, inputs[2]]) if len(inputs) > 2 else product

    def _even(self, x: ir.Value, rows: np.ndarray) -> tuple[ir.Value, np.ndarray]:
        """An input and a weight with the same product, and smaller outliers in the input."""
        if (excess := self.excess.get(x.name)) is None:
            return x, rows
        if x not in self.even_inputs:
            self.even_inputs[x] = self.tape.op("Mul", [x, self._constant(1 / excess)])
        return self.even_inputs[x], rows * excess

    def _by_channel(self, x: ir.Value, rows: np.ndarray) -> ir.Value:
        """ONNX Runtime fuses these operators, and a bias after them, into one."""
        if x not in self.quantized_inputs:
            self.quantized_inputs[x] = list(self.tape.op_multi_out("DynamicQuantizeLinear", [x], num_outputs=3))
        values, scale, zero = self.quantized_inputs[x]
        weights, scales = _rounded(rows, _LARGEST_WITHOUT_OVERFLOW)
        product = self.tape.op("MatMulInteger", [values, self._constant(weights.T), zero])
        factor = self.tape.op("Mul", [scale, self._constant(scales[:, 0])])
        return self.tape.op("Mul", [self._float(product), factor])

    def _by_block(self, x: ir.Value, rows: np.ndarray) -> ir.Value:
        outputs, inputs = rows.shape
        blocks = np.pad(rows, ((0, 0), (0, -inputs % _BLOCK))).reshape(outputs, -1, _BLOCK)
        weights, scales = _rounded(blocks, _LARGEST)
        around_128 = weights.view(np.uint8) ^ 128
        settings = {"K": inputs, "N": outputs, "bits": 8, "block_size": _BLOCK, "accuracy_level": 4}  # 4: in int8
        self.model.opset_imports[_RUNTIME_DOMAIN] = 1
        operands = [x, self._constant(around_128), self._constant(scales[..., 0])]
        return self.tape.op("MatMulNBits", operands, settings, domain=_RUNTIME_DOMAIN)

    def _embedding(self, ids: ir.Value, table: np.ndarray) -> ir.Value:
        rows, scales = (self.tape.op("Gather", [self._constant(part), ids]) for part in _rounded(table, _LARGEST))
        return self.tape.op("Mul", [self._float(rows), scales])

    def _float(self, value: ir.Value) -> ir.Value:
        return self.tape.op("Cast", [value], {"to": int(ir.DataType.FLOAT)})

    def _constant(self, array: np.ndarray) -> ir.Value:
        value = ir.val(f"int8_{next(self.numbers)}", const_value=ir.tensor(np.ascontiguousarray(array)))
        self.model.graph.register_initializer(value)
        return value


def _linear_weight(node: ir.Node) -> np.ndarray | None:
    """If the node is a linear layer that is worth quantizing, its weight, with a row for each output."""
    settings = node.attributes
    extras = (settings.get_float("alpha", 1), settings.get_float("beta", 1), settings.get_int("transA", 0))
    if node.op_type not in ("MatMul", "Gemm") or extras != (1, 1, 0) or (weight := _matrix(node.inputs[1])) is None:
        return None
    rows = weight if settings.get_int("transB", 0) else weight.T
    return rows if len(rows) >= _FEWEST_OUTPUTS else None


def _excess(peaks: np.ndarray) -> np.ndarray | None:
    """What to divide each feature by, or None if none stands out. As in SmoothQuant, the weights take half of it."""
    usual = np.quantile(peaks, _USUAL_QUANTILE)
    if not 0 < _OUTLIER_RATIO * usual < peaks.max() < np.inf:
        return None
    return np.sqrt(np.maximum(peaks / usual, 1)).astype(np.float32)


def _matrix(value: ir.Value | None) -> np.ndarray | None:
    """The value if it is a constant matrix of floats. A head that is tied to the embeddings transposes one."""
    if value is None:
        return None
    if (node := value.producer()) is not None and node.op_type == "Transpose":
        matrix = _matrix(node.inputs[0])
        return None if matrix is None else matrix.transpose(node.attributes.get_ints("perm"))
    tensor = value.const_value
    is_matrix = tensor is not None and tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) == 2 and tensor.size
    return tensor.numpy() if tensor is not None and is_matrix else None


def _rounded(values: np.ndarray, largest: int) -> tuple[np.ndarray, np.ndarray]:
    """Integers, and for each run along the last axis the scale that restores them."""
    scales = np.abs(values).max(-1, keepdims=True) / largest
    scales[scales < np.finfo(np.float32).tiny] = 1  # a masked row
    return np.rint(values / scales).astype(np.int8), scales
