"""Sigmoid gates on a target's weights or units.

The gated weight exists only while its module runs. A parametrization would rename the weight, which checkpoints
and peft do not survive.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.stock import GATE_SUFFIX
from ..support.shadows import allow_shadows, shadows_of
from ..support.state import Field
from .base import Target

_GATES = Field[list["Gate"]]("gates")


class _GatedWeight(torch.autograd.Function):
    """`gain * weight * sigmoid(scores)`, in as few passes over memory as torch's kernels allow."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, scores: Tensor, gain: float) -> Tensor:
        gates = scores.sigmoid()
        gated = torch.addcmul(gates.new_zeros(()), weight, gates, value=gain)
        ctx.save_for_backward(weight, scores, gates, gated)
        ctx.gain = gain
        return gated.to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        weight, scores, gates, gated = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs to know how these two were made
            gates = scores.sigmoid()
            gated = ctx.gain * weight * gates
        zero = gates.new_zeros(())
        for_weight = torch.addcmul(zero, grad, gates, value=ctx.gain) if ctx.needs_input_grad[0] else None
        for_scores = grad * gated
        return for_weight, for_scores.addcmul(for_scores, gates, value=-1), None


class Gate:
    """Building one attaches it. Scores start at 0, so a gain of 2 leaves the model's outputs as they were."""

    def __init__(self, target: Target, gain: float) -> None:
        self.target, self.gain = target, gain
        self.slot = target.slots()[-1]
        self.name = self.slot.attribute + GATE_SUFFIX
        module, weight = self.slot.module, self.slot.tensor
        #: Whether each weight has a gate of its own, in the weight's own arrangement.
        self.is_per_weight = len(target.shape) > 1
        shape = weight.shape if self.is_per_weight else target.shape
        module.register_parameter(self.name, nn.Parameter(weight.new_zeros(shape, dtype=torch.float32)))
        _GATES.set(module, [*(_GATES.get(module) or ()), self])
        allow_shadows(module)
        self._hooks = [
            module.register_forward_pre_hook(self._shadow),
            module.register_forward_hook(self._unshadow, always_call=True),
        ]

    @property
    def parameter(self) -> nn.Parameter:
        return getattr(self.slot.module, self.name)

    def scores(self) -> Tensor:
        """The scores, in the target's shape."""
        scores = self.parameter.detach()
        return self.target.to_matrices(scores)

    def _gated_weight(self, module: nn.Module) -> Tensor:
        if self.slot.attribute in dict(module.named_parameters(recurse=False)):
            self._unshadow(module)  # Ctrl-C may have left one
        weight, scores = getattr(module, self.slot.attribute), getattr(module, self.name)
        if self.is_per_weight:
            return _GatedWeight.apply(weight, scores, self.gain)
        return (weight * self.target.gated(self.gain * scores.sigmoid())[1]).to(weight.dtype)

    def _shadow(self, module: nn.Module, args: object) -> None:
        shadows_of(module)[self.slot.attribute] = self._gated_weight(module)

    def _unshadow(self, module: nn.Module, *_: object) -> None:
        shadows_of(module).pop(self.slot.attribute, None)

    @torch.no_grad()
    def fold(self) -> None:
        """Multiply the gates into the weights, and take them off the module."""
        module = self.slot.module
        gated = self._gated_weight(module)
        self.slot.tensor.data = gated.to(self.slot.tensor.dtype).contiguous()
        for hook in self._hooks:
            hook.remove()
        delattr(module, self.name)
        _GATES.set(module, [gate for gate in _GATES.get(module) or () if gate is not self])


def gates_of(model: nn.Module) -> Iterator[Gate]:
    for module in model.modules():
        yield from _GATES.get(module) or ()
