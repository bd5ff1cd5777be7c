"""Linear layers, GPT-2's Conv1D and convolutions, seen alike as stacks of [out, in] matrices."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from ..offloading.borrowing import carry_placement, is_offloaded
from ..offloading.paging import stored_like
from ..runtime.sublayers import EmptyLinear
from ..runtime.zeros import carry_zeros

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
LAYERS = (nn.Linear, Conv1D, *CONVOLUTIONS)
Layer: TypeAlias = nn.Linear | Conv1D | nn.Conv1d | nn.Conv2d | nn.Conv3d
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def walk(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, but with peft's adapters left out and their base layers under their own names."""
    if hasattr(model, "get_base_layer"):
        model = model.get_base_layer()  # type: ignore[operator]
    yield name, model
    for child_name, child in model.named_children():
        yield from walk(child, f"{name}.{child_name}".lstrip("."))


def out_dim(layer: nn.Module) -> int:
    """The dimension of the layer's weight that runs over its outputs."""
    return int(isinstance(layer, Conv1D))


def outputs(layer: Layer) -> int:
    return layer.weight.shape[out_dim(layer)]


def is_linear(module: nn.Module | None) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def matrix(layer: Layer) -> Tensor:
    """The weights of a layer without groups, as [out, in]."""
    return to_matrices(layer, layer.weight.detach())[0]


def in_dim(layer: nn.Module) -> int:
    return 1 - out_dim(layer)


def to_matrices(layer: nn.Module, tensor: Tensor) -> Tensor:
    """Arrange a tensor shaped like the layer's weight as [groups, out, in]."""
    if isinstance(layer, CONVOLUTIONS):
        return tensor.reshape(layer.groups, len(tensor) // layer.groups, -1)
    return (tensor.T if isinstance(layer, Conv1D) else tensor)[None]


def from_matrices(layer: Layer, matrices: Tensor) -> Tensor:
    return matrices[0].T if isinstance(layer, Conv1D) else matrices.reshape(layer.weight.shape)


def output_rows(layer: nn.Module, output: Tensor) -> Tensor:
    """Arrange the layer's output, or its gradient, as [groups, tokens, out]."""
    if isinstance(layer, CONVOLUTIONS):
        return output.movedim(1, -1).reshape(-1, layer.groups, output.shape[1] // layer.groups).transpose(0, 1)
    return output.reshape(1, -1, output.shape[-1])


def input_rows(layer: nn.Module, x: Tensor) -> Tensor:
    """Arrange the layer's input as [groups, tokens, in]. A convolution's tokens are its patches."""
    if not isinstance(layer, CONVOLUTIONS):
        return x.reshape(1, -1, x.shape[-1])
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = functional.pad(x, layer._reversed_padding_repeated_twice, mode=mode)
    for dim, (size, stride, dilation) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)):
        x = x.unfold(2 + dim, dilation * (size - 1) + 1, stride)[..., ::dilation]
    patches = x.movedim(1, 1 + len(layer.kernel_size))
    return patches.reshape(-1, layer.groups, layer.weight[0].numel()).transpose(0, 1)


def replace_tensors(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Give a module other parameters or buffers, which train and keep their zeros as the old ones did."""
    for attribute, tensor in tensors.items():
        old = getattr(module, attribute)
        tensor = stored_like(old, tensor)
        setattr(module, attribute, nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor)
    carry_zeros(module, module)


def resize(module: Layer, tensors: Mapping[str, Tensor]) -> None:
    """Give a layer or a batch norm tensors of other sizes."""
    replace_tensors(module, tensors)
    if isinstance(module, BATCH_NORMS):
        module.num_features = len(next(iter(tensors.values())))
    elif isinstance(module, CONVOLUTIONS):
        module.out_channels, module.in_channels = module.weight.shape[:2]
    elif isinstance(module, Conv1D):
        module.nx, module.nf = module.weight.shape
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape


def empty(model: nn.Module, name: str, keeps_outputs: bool) -> None:
    """Replace a linear layer by one without inputs, which gives its bias, or else by one without outputs."""
    old: Layer = model.get_submodule(name)
    new = EmptyLinear(outputs(old), old.bias, old.weight) if keeps_outputs else EmptyLinear(0, None, old.weight)
    carry_placement(old, new)
    model.set_submodule(name, new.train(old.training))


def unusable(module: nn.Module, attribute: str) -> str | None:
    """Say why a module's tensor cannot be pruned, if it cannot."""
    tensor = dict(module.named_parameters(recurse=False)).get(attribute)
    if tensor is None:
        return f"its {attribute} is computed (weight norm or another parametrization). Remove that first"
    if type(tensor) is not nn.Parameter or not tensor.is_floating_point() or tensor.itemsize < 2:
        return f"its {attribute} is quantized or sharded. Prune the plain model, then quantize"
    if tensor.is_meta:
        return None if is_offloaded(module) else f"its {attribute} is not loaded: it is on the meta device"
    if not torch.stack(tensor.detach().aminmax()).isfinite().all():
        return f"its {attribute} holds NaN or infinite values"
    return None
