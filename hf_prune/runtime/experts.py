"""A layer of experts whose widths differ, and access to stock layers in the same terms."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..kernels.dispatch import choose_kernel
from ..kernels.packing import is_packed, unpack
from ..support import internals
from . import stock
from .expert_loop import ExpertObserver, ExpertParts, PostNorm, run_experts
from .routes import ChildRouting, routes_of_scaled_rows


class CompactExperts(nn.Module):
    """Experts packed end to end, a row for each atom.

    `gate_up_proj`, [2 x atoms, hidden], holds each expert's gate rows and then its up rows, and `gate` maps
    [tokens, 2 x width] in that order to activations. If not `has_gate`, it has only the up rows.
    `down_proj`, [atoms, hidden], holds the columns of each expert's down projection as rows.
    `gate_up_proj_bias` is None or a value for each row, and `down_proj_bias` None or [experts, hidden].
    In a quantized model both matrices are packed: see `kernels/packing.py`.
    `post_norm(outputs, expert_ids)`, if not None, acts on each expert's output before the router's weight does.
    """

    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        widths: Sequence[int],
        gate: stock.Activation,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        post_norm: PostNorm | None = None,
    ) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(gate_up)
        self.down_proj = nn.Parameter(down)
        self.gate_up_proj_bias = None if gate_up_bias is None else nn.Parameter(gate_up_bias)
        self.down_proj_bias = None if down_bias is None else nn.Parameter(down_bias)
        self.widths = tuple(widths)
        self.num_experts = len(self.widths)
        self.has_gate = len(gate_up) > len(down)
        self.gate, self.post_norm = gate, post_norm
        #: Expert `e` has the atoms from `starts[e]` to `starts[e + 1]`.
        self.starts = np.cumsum((0, *self.widths))
        self.child_routing: ChildRouting | None = None
        #: The layout of the stock experts that these replace.
        self.origin = stock.Flags()
        #: Whether `gate` is known to be `silu(gate) * up`, which a kernel can apply itself.
        self.is_swiglu = False
        self._probed_gate: tuple[stock.Activation, ...] = ()  # in a tuple, or a module would become a child

    def probe_gate(self) -> None:
        """Set `is_swiglu`, unless that has been done for this `gate`."""
        if self._probed_gate != (self.gate,):
            self._probed_gate, self.is_swiglu = (self.gate,), self.has_gate and stock.is_swiglu(self.gate)

    def extra_repr(self) -> str:
        return f"experts={self.num_experts}, widths={min(self.widths)}..{max(self.widths)}, atoms={sum(self.widths)}"

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        index, weights, limits = _routes(self, hidden_states, top_k_index, top_k_weights)
        if kernel := choose_kernel(self, hidden_states, index):
            return kernel(self, hidden_states, index, weights, limits)
        return run_experts(hidden_states, index, weights, _parts(self, hidden_states), limits=limits)


def is_experts(module: nn.Module) -> bool:
    """Whether the module is a layer of fused experts, stock or compact."""
    return isinstance(module, CompactExperts) or stock.is_stock(module)


def unsupported_layout(module: nn.Module) -> str | None:
    """Say why the reference forward cannot run a layer of fused experts at any width, if it cannot."""
    return None if isinstance(module, CompactExperts) else stock.stock_problem(module)


def _routes(
    module: Any, hidden: Tensor, index: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    if index is None or weights is None:
        return *routes_of_scaled_rows(hidden, module.num_experts), None
    child_routing = getattr(module, "child_routing", None)
    return child_routing(module.widths, index, weights) if child_routing else (index, weights, None)


class _Unpacked(Sequence[Tensor]):
    """Packed matrices, each of which is unpacked when it is asked for, into rows like those of `hidden`."""

    def __init__(self, matrices: Sequence[Tensor], hidden: Tensor) -> None:
        self.matrices, self.columns, self.dtype = matrices, hidden.shape[-1], hidden.dtype

    def __len__(self) -> int:
        return len(self.matrices)

    def __getitem__(self, index: int) -> Tensor:  # type: ignore[override]
        return unpack(self.matrices[index], self.columns, self.dtype)


def _each_experts(matrix: Tensor, rows: list[int], hidden: Tensor) -> Sequence[Tensor]:
    return _Unpacked(matrix.split(rows), hidden) if is_packed(matrix) else matrix.split(rows)


def _parts(module: Any, hidden: Tensor) -> ExpertParts:
    if isinstance(module, CompactExperts):
        rows, bias = [(1 + module.has_gate) * width for width in module.widths], module.gate_up_proj_bias
        return ExpertParts(
            _each_experts(module.gate_up_proj, rows, hidden),
            _each_experts(module.down_proj, list(module.widths), hidden),
            module.gate,
            None if bias is None else bias.split(rows),
            None if module.down_proj_bias is None else module.down_proj_bias.unbind(),
            module.post_norm,
        )
    flags = stock.flags_of(module)
    gate_up, down, *biases = (getattr(module, name) for name in flags.parameter_names)
    return ExpertParts(
        flags.matrices(gate_up).unbind(),
        flags.matrices(down).mT.unbind(),
        stock.own_gate(module),
        biases[0].unbind() if biases else None,
        biases[1].unbind() if biases else None,
        internals.post_norm_function(module) if flags.has_post_expert_norm else None,
    )


def expert_matrices(module: nn.Module) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Views of each expert's gate and up projection, and of its down projection, as [out, in]. None may be packed."""
    parts = _parts(module, torch.empty(0))
    return parts.gate_up, [rows.T for rows in parts.down]


def loop_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor | None = None,
    top_k_weights: Tensor | None = None,
    observe: ExpertObserver | None = None,
) -> Tensor:
    """Run a stock or compact layer of experts by the reference forward."""
    index, weights, limits = _routes(module, hidden_states, top_k_index, top_k_weights)
    return run_experts(hidden_states, index, weights, _parts(module, hidden_states), observe, limits)


@contextlib.contextmanager
def looped(module: nn.Module, observe: ExpertObserver | None = None) -> Iterator[None]:
    """Within this context the layer runs by the reference forward, and calls `observe`. Contexts nest."""
    outer = getattr(internals.current_forward(module), "keywords", {}).get("observe")

    def both(expert: int, site: str, inputs: Tensor, node: Tensor) -> Tensor:
        for observer in filter(None, (outer, observe)):
            node = observer(expert, site, inputs, node)
        return node

    with internals.replaced_forward(module, functools.partial(loop_forward, module, observe=both)):
        yield
