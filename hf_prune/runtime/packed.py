"""Linear layers and embeddings whose weights stay packed."""

import torch
from torch import Tensor, nn

from ..kernels.matmul import cpu_kernels, is_plain, product
from ..kernels.packing import BLOCK, CHUNK, suits_cpu_kernels, unpack

#: Up to this many rows, reading the packed matrix for each beats unpacking it.
_STREAMED_ROWS = 8


class PackedLayer(nn.Module):
    """`packed_weight` holds rows of `columns` values. `dtype` is that of the weights that it replaces."""

    packed_weight: nn.Parameter
    like: Tensor

    def __init__(self, packed: nn.Parameter, columns: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.packed_weight, self.columns = packed, columns
        self.register_buffer("like", packed.new_empty(0, dtype=dtype), persistent=False)  # it follows `to(dtype)`

    @property
    def weight(self) -> Tensor:
        """An unpacked copy, for the models that read a layer's weight or its dtype themselves."""
        return unpack(self.packed_weight, self.columns, self.like.dtype)

    def extra_repr(self) -> str:
        return f"{len(self.packed_weight)} x {self.columns}, {8 * self.packed_weight.shape[-1] / BLOCK:g} bits"


class PackedLinear(PackedLayer):
    def __init__(self, packed: nn.Parameter, columns: int, dtype: torch.dtype, bias: nn.Parameter | None) -> None:
        super().__init__(packed, columns, dtype)
        self.register_parameter("bias", bias)
        self.in_features, self.out_features = columns, len(packed)

    def forward(self, input: Tensor) -> Tensor:
        packed, bias = self.packed_weight, self.bias
        if self._suits_streaming(input) and suits_cpu_kernels(packed):
            output = cpu_kernels("cpu_packed").multiply(input, packed)
        else:
            rows = input.flatten(0, -2) if input.ndim > 1 else input[None]
            parts = packed.split(max(CHUNK // self.columns, 1)) if packed.is_cpu else [packed]
            outputs = [product(rows, unpack(part, self.columns, input.dtype).T) for part in parts]
            output = (torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]).view(
                *input.shape[:-1], len(packed)
            )
        return output if bias is None else output + bias

    def _suits_streaming(self, x: Tensor) -> bool:
        return (
            0 < x.numel() <= _STREAMED_ROWS * self.columns
            and x.shape[-1] == self.columns
            and self.columns % BLOCK == 0
            and (x.is_cpu and is_plain(x) and x.itemsize <= torch.float32.itemsize)
            and not (torch.is_grad_enabled() and x.requires_grad)
        )


class PackedEmbedding(PackedLayer):
    def __init__(self, packed: nn.Parameter, columns: int, dtype: torch.dtype, padding_idx: int | None) -> None:
        super().__init__(packed, columns, dtype)
        self.num_embeddings, self.embedding_dim, self.padding_idx = len(packed), columns, padding_idx

    def forward(self, input: Tensor) -> Tensor:
        rows = self.packed_weight.index_select(0, input.flatten())
        return unpack(rows, self.columns, self.like.dtype).reshape(*input.shape, self.columns)
