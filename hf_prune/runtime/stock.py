"""How a stock layer of fused experts holds its weights, read from the flags that transformers gives it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..support import internals

#: Ends the name of a parameter that holds the gates of another, during training.
GATE_SUFFIX = "_pruning_gate"
Activation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Flags:
    """The defaults are the layout of most families: [experts, 2 x width, hidden] and [experts, hidden, width]."""

    has_gate: bool = True
    has_bias: bool = False
    is_transposed: bool = False
    is_concatenated: bool = True
    has_post_expert_norm: bool = False

    @property
    def up_name(self) -> str:
        return "gate_up_proj" if self.has_gate else "up_proj"

    @property
    def parameter_names(self) -> list[str]:
        weights = [self.up_name, "down_proj"]
        return weights + [f"{name}_bias" for name in weights if self.has_bias]

    def matrices(self, tensor: Tensor) -> Tensor:
        """View a weight as [experts, out, in], or the other way round."""
        return tensor.mT if self.is_transposed else tensor


def is_llama4(module: nn.Module) -> bool:
    """Llama 4's experts have no flags, and take every token for every expert, scaled by its router weight."""
    return type(module).__name__ == "Llama4TextExperts"


def is_stock(module: nn.Module) -> bool:
    return is_llama4(module) or (hasattr(module, "has_gate") and hasattr(module, "is_transposed"))


def flags_of(module: nn.Module) -> Flags:
    if is_llama4(module):
        return Flags(is_transposed=True)
    return Flags(**{name: getattr(module, name, default) for name, default in vars(Flags()).items()})


@dataclass
class _Gated:
    activation: Activation

    def __call__(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.activation(gate) * up


@dataclass
class _Interleaving:
    gate: Activation

    def __call__(self, gate_up: Tensor) -> Tensor:
        return self.gate(torch.stack(gate_up.chunk(2, dim=-1), dim=-1).flatten(-2))


def own_gate(module: Any) -> Activation:
    """The map from the first product, in the module's own order, to the activations."""
    if is_llama4(module):
        return _Gated(internals.plain_activation(module.act_fn))
    return internals.gate_function(module) if module.has_gate else internals.plain_activation(module.act_fn)


def concatenated_gate(module: nn.Module) -> Activation:
    """The same map for `[gate; up]`."""
    flags = flags_of(module)
    return _Interleaving(own_gate(module)) if flags.has_gate and not flags.is_concatenated else own_gate(module)


def is_swiglu(gate: Activation) -> bool:
    """Whether the callable gives exactly `silu(gate) * up`, on values that reach past any clamp."""
    sizes = torch.logspace(-4, 9, 40, dtype=torch.float32, device="cpu")
    values = torch.cat([-sizes, sizes])
    probe = torch.cartesian_prod(values, values)
    try:
        return torch.equal(gate(probe.clone()), nn.functional.silu(probe[:, :1]) * probe[:, 1:])
    except RuntimeError:  # it has tensors of its own on the GPU
        return False


def stock_problem(module: Any) -> str | None:
    """Say what the flags of a layer of fused experts leave unexplained, if anything."""
    flags = flags_of(module)
    held = dict(module.named_parameters(recurse=False))
    names = sorted(name for name in held if not name.endswith(GATE_SUFFIX))
    if names != sorted(flags.parameter_names) or module.down_proj.ndim != 3:
        return (
            f"its experts hold {names}, not the plain tensors {flags.parameter_names}. If they are quantized, load "
            "them dequantized, prune, and quantize again"
        )
    hidden, width = flags.matrices(module.down_proj).shape[1:]
    for name, child in module.named_children():
        sizes = {tensor.shape[-1] for tensor in child.state_dict().values() if tensor.ndim}
        if child.state_dict() and not (flags.has_post_expert_norm and sizes <= {hidden}):
            return f"{name} ({type(child).__name__}) has weights that may span the atoms"
    device = "cpu" if module.down_proj.is_meta else module.down_proj.device
    probe = torch.arange(4.0 * (1 + flags.has_gate) * width, device=device).sin().view(4, -1, width)
    if width > 1 and not _acts_on_each_atom(concatenated_gate(module), probe):
        return "its activation, or a norm in it, spans the atoms"
    return None


def _acts_on_each_atom(gate: Activation, x: Tensor) -> bool:
    """Whether the odd atoms have the same activations with the others as without them."""
    try:
        return torch.allclose(gate(x.flatten(1))[:, 1::2], gate(x[..., 1::2].flatten(1)), atol=1e-3)
    except RuntimeError:  # it holds something of the full width
        return False
