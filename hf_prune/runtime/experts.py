"""A layer of experts whose widths differ, and access to stock layers in the same terms."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from .. import internals
from .dispatch import choose_kernel
from .expert_loop import ExpertObserver, run_experts

#: Ends the name of a parameter that holds the gates of another, during training.
GATE_SUFFIX = "_pruning_gate"
_STOCK_FLAGS = {
    "has_gate": True,
    "has_bias": False,
    "is_transposed": False,
    "is_concatenated": True,
    "has_post_expert_norm": False,
}


class CompactExperts(nn.Module):
    """Experts packed end to end, a row for each atom.

    `gate_up_proj`, [2 x atoms, hidden], holds each expert's gate rows and then its up rows.
    `down_proj`, [atoms, hidden], holds the columns of each expert's down projection as rows.
    """

    def __init__(self, gate_up: Tensor, down: Tensor, widths: Sequence[int], gate: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(gate_up)
        self.down_proj = nn.Parameter(down)
        self.widths = tuple(widths)
        self.num_experts = len(self.widths)
        self.gate = gate
        #: Expert `e` has the atoms from `starts[e]` to `starts[e + 1]`.
        self.starts = np.cumsum((0, *self.widths))

    def extra_repr(self) -> str:
        return f"experts={self.num_experts}, widths={min(self.widths)}..{max(self.widths)}, atoms={sum(self.widths)}"

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        kernel = choose_kernel(self, hidden_states, top_k_index) or loop_forward
        return kernel(self, hidden_states, top_k_index, top_k_weights)


def is_experts(module: nn.Module) -> bool:
    """Whether the module is a layer of fused experts, stock or compact."""
    return isinstance(module, CompactExperts) or all(hasattr(module, flag) for flag in ("has_gate", "is_transposed"))


def unsupported_layout(module: Any) -> str | None:
    """Say how a layer of fused experts departs from the default layout, if it does."""
    for flag, default in _STOCK_FLAGS.items():
        if getattr(module, flag, default) != default:
            return f"its experts have {flag}={not default}, and only the default fused layout is supported"
    names = {name for name, _ in module.named_parameters(recurse=False) if not name.endswith(GATE_SUFFIX)}
    if names != {"gate_up_proj", "down_proj"}:
        return f"its experts hold {sorted(names)}, not just gate_up_proj and down_proj"
    return None


def _split_experts(module: Any) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """View the layer's weights as one [2 x width, hidden] and one [width, hidden] matrix for each expert."""
    gate_up, down = module.gate_up_proj, module.down_proj
    if isinstance(module, CompactExperts):
        return gate_up.split([2 * width for width in module.widths]), down.split(list(module.widths))
    return gate_up.unbind(), down.mT.unbind()


def gate_of(module: nn.Module) -> Callable[[Tensor], Tensor]:
    return module.gate if isinstance(module, CompactExperts) else internals.gate_function(module)


def loop_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    observe: ExpertObserver | None = None,
) -> Tensor:
    """Run a stock or compact layer of experts by the reference forward."""
    gate_up, down = _split_experts(module)
    return run_experts(hidden_states, top_k_index, top_k_weights, gate_up, down, gate_of(module), observe)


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
