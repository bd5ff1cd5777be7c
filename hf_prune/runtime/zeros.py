"""Keeping pruned weights at zero in training, by zeroing their gradients."""

import functools
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ..support.state import Field
from .sparse import skip_zeros

_KEEPERS = Field[dict[str, "ZeroKeeper"]]("zero_keepers")


class ZeroKeeper:
    """Masks one parameter's gradient. It lives on the module, so deep copies and pickles get their own.

    Without a mask it reads one from the parameter's zeros when training first needs it: inference pays nothing.
    """

    def __init__(self, parameter: Tensor, mask: Tensor | None) -> None:
        self.parameter = parameter
        self.given = mask
        self._had_zeros = _any_zero(parameter)
        self._factor: Tensor | None = None
        wanted_grad = parameter.requires_grad
        hook = functools.partial(_mask_gradient, weakref.ref(self))
        self.handle = parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
        parameter.requires_grad_(wanted_grad)

    def __reduce__(self) -> tuple[object, ...]:
        return ZeroKeeper, (self.parameter, self.given)

    def mask(self) -> Tensor:
        return self.parameter.detach().ne(0) if self.given is None else self.given

    def has_zeros(self) -> bool:
        """False if something has made the parameter dense."""
        return not self._had_zeros or _any_zero(self.parameter)

    def factor(self) -> Tensor:
        """The mask as ones and zeros in the parameter's dtype, by which multiplying is fastest."""
        self._factor = (self.mask() if self._factor is None else self._factor).to(self.parameter)
        return self._factor

    def forget(self) -> None:
        """Read the mask from the zeros again when it is next needed."""
        self._factor = None


def _any_zero(tensor: Tensor) -> bool:
    return not all(chunk.all() for chunk in tensor.detach().flatten().split(1 << 16))


@torch.no_grad()
def _mask_gradient(reference: "weakref.ref[ZeroKeeper]", parameter: Tensor) -> None:
    if (keeper := reference()) and parameter.grad is not None:
        parameter.grad.mul_(keeper.factor())


def keepers_of(module: nn.Module) -> dict[str, ZeroKeeper]:
    """The module's keepers, by the names of its masked parameters."""
    return _KEEPERS.get(module) or {}


def keep_zeros(module: nn.Module, attribute: str, mask: Tensor | None = None) -> None:
    """Hold a parameter at zero where `mask` is false or, without a mask, wherever it is zero now."""
    if earlier := release_zeros(module, attribute):
        mask = None if mask is None or earlier.given is None else mask & earlier.given.to(mask.device)
    _KEEPERS.set(module, {**keepers_of(module), attribute: ZeroKeeper(getattr(module, attribute), mask)})
    skip_zeros(module)


def carry_zeros(old: nn.Module, new: nn.Module, renamed: Mapping[str, str] | None = None) -> None:
    """After a module's tensors were cut down, keep the zeros that are left in its weights."""
    for attribute, keeper in list(keepers_of(old).items()):
        release_zeros(old, attribute)
        if keeper.parameter.ndim > 1:
            keep_zeros(new, (renamed or {}).get(attribute, attribute))


def release_zeros(module: nn.Module, attribute: str) -> ZeroKeeper | None:
    if keeper := keepers_of(module).pop(attribute, None):
        keeper.handle.remove()
    return keeper


def zero_keepers(model: nn.Module) -> Iterator[ZeroKeeper]:
    for module in model.modules():
        yield from keepers_of(module).values()


@torch.no_grad()
def rezero(model: nn.Module) -> None:
    """Undo what an optimizer step did to zeros: momentum from before a mask grew, or Muon's mixing, can revive them."""
    for keeper in zero_keepers(model):
        if keeper.parameter.grad is not None:
            keeper.parameter.mul_(keeper.factor())
