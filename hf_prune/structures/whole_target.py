"""The target whose units are the whole experts of one fused layer."""

import contextlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from ..allocation.selection import removable_groups
from ..record.history import Record
from ..runtime.experts import looped
from .base import Observation, Observer, Slot, Target, TargetSums
from .routers import Routing
from .units import Grouping, UnitTarget


class WholeExperts(UnitTarget):
    """Its `shape` is [experts], and its name is that of the layer with ".*" added."""

    kind = "expert"
    harm_statistics = ("fisher",)

    def __init__(self, model: nn.Module, atoms: UnitTarget) -> None:
        super().__init__(f"{atoms.name}.*", [atoms.name], refusal=atoms.refusal)
        self.atoms, self.routing = atoms, Routing(model, atoms.name)
        self.lanes = self.routing.groups

    @property
    def widths(self) -> list[int]:
        return [len(self.atoms.widths)]

    @property
    def part_sizes(self) -> list[int]:
        return [1] * self.size

    def incoming(self) -> Tensor:
        return self.slots()[0].tensor.detach().flatten(1)

    def outgoing(self) -> Tensor:
        return self.slots()[-1].tensor.detach().flatten(1)

    def slots(self) -> list[Slot]:
        return self.atoms.slots()

    def alive(self) -> Tensor:
        return torch.ones(self.size, dtype=torch.bool)

    def original_size(self, record: Record) -> int:
        return record.original_experts(self.atoms.name, self.atoms.widths)[0]

    def kept_widths(self) -> None:
        return None

    def harm(self, sums: TargetSums) -> Tensor:
        return sums["fisher"]

    def working_modules(self) -> list[nn.Module]:
        """None: each token goes through as many experts as before."""
        return []

    def group_size(self, grouping: Grouping) -> int:
        return self.lanes

    def groups(self, grouping: Grouping) -> list[list[int]]:
        return [removable_groups(self.size, self.lanes, self.routing.fewest_experts)]

    def explain_floor(self, grouping: Grouping, highest: float) -> str:
        fewest = self.routing.fewest_experts
        return f"the router needs {fewest} experts, so the highest possible sparsity is {highest:g}."

    def statistic_shapes(self, names: Collection[str]) -> dict[str, tuple[int, ...]]:
        own = {"routed_norm"} & set(names)
        return super().statistic_shapes(set(names) - own) | dict.fromkeys(own, self.shape)

    def also_measured(self, model: nn.Module) -> dict[Target, tuple[str, ...]]:
        return {}

    def masks(self, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        return self.atoms.masks(keep.repeat_interleave(torch.tensor(self.atoms.widths, device=keep.device)))

    @contextlib.contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        def observe(expert: int, site: str, weights: Tensor, node: Tensor) -> Tensor:
            if site != "output":
                return node
            outputs, where = node.detach()[:, None], slice(expert, expert + 1)
            return observer(Observation(where, lambda: outputs, node, lambda g: g[:, None], weights.detach()))

        with looped(self.slots()[-1].module, observe):
            yield
