"""Finding the MLPs of transformer blocks, by the names that transformers gives their layers."""

from collections.abc import Iterator, Sequence

from torch import nn

from . import layers
from .dense import DenseUnits
from .parts import Modules, is_library_code

#: The layers that produce the hidden units, and the layer that consumes them.
_MLPS = (
    (("gate_proj", "up_proj"), "down_proj"),
    (("gate_up_proj",), "down_proj"),
    (("up_proj",), "down_proj"),
    (("w1", "w3"), "w2"),
    (("c_fc",), "c_proj"),
    (("fc1",), "fc2"),
    (("fc_in",), "fc_out"),
    (("lin1",), "lin2"),
    (("wi",), "wo"),
    (("wi_0", "wi_1"), "wo"),
    (("dense_h_to_4h",), "dense_4h_to_h"),
    (("Wi",), "Wo"),
    (("weights_in",), "weights_out"),
    (("input_linear",), "output_linear"),
    (("intermediate_dense",), "output_dense"),
    (("intermediate.dense",), "output.dense"),
)
_FUSED_GATES = ("gate_up_proj", "input_linear", "Wi", "weights_in")


def find_mlps(modules: Modules) -> Iterator[DenseUnits]:
    """Yield a target for each module that holds the layers of an MLP.

    transformers is consistent in its names. Other code is left to tracing, for there `fc1` and `fc2` prove nothing.
    """
    for name in modules:
        for producer_names, consumer_name in _MLPS:
            paths = [f"{name}.{child}".lstrip(".") for child in (*producer_names, consumer_name)]
            if all(layers.is_linear(modules.get(path)) for path in paths) and is_library_code(name, modules):
                producers, consumer = {path: modules[path] for path in paths[:-1]}, (paths[-1], modules[paths[-1]])
                target = DenseUnits(name, producers, consumer, stacked=2 if producer_names[0] in _FUSED_GATES else 1)
                target.modules.append(paths[-1])
                target.refusal = _coupling_problem(target, modules[name])
                yield target
                break


def _coupling_problem(target: DenseUnits, owner: nn.Module) -> str | None:
    """Look for anything between the layers that ties the units together or has a value for each."""
    consumer, weight = target.consumer.slot.module, target.consumer.slot.tensor
    if weight.ndim != 2 or (hasattr(weight, "__tensor_flatten__") and not hasattr(weight, "device_mesh")):
        return "its layers are quantized. Prune the plain model, then quantize"
    hidden, width = target.consumer.shape[1:]
    if target.size != width:
        return f"its first layer has {target.size} outputs, and its last has {width} inputs"
    own = {consumer, *target.producers.values()}
    for name, module in layers.walk(owner):
        if module in own or "attn" in name or "attention" in name:
            continue
        shapes: list[Sequence[int]] = [tensor.shape for tensor in module.parameters(recurse=False)]
        shapes.append(getattr(module, "normalized_shape", ()))
        if width != hidden and any(width in shape for shape in shapes) and not layers.is_linear(module):
            return f"{name or 'it'} ({type(module).__name__}) also spans its {width} hidden units"
        if width == hidden and module is not owner and shapes[:-1] and len(own) == len(_linear_layers(owner)):
            return f"{name} ({type(module).__name__}) may span its {width} hidden units"
    return None


def _linear_layers(owner: nn.Module) -> list[nn.Module]:
    return [module for _, module in layers.walk(owner) if layers.is_linear(module)]
