"""Sparse tensors on disk: the values that are not zero, and one bit for each position."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter

from ..support.errors import PruningError

SUFFIX = "_bitmask"


def pack(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values in row-major order, and the bits, the first position in the lowest bit."""
    flat = tensor.detach().cpu().flatten()
    present = flat.ne(0).numpy()
    values = _as_integers(flat).numpy()[np.flatnonzero(present)]
    return torch.from_numpy(values).view(flat.dtype), torch.from_numpy(np.packbits(present, bitorder="little"))


def unpack(values: Tensor, bits: Tensor, shape: Sequence[int]) -> Tensor:
    size = math.prod(shape)
    positions = np.flatnonzero(np.unpackbits(bits.cpu().numpy(), bitorder="little").view(bool)[:size])
    if len(bits) != -(-size // 8) or (len(positions),) != values.shape:
        raise PruningError(
            f"A bitmask disagrees with its {list(values.shape)} values, or with the shape {list(shape)}."
        )
    dense = torch.zeros(size, dtype=values.dtype)
    _as_integers(dense).numpy()[positions] = _as_integers(values.cpu()).numpy()
    return dense.view(*shape).to(values.device)


def packed_bytes(size: int, values: int, itemsize: int) -> int:
    return values * itemsize + -(-size // 8)


def _as_integers(tensor: Tensor) -> Tensor:
    """The same bits in a dtype that numpy has."""
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


class _Unpack(ConversionOps):
    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = shape

    def convert(
        self,
        input_dict: Mapping[str, list[Tensor]],
        source_patterns: list[str],
        target_patterns: list[str],
        **_: object,
    ) -> dict[str, list[Tensor]]:
        """A quantizer that runs next has had the bits cast to floats, and expects a list."""
        [bits], [values] = (input_dict[pattern] for pattern in source_patterns)
        return {target_patterns[0]: [unpack(values, bits.byte(), self.shape)]}

    @property
    def reverse_op(self) -> ConversionOps:
        return _Pack()


class _Pack(ConversionOps):
    def convert(
        self,
        input_dict: Mapping[str, list[Tensor]],
        source_patterns: list[str],
        target_patterns: list[str],
        **_: object,
    ) -> dict[str, Tensor]:
        [tensor] = input_dict[source_patterns[0]]
        return dict(zip(target_patterns, reversed(pack(tensor)), strict=True))


def converter(name: str, shape: Sequence[int], base_model_prefix: str) -> WeightConverter:
    """The conversion between one dense tensor and its two stored ones, in both directions."""
    # The longer name is first, because the other pattern matches it too.
    conversion = WeightConverter([f"^{name}{SUFFIX}", f"^{name}"], f"^{name}", [_Unpack(shape)])
    conversion.scope_prefix, conversion.base_model_prefix = "", base_model_prefix
    return conversion
