"""The record of how a model was pruned: the `hf_prune` entry of its config. `docs/checkpoints.md` lists its keys."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..runtime.stock import GATE_SUFFIX
from ..runtime.undo import own_config
from ..support.errors import PruningError
from ..support.formats import FORMAT_VERSION, check_format_version

KEY = "hf_prune"
#: A pruned model's tags on the Hub.
TAGS = (KEY, "pruned")
#: Starts the names of the tensors that a schedule keeps in checkpoints during training.
SCHEDULE_PREFIX = "hf_prune_schedule."
JsonObject: TypeAlias = dict[str, Any]


@dataclass
class TargetHistory:
    #: The name of its structure.
    kind: str
    #: Its size before any pruning.
    size: int
    #: The latest step that pruned it.
    step: int
    #: For routed experts, the share of their work per token that is left.
    active_share: float | None = None
    #: Where structures were mixed, the parameters of one unit.
    unit_parameters: float | None = None


@dataclass(kw_only=True)
class Record:
    """Each call of `apply_pruning` is a step. Names leave out the base model's prefix, to hold under any head."""

    format_version: int = FORMAT_VERSION
    parameters_before: int
    values_before: int
    configs: list[JsonObject] = field(default_factory=list)
    targets: dict[str, TargetHistory] = field(default_factory=dict)
    #: For each layer of routed experts, its original numbers of experts and of atoms.
    experts: dict[str, list[int]] = field(default_factory=dict)
    base_model: str | None = None
    base_fingerprint: str | None = None
    calibration: list[JsonObject] = field(default_factory=list)
    healing: list[JsonObject] = field(default_factory=list)
    #: Whether training has yet to finish the last step.
    pending: bool = False
    rounds: list[JsonObject] = field(default_factory=list)
    gate_histogram: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: The FLOPs of a mean calibration sample in the original model and now, if every cut so far counted them.
    flops: list[float] = field(default_factory=list)
    #: After `quantize`: its "precision", and the "report" from just before, for packed weights cannot be counted.
    quantization: JsonObject = field(default_factory=dict)
    #: That of the model in memory. It is not saved.
    prefix: str = ""

    @property
    def flops_share(self) -> float:
        return self.flops[1] / self.flops[0] if self.flops else 1

    def key(self, name: str) -> str:
        return name.removeprefix(self.prefix)

    def history_of(self, target_name: str) -> TargetHistory | None:
        return self.targets.get(self.key(target_name))

    def original_experts(self, name: str, widths: Sequence[int]) -> tuple[int, int]:
        """The numbers of experts and of units that a layer of these widths had before any pruning."""
        if self.key(name) in self.experts:
            experts, units = self.experts[self.key(name)]
            return experts, units
        # Dense layers have no entry. Format 1 may lack one too, and could not remove whole experts.
        history = self.history_of(name)
        return len(widths), history.size if history else sum(widths)

    def add_notes(self, *notes: str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    def to_dict(self) -> JsonObject:
        """What is empty is left out, but for the keys that every release expects."""
        values = dataclasses.asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})
        del values["prefix"]
        return {key: value for key, value in values.items() if value or key in ("configs", "targets", "notes")}


def _prefix(model: nn.Module) -> str:
    name = getattr(model, "base_model_prefix", "")
    return f"{name}." if hasattr(model, name) else ""


def stored_name(model: nn.Module, name: str) -> str:
    """A name as checkpoints give it: without the base model's prefix."""
    return name.removeprefix(_prefix(model))


def read_record(model: nn.Module) -> Record | None:
    """A copy of the model's record, or None if it has not been pruned."""
    return record_of_config(model.config if isinstance(model, PreTrainedModel) else model, _prefix(model))


def record_of_config(config: object, prefix: str = "") -> Record | None:
    """Every format that has been released only adds keys, so the fields' defaults complete an older record."""
    if (saved := getattr(config, KEY, None)) is None:
        return None
    check_format_version(saved, "This model's pruning record")
    try:
        targets = {name: TargetHistory(**history) for name, history in saved["targets"].items()}
        return Record(**copy.deepcopy({**saved, "targets": targets}), prefix=prefix)
    except (KeyError, TypeError, AttributeError) as error:
        raise PruningError(f"The {KEY!r} entry of this model's config is damaged: {error}") from error


def new_record(model: nn.Module) -> Record:
    """The model's record or, for an unpruned model, an empty one."""
    return read_record(model) or Record(
        parameters_before=sum(parameter.numel() for parameter in model.parameters()),
        values_before=sum(tensor.numel() for tensor in stored_tensors(model).values()),
        prefix=_prefix(model),
    )


def write_record(model: nn.Module, record: Record) -> None:
    if isinstance(model, PreTrainedModel):
        own_config(model)
        model.model_tags = list(dict.fromkeys([*(model.model_tags or ()), *TAGS]))
    setattr(model.config if isinstance(model, PreTrainedModel) else model, KEY, record.to_dict())


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The model's state, with shared tensors once, and without what only training needs."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and not name.endswith(GATE_SUFFIX) and not name.startswith(SCHEDULE_PREFIX):
            first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())
