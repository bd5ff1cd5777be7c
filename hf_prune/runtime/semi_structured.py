"""Running linear layers that were pruned to 2:4 on a GPU's sparse tensor cores."""

from collections import Counter
from collections.abc import Callable
from typing import Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..support.errors import PruningError
from .sparse import SparseLinear
from .stock import GATE_SUFFIX

Model = TypeVar("Model", bound=nn.Module)
#: cuSPARSELt takes matrices whose sides are multiples of this.
_MULTIPLE = 16


class SemiStructuredLinear(nn.Linear):
    """A linear layer that holds only its weight's kept values and their places. Its state dict has the dense weight."""

    def __init__(self, dense: nn.Linear) -> None:
        super().__init__(dense.in_features, dense.out_features, bias=False, device="meta")
        sparse = torch.sparse.to_sparse_semi_structured(dense.weight.detach().contiguous())
        self.weight, self.bias = nn.Parameter(sparse, requires_grad=False), dense.bias
        self.train(dense.training)
        self.register_state_dict_post_hook(_save_dense)

    def forward(self, input: Tensor) -> Tensor:
        output = functional.linear(input.reshape(-1, self.in_features).contiguous(), self.weight, self.bias)
        # The product comes back transposed, which would put attention on its slowest kernel.
        return output.contiguous().view(*input.shape[:-1], self.out_features)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A move or a cast, which can crash on a semi-structured tensor, makes the weight dense again."""
        if _is_sparse(self):
            probe = fn(torch.empty(0, dtype=self.weight.dtype, device=self.weight.device))
            if (probe.dtype, probe.device) == (self.weight.dtype, self.weight.device):
                return self
            self.weight = nn.Parameter(_dense_weight(self), requires_grad=False)
        return super()._apply(fn, recurse)


def _is_sparse(layer: nn.Linear) -> bool:
    return isinstance(layer.weight, torch.sparse.SparseSemiStructuredTensor)


def _dense_weight(layer: nn.Linear) -> Tensor:
    return layer.weight.detach().to_dense().contiguous()


def _save_dense(layer: nn.Linear, state: dict[str, Tensor], prefix: str, _: object) -> None:
    if _is_sparse(layer):
        state[f"{prefix}weight"] = _dense_weight(layer).cpu()


def to_semi_structured(model: Model) -> Model:
    """Convert, in place and for inference, each `nn.Linear` whose weight is 2:4. Return the model.

    Layers with a tied weight, or with a side that is no multiple of 16, stay dense. `save_pretrained` writes what it
    would have written before. See `docs/gpu.md` for where this is faster and where it is slower.
    """
    if any(name.endswith(GATE_SUFFIX) or "lora_" in name for name, _ in model.named_parameters()):
        raise PruningError("The model has pruning gates or peft adapters. Finalize or merge them first.")
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if name and isinstance(layer, nn.Linear) and type(layer) in (nn.Linear, SparseLinear, SemiStructuredLinear)
    }
    names = [
        name
        for name, layer in layers.items()
        if not _is_sparse(layer) and uses[id(layer.weight)] == 1 and _is_two_four(name, layer.weight)
    ]
    if not names and not any(map(_is_sparse, layers.values())):
        raise PruningError(
            f"The model has no nn.Linear with 2:4 zeros and sides that are multiples of {_MULTIPLE}. "
            'Prune it with structure="2:4" first.'
        )
    for name in names:
        _check_runnable(name, layers[name].weight)
    for name in names:  # each dense weight is freed before the next is converted
        model.set_submodule(name, SemiStructuredLinear(layers.pop(name)))
    return model


def _is_two_four(name: str, weight: Tensor) -> bool:
    if weight.is_meta:
        raise PruningError(f"{name} is offloaded. Semi-structured weights need the whole model on GPUs.")
    if any(side % _MULTIPLE for side in weight.shape):
        return False
    return bool(weight.detach().reshape(-1, 4).ne(0).sum(1, dtype=torch.uint8).max() <= 2)


def _check_runnable(name: str, weight: Tensor) -> None:
    if weight.dtype not in (torch.bfloat16, torch.float16):
        raise PruningError(f"{name} is {weight.dtype}. Semi-structured weights must be bfloat16 or float16.")
    if not weight.is_cuda:
        raise PruningError(f"{name} is on {weight.device}. Semi-structured weights run only on a CUDA device.")
    if torch.cuda.get_device_capability(weight.device) < (8, 0) or not torch.backends.cusparselt.is_available():
        raise PruningError("Semi-structured weights need an Ampere or newer GPU, and a torch built with cuSPARSELt.")
