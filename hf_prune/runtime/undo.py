"""Changing a model whole or not at all."""

import collections
import contextlib
import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
from torch import Tensor, nn

from ..offloading.paging import is_paged, stored_like
from ..support.errors import PruningError
from ..support.interrupts import uninterrupted
from .zeros import keep_zeros, keepers_of

#: An undo holds the old tensors beside the new ones, and cutting needs some room of its own.
_ROOM = 1.25
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class _Snapshot:
    """Every module, attribute and tensor of a model, by reference. A tensor that changes in place is not covered."""

    def __init__(self, model: nn.Module) -> None:
        self.classes = {module: type(module) for module in model.modules()}
        self.containers = [(found, found.copy()) for module in self.classes for found in _containers(module)]
        self.values = [(parameter, parameter.data) for parameter in model.parameters()]

    @uninterrupted()
    def restore(self) -> None:
        for container, contents in self.containers:
            container.clear()
            if isinstance(container, list):
                container.extend(contents)
            else:
                container.update(contents)
        for parameter, values in self.values:
            parameter.data = values
        for module, old_class in self.classes.items():
            module.__class__ = old_class
            for attribute, keeper in list(keepers_of(module).items()):  # their gradient hooks may have been removed
                keep_zeros(module, attribute, keeper.given)


@contextlib.contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    snapshot = _Snapshot(model)
    try:
        yield
    except BaseException:
        snapshot.restore()
        raise


@contextlib.contextmanager
def trial(model: nn.Module) -> Iterator[None]:
    """Undo all that the block does to the model, its config included."""
    snapshot = _Snapshot(model)
    try:
        own_config(model)
        yield
    finally:
        snapshot.restore()


def own_config(model: nn.Module) -> None:
    """Give the model a config of its own: other models may have been built from the same object."""
    copies: dict[int, Any] = {}
    copy.deepcopy(getattr(model, "config", None), copies)
    for module in model.modules():
        if id(vars(module).get("config")) in copies:
            module.config = copies[id(module.config)]


def _containers(module: nn.Module) -> list[Any]:
    """A module's attributes, and its tables of parameters, children, hooks and masks."""
    return [
        value for value in (vars(module), *vars(module).values(), keepers_of(module)) if isinstance(value, dict | list)
    ]


@contextlib.contextmanager
def whole_or_not_at_all(model: nn.Module, replaced: Sequence[Tensor], edited: Sequence[Tensor]) -> Iterator[None]:
    """Hold Ctrl-C back, and undo the block if it fails. Without the memory for that, a failure disables the model.

    The block gives the `replaced` parameters new tensors, and changes the `edited` ones in place.
    """
    with uninterrupted():
        if _has_room_for([*replaced, *edited]):
            with undone_on_error(model):
                for parameter in edited:
                    parameter.data = stored_like(parameter, parameter.data.clone())
                yield
            return
        try:
            yield
        except BaseException:
            for module in model.modules():
                module.register_forward_pre_hook(_refuse)
                module.register_state_dict_pre_hook(_refuse)
            raise


def _has_room_for(tensors: Sequence[Tensor]) -> bool:
    needed: collections.Counter[torch.device] = collections.Counter()
    for tensor in tensors:
        needed[tensor.device] += 0 if is_paged(tensor) else tensor.nbytes
    return all(_ROOM * size < free_bytes(device) for device, size in needed.items())


def free_bytes(device: torch.device) -> int:
    """The CPU's memory serves for a device that reports none of its own, as Apple's does."""
    backend = torch.get_device_module(device)
    if hasattr(backend, "mem_get_info"):
        return backend.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            free = min(free, int(Path(file).read_bytes()) - psutil.Process().memory_info().rss)
    return free


def _refuse(*_: object) -> NoReturn:
    raise PruningError("Pruning failed half way, with too little memory to undo it. Load the model again.")
