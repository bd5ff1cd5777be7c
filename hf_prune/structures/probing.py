"""Trying a cut on the real model, and undoing it, to see that it does what zeros in the same places would."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from ..runtime.undo import trial
from .base import Slot, Target
from .weights import WeightTarget

#: A cut may differ from its masked twin by this share of what the masks changed, beside rounding.
_TOLERANCE = 0.02


class Cuttable(Protocol):
    """A target whose units all reach one linear layer."""

    name: str
    consumer: WeightTarget

    @property
    def size(self) -> int: ...
    def slots(self) -> list[Slot]: ...
    def compact(self, model: nn.Module, keep: Tensor) -> list[Slot]: ...


def failed_cuts(model: nn.Module, targets: Sequence[Cuttable], run: Callable[[], Tensor]) -> dict[Target, str]:
    """Say why each target that cannot be cut cannot. `run` gives the model's output on one input.

    Targets of one class and shape are tried together, so the model runs a few times however deep it is.
    """
    alike: dict[tuple[type, object], list[Cuttable]] = {}
    for target in targets:
        owner = model.get_submodule(target.name.removesuffix(".*"))
        shapes = tuple((name, tensor.shape) for name, tensor in owner.named_parameters())
        alike.setdefault((type(owner), shapes), []).append(target)
    failures: dict[Target, str] = {}
    for (owner_class, _), group in alike.items():
        if problem := _try(model, group, run):
            reason = f"a trial cut of its {owner_class.__name__} {problem}"
            failures |= {target: reason for target in group if isinstance(target, Target)}
    return failures


def _try(model: nn.Module, targets: Sequence[Cuttable], run: Callable[[], Tensor]) -> str | None:
    """Each cut layer is compared on the unpruned model's inputs, and passes on the unpruned model's outputs."""
    keeps = {t: torch.arange(t.size, device="cpu") != number % t.size for number, t in enumerate(targets)}
    calls: dict[Cuttable, list[tuple[Tensor, Tensor]]] = {target: [] for target in targets}
    agree: list[bool] = []

    def record(target: Cuttable, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        inputs = args[0] * keeps[target].repeat_interleave(args[0].shape[-1] // target.size).to(args[0])
        weight, bias = target.consumer.weight[0].to(output), cast(Tensor | None, layer.bias)
        masked = nn.functional.linear(inputs.to(output), weight, None if bias is None else bias.to(output))
        calls[target].append((output.clone(), masked))

    def compare(target: Cuttable, layer: nn.Module, args: object, output: Tensor) -> Tensor:
        unpruned, masked = calls[target].pop(0)
        agree.append(_is_close(output, masked, float((masked - unpruned).float().norm())))
        return unpruned

    def run_with(hook: Callable[..., Tensor | None]) -> Tensor:
        with contextlib.ExitStack() as hooks:
            for target in targets:
                layer = model.get_submodule(target.consumer.modules[0])
                hooks.enter_context(layer.register_forward_hook(functools.partial(hook, target)))
            return run()

    expected = run_with(record)
    if not all(calls.values()):
        return "could not be checked, as the inputs did not reach it"
    with trial(model):
        try:
            for target, keep in keeps.items():
                target.compact(model, keep)
            agree.append(_is_close(run_with(compare), expected, 0))
        except (MemoryError, torch.OutOfMemoryError):  # that says nothing of the layer
            raise
        except Exception as error:  # a family's forward can object to new shapes in any way
            return f"failed with {type(error).__name__}: {error!s:.80}".rstrip(". ")
    return None if all(agree) and not any(calls.values()) else "changed the outputs in another way than zeros do"


def _is_close(actual: Tensor, expected: Tensor, change: float) -> bool:
    rounding = max(4 * torch.finfo(expected.dtype).eps, 1e-4) * float(expected.float().norm())
    return (
        actual.shape == expected.shape and float((actual - expected).float().norm()) <= _TOLERANCE * change + rounding
    )
