"""Telling the parts of a model apart: library code, heads, routers, shared experts, and experts of unknown layout."""

import collections
import re
from collections.abc import Callable, Iterator, Mapping

from torch import nn
from transformers import PreTrainedModel

from ..runtime.experts import is_experts
from . import layers
from .base import Candidate

SHARED_EXPERTS = re.compile(r"shared_(expert|mlp)")
#: A model's modules by name, as `layers.walk` gives them.
Modules = Mapping[str, nn.Module]


def lineage(name: str) -> list[str]:
    """The name and those of its ancestors, the root left out."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def shared_parameters(model: nn.Module) -> set[int]:
    counts = collections.Counter(id(tensor) for _, tensor in model.named_parameters(remove_duplicate=False))
    return {key for key, count in counts.items() if count > 1}


def is_library_code(name: str, modules: Modules) -> bool:
    """Whether the module, or one around it, is a transformers model or comes from one."""
    return any(
        type(modules[parent]).__module__.startswith(("transformers.", "transformers_modules."))
        for parent in ("", *lineage(name))
    )


def is_spared(model: nn.Module, name: str, modules: Modules, has_experts: bool = False) -> bool:
    """Whether the module belongs to an embedding, a head, a router or a shared expert."""
    prefix, top = getattr(model, "base_model_prefix", ""), name.partition(".")[0]
    in_head = top != prefix if hasattr(model, prefix) else top == "classifier" and isinstance(model, PreTrainedModel)
    steps = (path.rpartition(".") for path in lineage(name))
    in_router = any("gate" in child and hasattr(modules[parent], "experts") for parent, _, child in steps)
    is_shared = has_experts and SHARED_EXPERTS.search(name)
    return bool(in_head or in_router or is_shared or "embed" in name or "router" in name)


def holds_own_experts(module: nn.Module) -> bool:
    known = is_experts(module) or any(isinstance(child, layers.LAYERS) for child in module.modules())
    return "expert" in type(module).__name__.lower() and not known and bool(list(module.parameters(recurse=False)))


def unknown_experts(modules: Modules, is_unknown: Callable[[str], bool]) -> Iterator[Candidate]:
    """Experts in a layout of their own must be refused, for skipping them would leave most of the model alone."""
    for name, module in modules.items():
        if is_unknown(name) and not any(is_experts(modules[outer]) for outer in lineage(name)):
            refusal = f"{type(module).__name__} holds experts in a layout of its own"
            yield Candidate(name, [name], default=not SHARED_EXPERTS.search(name), refusal=refusal)
