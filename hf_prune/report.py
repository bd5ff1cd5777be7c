"""What pruning did to a model, counted from its tensors as they are now."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from .config.amounts import describe_amount
from .layouts import layout_for
from .layouts.bitmask import packed_bytes
from .layouts.stored import check_not_quantized, stored_shapes
from .record.history import JsonObject, Record, new_record, stored_name, stored_tensors
from .runtime.lora import without_adapters
from .structures.base import Target
from .structures.routed import idle_parameters
from .structures.structure import by_structure, recorded_targets
from .structures.units import UnitTarget
from .structures.vocabulary import trimmed_embeddings
from .support.errors import PruningError
from .support.sentence import unwrapped
from .support.tables import format_bytes, format_flops, format_table
from .support.trimmed import VOCABULARY, trimmed_size

_PENDING = "Pruning is not finished. Train with PruningCallback, or call finalize_pruning."


@dataclass
class LayerRow:
    name: str
    #: The name of its structure: what `size` and `kept` count.
    kind: str
    size: int
    kept: int
    sparsity: float
    #: The units that each expert kept. A dense layer is one expert.
    widths: list[int] | None

    @property
    def items(self) -> str:
        return "tokens" if self.kind == VOCABULARY else f"{self.kind}s"


@dataclass
class PruningReport:
    """Parameters and bytes are those stored, with shared tensors once. `print` it for a table."""

    method: str | None
    structure: str | list[str] | None
    layout: str | None
    #: What the latest step asked for, in words.
    request: str
    requested_sparsity: float | None
    #: The share of the targets' weights, units or experts that is gone.
    sparsity: float
    #: The share of all the model's parameters that is gone or zeroed.
    model_sparsity: float
    parameters_before: int
    parameters_after: int
    #: Zeros in the pruned tensors.
    zeros: int
    bytes_before: int
    bytes_after: int
    #: Parameters that one token is multiplied by or looks up from, under the routing seen in calibration.
    active_parameters_before: int
    active_parameters_after: int
    #: Of one forward pass over a mean calibration sample, if there was data to count them on.
    flops_before: float | None
    flops_after: float | None
    layers: list[LayerRow]
    #: The result of each round of IMP.
    rounds: list[JsonObject]
    notes: list[str]
    #: The size of the vocabulary, if it was trimmed.
    tokens_before: int | None = None
    tokens_after: int | None = None

    def to_dict(self) -> JsonObject:
        return dataclasses.asdict(self)

    def summary(self) -> str:
        """The table without its per-layer rows."""
        pairs: dict[str, tuple[float, float, Callable[[float], str]]] = {
            "parameters": (self.parameters_before, self.parameters_after, "{:,}".format),
            "active per token": (self.active_parameters_before, self.active_parameters_after, "{:,}".format),
            "bytes": (self.bytes_before, self.bytes_after, format_bytes),
        }
        if self.active_parameters_before == self.parameters_before:  # it has no experts
            del pairs["active per token"]
        if self.tokens_before and self.tokens_after:
            pairs["tokens in the vocabulary"] = (self.tokens_before, self.tokens_after, "{:,}".format)
        if self.flops_before and self.flops_after is not None:
            pairs["FLOPs per sample"] = (self.flops_before, self.flops_after, format_flops)
        rows = [[name, show(old), show(new), f"{new / old - 1:+.1%}"] for name, (old, new, show) in pairs.items()]
        heading = (
            f"{self.method}, structure {self.structure}, layout {self.layout}\n"
            f"{self.request} requested; {self.sparsity:.1%} of the targets and "
            f"{self.model_sparsity:.1%} of the whole model achieved; {self.zeros:,} zeros"
        )
        table = format_table(["", "before", "after", "change"], rows)
        return "\n\n".join([*([heading] if self.method else []), table, *self.notes])

    def __str__(self) -> str:
        rows = [
            [row.name, f"{row.size:,} {row.items}", f"{row.kept:,}", f"{row.sparsity:.1%}", _span(row.widths)]
            for row in self.layers
        ]
        table = format_table(["target", "size", "kept", "sparsity", "widths"], rows)
        return f"{table}\n\n{self.summary()}" if rows else self.summary()


def _span(widths: list[int] | None) -> str:
    return "" if not widths else "..".join(map(str, sorted({min(widths), max(widths)})))


def pruning_report(model: nn.Module) -> PruningReport:
    """Count what is left of a pruned model. A peft model is counted without its adapters."""
    model = without_adapters(unwrapped(model))
    if quantization := new_record(model).quantization:
        return _quantized_report(model, quantization["precision"], quantization["report"])
    check_not_quantized(model, "Counting what was pruned")
    record, targets = new_record(model), recorded_targets(model)
    config = record.configs[-1] if record.configs else {}
    pruned = {id(slot.tensor): slot.tensor for target in targets for slot in target.slots()}
    if any(tensor.is_meta for tensor in pruned.values()):
        raise PruningError(
            "A report counts zeros, and these weights are offloaded. load_on_disk can read such a model."
        )
    rows = {target: _row(target, record) for target in targets}
    latest = {t: row for t, row in rows.items() if record.targets[record.key(t.name)].step == len(record.configs) - 1}
    vocabulary = _vocabulary_row(model, record)
    is_trimmed_last = vocabulary and record.targets[vocabulary.name].step == len(record.configs) - 1
    is_pruned = bool(targets or vocabulary)
    zeros = {key: tensor.numel() - int(tensor.count_nonzero()) for key, tensor in pruned.items()}

    tensors = _model_tensors(model)
    parameters = sum(tensor.numel() for tensor in tensors.values() if isinstance(tensor, nn.Parameter))
    dense_bytes = sum(tensor.nbytes for tensor in tensors.values())
    bitmasks = getattr(stored_shapes(model), "bitmasks", ())
    packed = [tensor for name, tensor in tensors.items() if name in bitmasks and id(tensor) in zeros]
    saving = sum(t.nbytes - packed_bytes(t.numel(), t.numel() - zeros[id(t)], t.itemsize) for t in packed)
    before = max(record.parameters_before, parameters) if is_pruned else parameters
    removed_values = record.values_before - sum(tensor.numel() for tensor in tensors.values()) if is_pruned else 0
    itemsize = next(iter(pruned.values()), next(model.parameters())).itemsize
    idle_before, idle_after = idle_parameters(model, record)
    return PruningReport(
        method=config.get("method"),
        structure=config.get("structure"),
        layout=config.get("layout"),
        request=describe_amount(config),
        flops_before=record.flops[0] if record.flops else None,
        flops_after=record.flops[1] if record.flops else None,
        requested_sparsity=config.get("sparsity"),
        sparsity=vocabulary.sparsity if vocabulary and is_trimmed_last else _sparsity(latest, record),
        model_sparsity=1 - (parameters - sum(zeros.values())) / before,
        parameters_before=before,
        parameters_after=parameters - sum(zeros[id(tensor)] for tensor in packed),
        zeros=sum(zeros.values()),
        bytes_before=dense_bytes + max(removed_values, 0) * itemsize,
        bytes_after=dense_bytes - saving,
        active_parameters_before=before - idle_before,
        active_parameters_after=parameters - idle_after,
        layers=[*filter(None, [vocabulary]), *rows.values()],
        rounds=record.rounds,
        notes=_notes(record, list(latest), bool(packed)),
        tokens_before=vocabulary.size if vocabulary else None,
        tokens_after=vocabulary.kept if vocabulary else None,
    )


def _quantized_report(model: nn.Module, precision: str, saved: JsonObject) -> PruningReport:
    report = PruningReport(**{**saved, "layers": [LayerRow(**row) for row in saved["layers"]]})
    note = f"It was then quantized to {precision}, from {format_bytes(report.bytes_after)}."
    report.bytes_after = sum(tensor.nbytes for tensor in _model_tensors(model).values())
    report.notes = [*new_record(model).notes, note]
    return report


def _model_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {
        stored_name(model, name.replace(".base_layer", "")): tensor
        for name, tensor in stored_tensors(model).items()
        if "lora_" not in name and ".modules_to_save." not in name
    }


def _row(target: Target, record: Record) -> LayerRow:
    size, kept = target.original_size(record), int(target.alive().count_nonzero())
    return LayerRow(target.name, target.kind, size, kept, 1 - kept / size, target.kept_widths())


def _vocabulary_row(model: nn.Module, record: Record) -> LayerRow | None:
    name, kept = trimmed_embeddings(record), trimmed_size(model)
    if name is None or kept is None:
        return None
    size = record.targets[name].size
    return LayerRow(name, VOCABULARY, size, kept, 1 - kept / size, None)


def _sparsity(rows: dict[Target, LayerRow], record: Record) -> float:
    """The share of the items that is gone or, where structures are mixed, of their parameters."""
    is_mixed, names = len(by_structure(list(rows))) > 1, {target.name for target in rows}
    kept = size = 0.0
    for target, row in rows.items():
        weight = 1.0
        if is_mixed and isinstance(target, UnitTarget):
            weight = 0 if target.covers in names else target.original_unit_parameters(record)
        kept, size = kept + weight * row.kept, size + weight * row.size
    return 1 - kept / size if size else 0.0


def _notes(record: Record, latest: list[Target], has_bitmasks: bool) -> list[str]:
    if not record.configs:
        return ["This model has not been pruned."]
    if record.pending:
        return [_PENDING]
    changes_shapes = all(structure.changes_shapes for structure in by_structure(latest))
    return [*layout_for(record.configs[-1]["layout"]).notes(changes_shapes, has_bitmasks), *record.notes]
