"""A structure: one kind of thing that can be removed. It finds its targets, and takes their items out of a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from torch import Tensor, nn

from ..record.history import Record, read_record
from ..support.errors import PruningError
from ..support.formats import FORMAT_VERSION
from .base import Candidate, Slot, Target
from .stock_config import ConfigChanges, config_changes_for, reconfigure
from .units import UnitTarget


@dataclass
class Cut:
    """What a cut changed that the model's own config does not describe. A checkpoint must note it."""

    #: Tensors with new shapes, and whole-number attributes with new values.
    resized: list[Slot] = field(default_factory=list)
    #: Layers of experts that kept another number of them than the config gives.
    recounted: list[nn.Module] = field(default_factory=list)


class Structure:
    """Subclass this, give it a `name` and a `find`, and register it. The other methods suit any `UnitTarget`."""

    name: ClassVar[str]
    #: A method that can score this other structure can score this one too.
    scored_like: ClassVar[str | None] = None
    #: Whether its items can be taken out of their tensors, rather than only zeroed.
    changes_shapes: ClassVar[bool] = True
    #: Whether `group_size` and `min_units` apply.
    has_groups: ClassVar[bool] = False
    #: Whether its items are whole experts, which `keep_experts` forbids. By default each layer loses as many.
    removes_experts: ClassVar[bool] = False
    #: Whether `flops`, `size` and `speedup` prune it unless the config names its structures.
    in_default_mix: ClassVar[bool] = False
    #: Whether `probe` must pass its targets before they are pruned.
    needs_probe: ClassVar[bool] = False
    #: Why its targets cannot all lose the same share, if they cannot.
    even_refusal: ClassVar[str | None] = None
    #: The oldest format that can hold a record of it.
    format_version: ClassVar[int] = FORMAT_VERSION
    #: A pattern for the names of the config keys that may count its items.
    config_keys: ClassVar[str] = ".*"
    #: Why zeros cannot stand for its removed items, if they cannot.
    mask_refusal: ClassVar[str | None] = None
    #: Whether its items are tokens. They go in a step of their own, before the other structures of a list.
    trims_tokenizer: ClassVar[bool] = False

    def find(self, model: nn.Module) -> Sequence[Candidate]:
        """Every part of this kind, those that are spared by default or refused included. It must not run the model."""
        raise NotImplementedError

    def notes(self, model: nn.Module) -> list[str]:
        """What the report should say about the parts that the defaults leave alone."""
        return []

    def probe(self, model: nn.Module, targets: Sequence[Target], run: Callable[[], Tensor]) -> Mapping[Target, str]:
        """Try the targets on the real model, which `run` calls. Say why each one that cannot be pruned cannot."""
        return {}

    def check_cut(self, model: nn.Module, targets: Sequence[UnitTarget], widths: Mapping[UnitTarget, int]) -> None:
        """Refuse a cut that cannot be made. `widths` is empty if the scores will decide them."""

    def config_changes(self, model: nn.Module, widths: Mapping[UnitTarget, int]) -> ConfigChanges | None:
        """The changes to the model's config that give each target one of these widths, if there are any."""
        shapes = [shape for target, width in widths.items() for shape in target.cut_shapes(width)]
        values = [pair for target, width in widths.items() for pair in target.config_values(width)]
        return config_changes_for(model, shapes, values, self.config_keys)

    def cut(self, model: nn.Module, keeps: Mapping[UnitTarget, Tensor], stock_only: bool) -> Cut:
        """Take out what is not kept. New sizes go into the config if they can, and with `stock_only` they can."""
        changes = None
        if stock_only or not any(target.routed for target in keeps):  # experts run faster in their compact form
            changes = self.config_changes(model, {target: target.widest(keep) for target, keep in keeps.items()})
        if changes is None:
            return Cut([slot for target, keep in keeps.items() for slot in target.compact(model, keep)])
        for target, keep in keeps.items():
            target.narrow(model, keep)
        reconfigure(model, changes)
        return Cut()

    def restore(self, model: nn.Module, targets: Sequence[UnitTarget], record: Record) -> None:
        """Give cut targets their original shapes again, filled with zeros."""
        if any(target.size < target.original_size(record) for target in targets):
            raise PruningError(f"restore_shapes cannot put back what structure={self.name!r} took out.")


STRUCTURES: dict[str, Structure] = {}
_StructureClass = TypeVar("_StructureClass", bound=type[Structure])


def register_structure(structure_class: _StructureClass) -> _StructureClass:
    """Add a structure. Use it as a decorator on the class; `docs/extending.md` has an example."""
    earlier = STRUCTURES.get(structure_class.name)
    if earlier and repr(type(earlier)) != repr(structure_class):  # a notebook's cell may define the same class anew
        raise PruningError(f"{structure_class.name!r} is already registered, with {type(earlier).__name__}.")
    STRUCTURES[structure_class.name] = structure_class()
    return structure_class


_Target = TypeVar("_Target", bound=Target)


def by_structure(targets: Sequence[_Target]) -> dict[Structure, list[_Target]]:
    groups: dict[Structure, list[_Target]] = {}
    for target in targets:
        groups.setdefault(STRUCTURES[target.kind], []).append(target)
    return groups


def recorded_targets(model: nn.Module, step: int | None = None) -> list[Target]:
    """The targets that the model's record names, or those that one step pruned last."""
    record = read_record(model)
    if record is None:
        return []
    kinds = sorted({history.kind for history in record.targets.values()} & STRUCTURES.keys())
    found = (target for kind in kinds for target in STRUCTURES[kind].find(model) if not target.refusal)
    return [
        target
        for target in found
        if isinstance(target, Target) and (history := record.history_of(target.name)) and step in (None, history.step)
    ]
