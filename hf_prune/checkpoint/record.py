"""The record of how a model was pruned: the `hf_prune` entry of its config."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..runtime.stock import GATE_SUFFIX
from ..runtime.zeros import zero_keepers
from ..structures.base import Target
from ..structures.candidates import candidates
from ..support import internals
from ..support.errors import PruningError
from ..support.formats import FORMAT_VERSION, check_format_version
from ..support.state import Field

KEY = "hf_prune"
#: A pruned model's tags on the Hub.
TAGS = (KEY, "pruned")
#: Starts the names of the tensors that a schedule keeps in checkpoints during training.
SCHEDULE_PREFIX = "hf_prune_schedule."
RESUMED_AFTER_FINISH = (
    "This checkpoint is from the middle of pruning, and this model's pruning is finished. To resume, load the "
    "checkpoint with from_pretrained, and give that model to a new Trainer."
)
_WATCHED = Field[bool]("watches_loading")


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
        model.model_tags = list(dict.fromkeys([*(model.model_tags or ()), *TAGS]))
    watch_state_loading(model)
    setattr(model.config if isinstance(model, PreTrainedModel) else model, KEY, record)


def watch_state_loading(model: nn.Module) -> None:
    """Make `load_state_dict` read what `save_pretrained` writes. Trainer's resume counts on it, and only warns."""
    if not _WATCHED.get(model):
        _WATCHED.set(model, True)
        model.register_load_state_dict_pre_hook(_before_loading)


def _before_loading(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    unfinished = any(SCHEDULE_PREFIX in key or key.endswith(GATE_SUFFIX) for key in state if key.startswith(prefix))
    if unfinished and not (read_record(model) or {}).get("pending"):
        raise PruningError(RESUMED_AFTER_FINISH)
    if isinstance(model, PreTrainedModel) and not prefix:
        internals.to_model_names(model, state)
    for keeper in zero_keepers(model):
        keeper.forget()


def recorded_targets(model: nn.Module) -> list[tuple[Target, dict[str, Any]]]:
    """The targets that the record names, each with its entry."""
    rows = (read_record(model) or {}).get("targets", {})
    return [
        (target, rows[key])
        for kind in sorted({row["kind"] for row in rows.values()})
        for target in candidates(model, kind)
        if (key := stored_name(model, target.name)) in rows and not target.refusal
    ]


def own_config(model: Any) -> None:
    """Give the model a config of its own: other models may have been built from the same object."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(vars(module).get("config")) in copies:
            module.config = copies[id(module.config)]


def original_experts(model: nn.Module, layer: Any) -> tuple[int, int]:
    """The numbers of experts and of atoms that a layer of routed experts had before any pruning."""
    record, key = read_record(model) or {}, stored_name(model, layer.name)
    if key in record.get("experts", {}):
        return tuple(record["experts"][key])
    return len(layer.widths), record.get("targets", {}).get(key, {}).get("size", layer.size)


def original_sizes(model: nn.Module, targets: Iterable[Any]) -> dict[str, int]:
    """The sizes that those of the targets that were pruned before count their sparsity from."""
    rows, sizes = (read_record(model) or {}).get("targets", {}), {}
    for target in targets:
        row = rows.get(stored_name(model, target.name))
        if target.kind == "expert":
            size = original_experts(model, target.atoms)[0]
        elif target.kind == "weight":  # these count from the size that their tensor has after any removal of units
            size = target.size
        elif target.routed:
            size = original_experts(model, target)[1]
        else:
            size = row["size"] if row else target.size
        if row or size != target.size:
            sizes[target.name] = size
    return sizes


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The model's state, with shared tensors once, and without what only training needs."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and not name.endswith(GATE_SUFFIX) and not name.startswith(SCHEDULE_PREFIX):
            first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())
