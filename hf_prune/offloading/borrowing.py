"""Making the weights that accelerate has offloaded readable and changeable, while they stay where they were put.

accelerate leaves a placeholder for each. Here it becomes a CPU tensor, paged if it was on disk, and a module that runs
on an accelerator borrows copies of its weights for each call.
"""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..support import internals
from ..support.errors import PruningError
from ..support.files import default_folder
from ..support.shadows import allow_shadows, shadows_of
from ..support.state import Field
from .paging import is_paged, on_disk

#: On a module: the device that it borrows its weights to. On a borrowed copy's storage: the weight that it is of.
_DEVICE, _SOURCE = Field[torch.device]("runs_on"), Field[Tensor]("source")
Folder = str | os.PathLike[str] | None


def is_offloaded(module: nn.Module) -> bool:
    return any(hook.offload for hook in internals.device_hooks(module))


def was_offloaded(module: nn.Module) -> bool:
    """Whether accelerate, or we in its place, keep the module's weights elsewhere between calls."""
    return bool(is_offloaded(module) or _DEVICE.get(module) or any(map(is_paged, module.parameters(recurse=False))))


def take_over_offloaded(model: nn.Module, device: torch.device | str | None = None, folder: Folder = None) -> None:
    """Weights on disk are copied into `folder`, accelerate's offload folder, or else the cache.

    With a `device`, the model runs there from now on.
    """
    offloaded = [
        (module, hook) for module in model.modules() for hook in internals.device_hooks(module) if hook.offload
    ]
    tied = getattr(model, "all_tied_weights_keys", {})
    try:
        fetched = [dict(_fetch(module, hook, tied, folder)) for module, hook in offloaded]
    except OSError as error:
        raise PruningError(f"Pruning an offloaded model needs disk space for a copy of it: {error}") from error
    moving = [] if device is None else list(model.modules())
    for module in moving:
        for hook in internals.device_hooks(module):
            hook.execution_device = device
    for (module, hook), tensors in zip(offloaded, fetched, strict=True):
        hook.offload, hook.weights_map = False, None
        for name, tensor in tensors.items():
            owner, _, attribute = name.rpartition(".")
            inner = module.get_submodule(owner)
            old = getattr(inner, attribute)
            if isinstance(old, nn.Parameter):
                setattr(inner, attribute, nn.Parameter(tensor, old.requires_grad))
                _borrow_for_each_call(inner, torch.device(hook.execution_device))
            else:
                setattr(inner, attribute, tensor.to(hook.execution_device))
    for module in moving:
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    for name, source in tied.items():
        owner, _, attribute = name.rpartition(".")
        if not getattr(model.get_submodule(owner), attribute).numel():
            setattr(model.get_submodule(owner), attribute, operator.attrgetter(source)(model))


def _fetch(module: nn.Module, hook: Any, tied: dict[str, str], folder: Folder) -> Iterator[tuple[str, Tensor]]:
    loader, prefix = getattr(hook.weights_map, "dataset", hook.weights_map), getattr(hook.weights_map, "prefix", "")
    deep = hook.place_submodules
    for name, placeholder in (*module.named_parameters(recurse=deep), *module.named_buffers(recurse=deep)):
        if (key := prefix + name) in tied:
            yield name, torch.empty(0)  # until it is tied again
        elif placeholder.is_meta:
            tensor = loader[key].to(placeholder.dtype)
            if tensor.shape != placeholder.shape:
                raise PruningError(f"The saved {key} is {list(tensor.shape)}, not {list(placeholder.shape)}.")
            in_memory = key in getattr(loader, "state_dict", loader)
            yield name, tensor.cpu() if in_memory else on_disk(tensor, folder or loader.save_folder or default_folder())


def _borrow_for_each_call(module: nn.Module, device: torch.device) -> None:
    if device.type != "cpu" and not _DEVICE.get(module):
        _DEVICE.set(module, device)
        allow_shadows(module)
        module.register_forward_pre_hook(_borrow)
        module.register_forward_hook(_give_back, always_call=True)


def _borrow(module: nn.Module, args: object) -> None:
    for name, _ in module.named_parameters(recurse=False):
        if (weight := getattr(module, name)) is not None:  # masked LoRA may have put its own in the parameter's place
            copy = shadows_of(module)[name] = weight.to(_DEVICE.get(module))
            if copy is not weight:
                _SOURCE.set(copy.untyped_storage(), weight)


def _give_back(module: nn.Module, *_: object) -> None:
    for name in dict(module.named_parameters(recurse=False)):
        shadows_of(module).pop(name, None)


def carry_placement(old: nn.Module, new: nn.Module) -> None:
    """Have a module that replaces another run where that one did."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    for hook in internals.device_hooks(old)[:1]:
        add_hook_to_module(new, AlignDevicesHook(skip_keys=hook.skip_keys))
        internals.device_hooks(new)[0].execution_device = hook.execution_device  # later, or the weights would move too
    if device := _DEVICE.get(old):
        _borrow_for_each_call(new, device)


def borrowing_again(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Within this context a backward pass borrows each weight again, so that the graph holds none on the device."""
    if not any(map(_DEVICE.get, model.modules())):
        return contextlib.nullcontext()

    @functools.lru_cache(maxsize=2)  # the two tensors of a layer of experts take turns
    def borrow(source: Tensor, device: torch.device) -> Tensor:
        return source.detach().to(device)

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if (source := _SOURCE.get(tensor.untyped_storage())) is None:
            kept = tensor.detach()
            return lambda: kept
        device, view = tensor.device, (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: borrow(source, device).as_strided(*view)

    return torch.autograd.graph.saved_tensors_hooks(pack, operator.call)
