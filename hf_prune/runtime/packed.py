"""Linear layers and embeddings whose weights stay packed."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..kernels.matmul import cpu_kernels, is_plain, product
from ..kernels.packing import BLOCK, CHUNK, suits_cpu_kernels, unpack

#: Up to this many rows, reading the packed matrix for each beats unpacking it.
_STREAMED_ROWS = 8


class _Weight(Tensor):
    """A layer's weight, unpacked only if it is computed with. T5 reads a weight's dtype in every call."""

    layer: "PackedLayer"
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, layer: "PackedLayer") -> Self:
        shape, like = (len(layer.packed_weight), layer.columns), layer.dtype_marker
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        weight.layer = layer
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        args, kwargs = tree_map_only(cls, lambda weight: weight.layer.unpacked(), (args, kwargs))
        return func(*args, **kwargs or {})


class PackedLayer(nn.Module):
    """`packed_weight` holds rows of `columns` values. `dtype` is that of the weights that it replaces."""

    def __init__(self, packed: nn.Parameter, columns: int, dtype: torch.dtype) -> None:
        super().__init__()
        #: It is cast and loaded as the weight would be, and comes first for code that asks a first parameter's dtype.
        self.dtype_marker = nn.Parameter(packed.new_zeros(1, dtype=dtype), requires_grad=False)
        self.packed_weight, self.columns = packed, columns

    @property
    def weight(self) -> Tensor:
        """For the models that read a layer's weight themselves. Writing to it changes nothing."""
        return self.unpacked() if torch.compiler.is_compiling() else _Weight(self)

    def unpacked(self) -> Tensor:
        return unpack(self.packed_weight, self.columns, self.dtype_marker.dtype)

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
        return output if bias is None else output + bias.to(output.dtype)

    def _suits_streaming(self, x: Tensor) -> bool:
        return (
            0 < x.numel() <= _STREAMED_ROWS * self.columns
            and x.shape[-1] == self.columns
            and self.columns % BLOCK == 0
            and (x.is_cpu and is_plain(x) and x.itemsize <= torch.float32.itemsize)
            and not ((torch.is_grad_enabled() and x.requires_grad) or torch.is_autocast_enabled("cpu"))
        )


class PackedEmbedding(PackedLayer):
    def __init__(self, packed: nn.Parameter, columns: int, dtype: torch.dtype, original: nn.Embedding) -> None:
        super().__init__(packed, columns, dtype)
        self.num_embeddings, self.embedding_dim, self.padding_idx = len(packed), columns, original.padding_idx
        self.embed_scale = embedding_scale(original)

    def forward(self, input: Tensor) -> Tensor:
        rows = unpack(self.packed_weight.index_select(0, input.flatten()), self.columns, self.dtype_marker.dtype)
        if self.embed_scale != 1:
            rows = rows * rows.new_tensor(self.embed_scale)
        return rows.reshape(*input.shape, self.columns)


def embedding_scale(embedding: nn.Embedding) -> float | None:
    """The factor on its rows, which in Gemma and BART is not 1. None if its forward may do more than that."""
    if embedding.max_norm is not None:
        return None
    if type(embedding).__name__.endswith("ScaledWordEmbedding"):
        scales = (vars(embedding).get(name) for name in ("scalar_embed_scale", "embed_scale"))
        return next((scale for scale in scales if isinstance(scale, int | float)), None)
    return 1 if type(embedding) is nn.Embedding else None
