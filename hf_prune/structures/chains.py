"""Finding filters and units by tracing: a layer whose outputs reach one other layer, each on its own."""

import operator
from collections.abc import Iterator

import torch
from torch import fx, nn
from torch.nn import functional

from . import layers
from .base import Candidate
from .dense import DenseUnits

_ELEMENTWISE_MODULES = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Mish, nn.Hardswish, nn.Tanh, nn.Sigmoid),
    *(nn.Softplus, nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
)
_ELEMENTWISE = {
    *(torch.relu, torch.tanh, torch.sigmoid, functional.relu, functional.relu6, functional.leaky_relu),
    *(functional.gelu, functional.silu, functional.elu, functional.dropout, functional.dropout2d),
    *(operator.mul, operator.truediv, "relu", "tanh", "sigmoid", "contiguous"),
}
_POOL_MODULES = (
    *(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d),
    *(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d, nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d),
)
_POOLS = {
    *(functional.max_pool1d, functional.max_pool2d, functional.avg_pool1d, functional.avg_pool2d),
    *(functional.adaptive_avg_pool1d, functional.adaptive_avg_pool2d),
}


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, layers.LAYERS) or hasattr(m, "get_base_layer") or super().is_leaf_module(m, "")


def find_chains(name: str, module: nn.Module) -> Iterator[Candidate]:
    """Yield a target, usable or refused, for each layer in the largest parts of the module that can be traced."""
    if isinstance(module, layers.LAYERS):
        yield _refused(name, "the module around it cannot be traced, so what reads its outputs is unknown")
        return
    if not any(isinstance(child, layers.LAYERS) for child in module.modules()):
        return
    attributes = dict(vars(module))
    try:
        graph = _Tracer().trace(module)
    except Exception:  # a forward that branches on its inputs can fail in any way
        for child_name, child in module.named_children():
            yield from find_chains(f"{name}.{child_name}".lstrip("."), next(layers.walk(child))[1])
        return
    finally:
        module.__dict__ = attributes  # tracing leaves its constants on the module
    yield from _Graph(name, module, graph).targets()


def _refused(name: str, reason: str) -> Candidate:
    return Candidate(name, [name], default=False, refusal=reason)


class _Graph:
    def __init__(self, prefix: str, root: nn.Module, graph: fx.Graph) -> None:
        self.prefix = prefix
        self.modules = dict(layers.walk(root))
        self.calls = [node for node in graph.nodes if node.op == "call_module"]
        self.read_directly = {str(node.target).rpartition(".")[0] for node in graph.nodes if node.op == "get_attr"}

    def _named(self, node: fx.Node) -> tuple[str, nn.Module | None]:
        module = self.modules.get(str(node.target)) if node.op == "call_module" else None
        return f"{self.prefix}.{node.target}".lstrip("."), module

    def targets(self) -> Iterator[Candidate]:
        for node in {call.target: call for call in self.calls}.values():
            if isinstance(self._named(node)[1], layers.LAYERS):
                found = self._follow(node)
                yield _refused(self._named(node)[0], found) if isinstance(found, str) else found

    def _problem(self, node: fx.Node) -> str | None:
        name, module = self._named(node)
        if sum(call.target == node.target for call in self.calls) > 1 or node.target in self.read_directly:
            return f"{name} is used more than once"
        return f"{name} is a grouped convolution" if getattr(module, "groups", 1) > 1 else None

    def _follow(self, node: fx.Node) -> DenseUnits | str:
        """Follow a layer's outputs to their one consumer, or say what is in the way."""
        name, producer = self._named(node)
        assert producer is not None
        spatial = isinstance(producer, layers.CONVOLUTIONS)
        norms: dict[str, nn.Module] = {}
        units = layers.outputs(producer)
        problem = self._problem(node)
        while not problem:
            users = [user for user in node.users if not _reads_batch_size(user)]
            if len(users) != 1:
                return "its outputs go to several places, as around a residual connection"
            node = users[0]
            step_name, step = self._named(node)
            if isinstance(step, layers.LAYERS) and spatial == isinstance(step, layers.CONVOLUTIONS):
                return self._problem(node) or DenseUnits(name, {name: producer}, (step_name, step), norms)
            if isinstance(step, layers.BATCH_NORMS) and step.num_features == units:
                norms[step_name], problem = step, self._problem(node)
            elif spatial and _flattens(node, step):
                spatial = False
            elif not (_is_elementwise(node, step) or (spatial and _pools(node, step))):
                what = type(step).__name__ if step is not None else getattr(node.target, "__name__", node.target)
                problem = "its outputs leave the traced module" if node.op == "output" else f"its outputs meet {what}"
        return problem


def _is_elementwise(node: fx.Node, module: nn.Module | None) -> bool:
    if module is not None:
        return isinstance(module, _ELEMENTWISE_MODULES)
    return node.target in _ELEMENTWISE and len(node.all_input_nodes) == 1


def _pools(node: fx.Node, module: nn.Module | None) -> bool:
    return isinstance(module, _POOL_MODULES) if module is not None else node.target in _POOLS


def _flattens(node: fx.Node, module: nn.Module | None) -> bool:
    """Whether the step turns [batch, channels, ...] into [batch, features], whatever the number of channels."""
    if module is not None:
        return isinstance(module, nn.Flatten) and (module.start_dim, module.end_dim) == (1, -1)
    arguments = (*node.args[1:], *node.kwargs.values())
    if node.target in (torch.flatten, "flatten"):
        return arguments in ((1,), (1, -1))
    return node.target in ("view", "reshape") and arguments[1:] == (-1,) and isinstance(arguments[0], fx.Node)


def _reads_batch_size(node: fx.Node) -> bool:
    """Whether the node is `x.size(0)`, or `x.shape` of which only item 0 is read."""
    if node.target is getattr and node.args[1] == "shape":
        return all(user.target is operator.getitem and user.args[1] == 0 for user in node.users)
    return node.target == "size" and node.args[1:] == (0,)
