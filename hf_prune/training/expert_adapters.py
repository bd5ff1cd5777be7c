"""Low-rank adapters on each expert of a fused layer. peft's need one width for all, and build the whole update."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from ..runtime.experts import expert_matrices, looped
from ..runtime.undo import trial
from ..structures.experts import ExpertAtoms
from ..support import internals

_SITES = ("gate_up_proj", "down_proj")


class ExpertAdapters:
    """The update of an expert's [out, in] matrix is `scale * out_factor @ in_factor`, and starts at zero."""

    def __init__(self, layer: ExpertAtoms, rank: int, scale_of: Callable[[Tensor], float]) -> None:
        self.module = layer.module
        self.factors: dict[tuple[str, int], tuple[nn.Parameter, nn.Parameter, float]] = {}
        for key, matrix in self._matrices():
            outputs, inputs = matrix.shape
            in_factor = (2 * torch.rand(rank, inputs) - 1).to(matrix.device) / inputs**0.5
            out_factor = in_factor.new_zeros(outputs, rank)
            self.factors[key] = nn.Parameter(out_factor), nn.Parameter(in_factor), scale_of(matrix)

    def parameters(self) -> list[nn.Parameter]:
        return [factor for out_factor, in_factor, _ in self.factors.values() for factor in (out_factor, in_factor)]

    def _matrices(self) -> Iterator[tuple[tuple[str, int], Tensor]]:
        for site, matrices in zip(_SITES, expert_matrices(self.module), strict=True):
            yield from (((site, expert), matrix) for expert, matrix in enumerate(matrices))

    def attached(self) -> AbstractContextManager[None]:
        def adapt(expert: int, site: str, inputs: Tensor, node: Tensor) -> Tensor:
            if site not in _SITES:
                return node
            out_factor, in_factor, scale = self.factors[site, expert]
            return node + ((inputs.to(in_factor) @ in_factor.T * scale) @ out_factor.T).to(node.dtype)

        return looped(self.module, adapt)

    @torch.no_grad()
    def merge(self, strength: float) -> None:
        for key, matrix in self._matrices():
            out_factor, in_factor, scale = self.factors[key]
            matrix.copy_(torch.addmm(matrix.to(in_factor), out_factor, in_factor, alpha=strength * scale))

    @contextlib.contextmanager
    def as_if_merged(self, strength: float) -> Iterator[None]:
        """Each call merges into a copy of the weights, so that only one layer's copy exists at a time."""
        own = internals.current_forward(self.module)

        def forward(*args: object, **kwargs: object) -> Tensor:
            with trial(self.module):
                for parameter in self.module.parameters():
                    parameter.data = parameter.data.clone()
                self.merge(strength)
                return own(*args, **kwargs)

        with internals.replaced_forward(self.module, forward):
            yield
