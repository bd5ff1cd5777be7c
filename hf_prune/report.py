"""What pruning did to a model, counted from its tensors as they are now."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import nn

from .checkpoint.bitmask import packed_bytes
from .checkpoint.layout import read_layout
from .checkpoint.record import new_record, original_experts, recorded_targets, stored_name, stored_tensors
from .runtime.lora import without_adapters
from .runtime.stock import GATE_SUFFIX
from .structures.base import Target, UnitTarget
from .structures.candidates import routed_layers
from .structures.layers import LAYERS, walk
from .structures.routers import Routing
from .support.errors import PruningError
from .support.tables import format_bytes, format_table

_PENDING = "Pruning is not finished. Train with PruningCallback, or call finalize_pruning."


@dataclass
class LayerRow:
    name: str
    #: "unit", "expert" or "weight": what `size` and `kept` count.
    kind: str
    size: int
    kept: int
    sparsity: float
    #: The units that each expert kept. A dense layer is one expert.
    widths: list[int] | None


@dataclass
class PruningReport:
    """Parameters and bytes are those stored, with shared tensors once. `print` it for a table."""

    method: str | None
    structure: str | None
    layout: str | None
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
    layers: list[LayerRow]
    #: The result of each round of IMP.
    rounds: list[dict[str, Any]]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def summary(self) -> str:
        """The table without its per-layer rows."""
        pairs = {
            "parameters": (self.parameters_before, self.parameters_after, "{:,}".format),
            "active per token": (self.active_parameters_before, self.active_parameters_after, "{:,}".format),
            "bytes": (self.bytes_before, self.bytes_after, format_bytes),
        }
        rows = [[name, show(old), show(new), f"{new / old - 1:+.1%}"] for name, (old, new, show) in pairs.items()]
        requested = "none" if self.requested_sparsity is None else f"{self.requested_sparsity:.1%}"
        heading = (
            f"{self.method}, structure {self.structure}, layout {self.layout}\n"
            f"sparsity: {requested} requested; {self.sparsity:.1%} of the targets and "
            f"{self.model_sparsity:.1%} of the whole model achieved; {self.zeros:,} zeros"
        )
        table = format_table(["", "before", "after", "change"], rows)
        return "\n\n".join([*([heading] if self.method else []), table, *self.notes])

    def __str__(self) -> str:
        rows = [
            [row.name, f"{row.size:,} {row.kind}s", f"{row.kept:,}", f"{row.sparsity:.1%}", _span(row.widths)]
            for row in self.layers
        ]
        table = format_table(["target", "size", "kept", "sparsity", "widths"], rows)
        return f"{table}\n\n{self.summary()}" if rows else self.summary()


def _span(widths: list[int] | None) -> str:
    return "" if not widths else "..".join(map(str, sorted({min(widths), max(widths)})))


def pruning_report(model: Any) -> PruningReport:
    """Count what is left of a pruned model. A peft model is counted without its adapters."""
    model = without_adapters(model)
    record = new_record(model)
    config = record["configs"][-1] if record["configs"] else {}
    saved = record["targets"]
    targets = recorded_targets(model)
    if any(slot.tensor.is_meta for target, _ in targets for slot in target.slots()):
        raise PruningError(
            "A report counts zeros, and these weights are offloaded. load_on_disk can read such a model."
        )
    rows = [_row(target, row["size"]) for target, row in targets]
    latest = [row for row, (_, old) in zip(rows, targets, strict=True) if old["step"] == len(record["configs"]) - 1]
    pruned = {id(slot.tensor): slot.tensor for target, _ in targets for slot in target.slots()}
    zeros = {key: tensor.numel() - int(tensor.count_nonzero()) for key, tensor in pruned.items()}

    tensors = _model_tensors(model)
    parameters = sum(tensor.numel() for tensor in tensors.values() if isinstance(tensor, nn.Parameter))
    dense_bytes = sum(tensor.nbytes for tensor in tensors.values())
    bitmasks = getattr(read_layout(model), "bitmasks", ())
    packed = [tensor for name, tensor in tensors.items() if name in bitmasks and id(tensor) in zeros]
    saving = sum(t.nbytes - packed_bytes(t.numel(), t.numel() - zeros[id(t)], t.itemsize) for t in packed)
    before = max(record["parameters_before"], parameters) if pruned else parameters
    removed_values = record["values_before"] - sum(tensor.numel() for tensor in tensors.values()) if pruned else 0
    itemsize = next(iter(pruned.values())).itemsize if pruned else 0
    idle_before, idle_after = _idle_parameters(model, saved)
    return PruningReport(
        method=config.get("method"),
        structure=config.get("structure"),
        layout=config.get("layout"),
        requested_sparsity=config.get("sparsity"),
        sparsity=1 - sum(row.kept for row in latest) / sum(row.size for row in latest) if latest else 0.0,
        model_sparsity=1 - (parameters - sum(zeros.values())) / before,
        parameters_before=before,
        parameters_after=parameters - sum(zeros[id(tensor)] for tensor in packed),
        zeros=sum(zeros.values()),
        bytes_before=dense_bytes + max(removed_values, 0) * itemsize,
        bytes_after=dense_bytes - saving,
        active_parameters_before=before - idle_before,
        active_parameters_after=parameters - idle_after,
        layers=rows,
        rounds=record.get("rounds", []),
        notes=[_PENDING] if record.get("pending") else [*_notes(config, bool(packed)), *record.get("notes", [])],
    )


def kept_shares(model: Any) -> list[list[float]]:
    """For each layer, the share of each expert that is left, with those removed whole last; [] if all are whole."""
    shares = []
    for layer in routed_layers(model) if new_record(model)["configs"] else ():
        if not layer.refusal:
            experts, atoms = original_experts(model, layer)
            kept = [round(int(part.sum()) * experts / atoms, 3) for part in layer.alive().split(layer.widths)]
            shares.append(kept + [0.0] * (experts - len(kept)))
    return shares if any(share < 1 for layer in shares for share in layer) else []


def _model_tensors(model: nn.Module) -> dict[str, Any]:
    return {
        stored_name(model, name.replace(".base_layer", "")): tensor
        for name, tensor in stored_tensors(model).items()
        if "lora_" not in name and ".modules_to_save." not in name
    }


def _row(target: Target, original_size: int) -> LayerRow:
    alive = target.alive()
    kept = int(alive.count_nonzero())
    if isinstance(target, UnitTarget):
        widths = [int(part.sum()) for part in alive.split(target.widths)]
        return LayerRow(target.name, target.kind, original_size, kept, 1 - kept / original_size, widths)
    size = original_size if target.kind == "expert" else target.size
    return LayerRow(target.name, target.kind, size, kept, 1 - kept / size, None)


def _idle_parameters(model: Any, saved: dict[str, Any]) -> tuple[int, int]:
    """The parameters of the experts that a token is not routed to, before and after pruning."""
    before = after = 0.0
    for layer in routed_layers(model):
        size = sum(
            tensor.numel()
            for _, module in walk(layer.module)
            for name, tensor in module.named_parameters(recurse=False)
            if (tensor.ndim > 1 or isinstance(module, LAYERS) or name.endswith("_bias")) and GATE_SUFFIX not in name
        )
        count = getattr(layer.module, "num_experts", None) or len(layer.widths)
        top_k = Routing(model, layer.name).top_k or count
        if layer.refusal:
            before, after = (idle + size * (1 - top_k / count) for idle in (before, after))
            continue
        per_atom = sum(slot.tensor.numel() for slot in layer.slots()) / layer.size
        per_expert = (size - per_atom * layer.size) / count
        experts, atoms = original_experts(model, layer)
        share = saved.get(stored_name(model, layer.name), {}).get("active_share")
        used = top_k * (layer.size / count if share is None else share * atoms / experts)
        if child_routing := getattr(layer.module, "child_routing", None):
            used = min(top_k * child_routing.full_width, layer.size)
        before += (per_atom * atoms / experts + per_expert) * (experts - top_k)
        after += size - per_atom * used - per_expert * top_k
    return round(before), round(after)


def _notes(config: dict[str, Any], packed: bool) -> list[str]:
    if not config:
        return ["This model has not been pruned."]
    weights = config["structure"] not in ("unit", "expert")
    if config["layout"] == "masked" or (weights and config["layout"] == "portable"):
        return [f'The {config["layout"]} layout stores its zeros and saves nothing. layout="compact" saves bytes.']
    if weights and packed:
        return ["Bitmasks shrink the file. In memory the tensors are dense, and only very sparse ones are faster."]
    return ["At this sparsity a bitmask would save nothing, so the tensors are stored dense."] if weights else []
