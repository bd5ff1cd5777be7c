"""Keeping pruned weights at zero in training, by zeroing their gradients."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .lora import KEEPERS, watch_for_adapters


class ZeroKeeper:
    """Masks one parameter's gradient. It lives on the module, so deep copies and pickles get their own.

    Without a mask it reads one from the parameter's zeros when training first needs it: inference pays nothing.
    """

    def __init__(self, parameter: Tensor, mask: Tensor | None) -> None:
        self.parameter = parameter
        self.given = mask
        self._factor: Tensor | None = None
        wanted_grad = parameter.requires_grad
        hook = functools.partial(_mask_gradient, weakref.ref(self))
        self.handle = parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
        parameter.requires_grad_(wanted_grad)
        watch_for_adapters()

    def __reduce__(self) -> tuple[Any, ...]:
        return ZeroKeeper, (self.parameter, self.given)

    def mask(self) -> Tensor:
        return self.parameter.detach().ne(0) if self.given is None else self.given

    def factor(self) -> Tensor:
        """The mask as ones and zeros in the parameter's dtype, by which multiplying is fastest."""
        self._factor = (self.mask() if self._factor is None else self._factor).to(self.parameter)
        return self._factor

    def forget(self) -> None:
        """Read the mask from the zeros again when it is next needed."""
        self._factor = None


def _mask_gradient(reference: "weakref.ref[ZeroKeeper]", parameter: Tensor) -> None:
    keeper = reference()
    if keeper is not None and parameter.grad is not None:
        with torch.no_grad():
            parameter.grad.mul_(keeper.factor())


def keep_zeros(module: nn.Module, attribute: str, mask: Tensor | None = None) -> None:
    """Hold a parameter at zero where `mask` is false or, without a mask, wherever it is zero now."""
    keepers = vars(module).setdefault(KEEPERS, {})
    if earlier := keepers.pop(attribute, None):
        earlier.handle.remove()
        mask = None if mask is None or earlier.given is None else mask & earlier.given.to(mask.device)
    keepers[attribute] = ZeroKeeper(getattr(module, attribute), mask)


def carry_zeros(old: nn.Module, new: nn.Module) -> None:
    """After a module's tensors were cut down, keep the zeros that are left in its weights."""
    for attribute, keeper in vars(old).pop(KEEPERS, {}).items():
        keeper.handle.remove()
        if keeper.parameter.ndim > 1:
            keep_zeros(new, attribute)


def release_zeros(module: nn.Module, attribute: str) -> None:
    if keeper := vars(module).get(KEEPERS, {}).pop(attribute, None):
        keeper.handle.remove()


def zero_keepers(model: nn.Module) -> Iterator[ZeroKeeper]:
    for module in model.modules():
        yield from vars(module).get(KEEPERS, {}).values()
