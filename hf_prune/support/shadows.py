"""Having a module read other tensors in place of its parameters, in one thread alone."""

import contextlib
import threading
from collections.abc import Iterator, Mapping

from torch import Tensor, nn


class _Parameters(dict[str, Tensor | None]):
    """A module's table of parameters. `module.weight` may find a shadow in it, `parameters()` and saving never do."""

    def __init__(self, parameters: Mapping[str, Tensor | None]) -> None:
        super().__init__(parameters)
        self.shadows = threading.local()

    def __getitem__(self, name: str) -> Tensor | None:
        return getattr(self.shadows, name, super().__getitem__(name))

    def __reduce__(self) -> tuple[object, ...]:
        return _Parameters, ({},), None, None, iter(self.items())


def allow_shadows(module: nn.Module) -> None:
    """Call this before any thread shadows the module's parameters."""
    if not isinstance(module._parameters, _Parameters):
        vars(module)["_parameters"] = _Parameters(module._parameters)


def shadows_of(module: nn.Module) -> dict[str, Tensor | None]:
    """This thread's shadows, to change. A replica of `nn.DataParallel` has a plain table, and a thread to itself."""
    parameters: object = module._parameters
    return vars(parameters.shadows if isinstance(parameters, _Parameters) else module)


@contextlib.contextmanager
def shadowed(module: nn.Module, tensors: Mapping[str, Tensor | None]) -> Iterator[None]:
    shadows = shadows_of(module)
    earlier = {name: shadows[name] for name in tensors if name in shadows}
    try:
        shadows.update(tensors)
        yield
    finally:
        for name in tensors:
            shadows.pop(name, None)
        shadows.update(earlier)
