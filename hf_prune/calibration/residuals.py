"""Finding the residual stream that a sublayer's output is added to, by following that output through the forward."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PASS_ON = {"dropout", "to", "type", "type_as", "contiguous", "view", "reshape", "float"}
#: A channel whose scale is under this share of the typical one cannot make up for much.
_SMALL_SCALE = 0.1
#: Takes the residual stream, in the units of the sublayer's output.
Receiver = Callable[[Tensor], None]


class ResidualFinder(TorchFunctionMode):
    """An output may go through dropout and be scaled on its way. After anything else, such as a norm, it is lost."""

    def __init__(self) -> None:
        super().__init__()
        self._followed: dict[int, tuple[Tensor, Tensor | float, Receiver]] = {}

    def follow(self, output: Tensor, receiver: Receiver) -> None:
        self._followed[id(output)] = output, 1.0, receiver

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        place = next((place for place, value in enumerate(args[:2]) if id(value) in self._followed), None)
        if place is None:
            return func(*args, **kwargs or {})
        name, other = getattr(func, "__name__", "").strip("_"), args[1 - place] if len(args) > 1 else None
        output, scale, receiver = self._followed[id(args[place])]
        if name in ("add", "iadd", "radd") and isinstance(other, Tensor) and other.shape == output.shape:
            del self._followed[id(output)]
            receiver(other.float() * _safe_inverse(torch.as_tensor(scale, device=other.device).float()))
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.shape == output.shape:
            if name in ("mul", "rmul", "imul") and isinstance(other, Tensor | float | int):
                if torch.as_tensor(other).numel() in (1, output.shape[-1]):
                    self._followed[id(result)] = result, scale * other, receiver
            elif name in _PASS_ON and place == 0:
                self._followed[id(result)] = result, scale, receiver
        return result


def _safe_inverse(scale: Tensor) -> Tensor:
    return scale / scale.square().clamp(min=_SMALL_SCALE**2 * scale.square().mean() + 1e-30)
