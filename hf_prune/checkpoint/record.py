"""The record of how a model was pruned: the `hf_prune` entry of its config."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..config import FORMAT_VERSION, check_format_version
from ..structures.base import Target

KEY = "hf_prune"


def stored_name(model: nn.Module, name: str) -> str:
    """A name as checkpoints give it: without the base model's prefix, so that it holds under any head."""
    prefix = getattr(model, "base_model_prefix", "")
    return name.removeprefix(f"{prefix}.") if hasattr(model, prefix) else name


def read_record(model: Any) -> dict[str, Any] | None:
    record = getattr(model.config if isinstance(model, PreTrainedModel) else model, KEY, None)
    if record is not None:
        check_format_version(record, "This model's pruning record")
    return record


def new_record(model: nn.Module) -> dict[str, Any]:
    """A copy of the model's record or, for an unpruned model, an empty one."""
    return copy.deepcopy(read_record(model)) or {
        "format_version": FORMAT_VERSION,
        "parameters_before": sum(parameter.numel() for parameter in model.parameters()),
        "values_before": sum(tensor.numel() for tensor in stored_tensors(model).values()),
        "configs": [],
        "targets": {},
    }


def write_record(model: Any, record: dict[str, Any]) -> None:
    if isinstance(model, PreTrainedModel):
        own_config(model)
    setattr(model.config if isinstance(model, PreTrainedModel) else model, KEY, record)


def own_config(model: Any) -> None:
    """Give the model a config of its own: other models may have been built from the same object."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(vars(module).get("config")) in copies:
            module.config = copies[id(module.config)]


def original_sizes(model: nn.Module, targets: Iterable[Target]) -> dict[str, int]:
    """The sizes that those of the targets that were pruned before count their sparsity from."""
    rows = (read_record(model) or {}).get("targets", {})
    return {
        # Single weights count from the size that their tensor has after any removal of units.
        target.name: rows[key]["size"] if target.kind == "unit" else target.size
        for target in targets
        if (key := stored_name(model, target.name)) in rows
    }


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The model's state, with shared tensors once."""
    first_names = {id(tensor): name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return {name: t for name, t in model.state_dict(keep_vars=True).items() if first_names[id(t)] == name}
