"""Peak memory, counted from tensors, so that other models in the process and the allocator have no part in it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        result = func(*args, **kwargs or {})
        given = {id(tensor.untyped_storage()) for tensor in _dense(*args, *(kwargs or {}).values())}
        for tensor in _dense(result):
            if id(storage := tensor.untyped_storage()) not in given:
                given.add(id(storage))
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _dense(*values: Any) -> list[Tensor]:
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [t for t in flat if type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided and not t.is_meta]


def peak_bytes(model: nn.Module, run: Callable[[], object]) -> int:
    """The model's own tensors, and the most that `run` holds beside them. Kernels' scratch space is not seen."""
    with _Allocations() as allocations:
        run()
    return sum(tensor.nbytes for tensor in _dense(*model.parameters(), *model.buffers())) + allocations.peak
