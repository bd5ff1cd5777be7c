"""The structure "weight": single weights of layers and of fused experts."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..record.history import Record
from ..runtime.experts import CompactExperts, is_experts, looped, unsupported_layout
from ..runtime.stock import flags_of
from ..runtime.zeros import keep_zeros
from ..support.errors import PruningError
from . import layers, parts
from .base import KL, Candidate, Observation, Observer, Slot, Target, TargetSums
from .refit import add_lower_gram, mirror_lower
from .structure import Structure, register_structure


class WeightTarget(Target):
    """A weight tensor, seen as a stack of matrices: its `shape` is [matrices, out, in]."""

    kind = "weight"

    def __init__(self, module_name: str, module: nn.Module, attribute: str = "weight") -> None:
        name = f"{module_name}.{attribute}".lstrip(".")
        super().__init__(name, [module_name] if attribute == "weight" else [module_name, name])
        self.slot = Slot(module, attribute)

    @property
    def weight(self) -> Tensor:
        """The weights as [matrices, out, in]."""
        return self.to_matrices(self.slot.tensor.detach())

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)

    @property
    def part_sizes(self) -> list[int]:
        return [self.size // self.shape[0]] * self.shape[0]

    def to_matrices(self, tensor: Tensor) -> Tensor:
        return layers.to_matrices(self.slot.module, tensor)

    def from_matrices(self, matrices: Tensor) -> Tensor:
        return layers.from_matrices(self.slot.module, matrices)

    def slots(self) -> list[Slot]:
        return [self.slot]

    def alive(self) -> Tensor:
        return self.weight.ne(0)

    def masks(self, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        return [(self.slot, self.from_matrices(keep))]

    @torch.no_grad()
    def mask(self, keep: Tensor) -> None:
        """The zeros themselves are the mask, which so takes no memory until training needs it."""
        self.slot.tensor.masked_fill_(~self.from_matrices(keep).to(self.slot.tensor.device), 0)
        keep_zeros(self.slot.module, self.slot.attribute)

    def hold_zeros(self) -> None:
        if self.weight.count_nonzero() < self.size:
            keep_zeros(self.slot.module, self.slot.attribute)

    def original_size(self, record: Record) -> int:
        """Weights count from the size that their tensor has after any removal of units."""
        return self.size

    def magnitudes(self) -> Tensor:
        return self.weight.abs()

    def output_norms(self) -> Tensor:
        return self.weight.abs()

    def harm(self, sums: TargetSums) -> Tensor:
        return self.weight.float().square() * sums["fisher"]

    def statistic_shapes(self, names: Collection[str]) -> dict[str, tuple[int, ...]]:
        if routed := [name for name in names if name.startswith("routed")]:
            raise PruningError(f"The {routed[0]!r} statistic exists for units, not for weights.")
        matrices, outputs, inputs = self.shape
        shapes = {
            "activation": (matrices, inputs),
            "gradient": (matrices, outputs),
            "fisher": (matrices, outputs, inputs),
            "covariance": (matrices, inputs, inputs),
            "input_sum": (matrices, inputs),
            "output_covariance": (matrices, outputs, outputs),
            "weighted_moments": (matrices, 3, inputs),
        }
        return {"tokens": (matrices,), **{name: shapes[name.removeprefix(KL)] for name in sorted(names)}}

    def add_inputs(self, sums: dict[str, Tensor], seen: Observation) -> None:
        x, where = seen.read_inputs().float(), seen.where
        sums["tokens"][where] += x.shape[1]
        if "activation" in sums:
            sums["activation"][where] += x.square().sum(1)
        if "input_sum" in sums:
            sums["input_sum"][where] += x.sum(1)
        if "covariance" in sums:
            add_lower_gram(sums["covariance"][where], x)

    def add_gradient(self, sums: dict[str, Tensor], where: slice, inputs: Callable[[], Tensor], g: Tensor) -> None:
        if "gradient" in sums:
            sums["gradient"][where] += g.square().sum(1)
        if "fisher" in sums:
            sums["fisher"][where].baddbmm_(g.square().mT, inputs().float().square())
        if "output_covariance" in sums:
            add_lower_gram(sums["output_covariance"][where], g)
        if "weighted_moments" in sums:  # sums of 1, x and x squared, each token weighted by its gradient's norm
            x, weights = inputs().float(), g.norm(dim=2)[:, None]
            total = weights.sum(2, keepdim=True).expand(-1, 1, x.shape[2])
            sums["weighted_moments"][where] += torch.cat([total, weights @ x, weights @ x.square()], dim=1)

    def finish_sums(self, sums: dict[str, Tensor]) -> None:
        for name in sums.keys() & {"covariance", "kl_output_covariance"}:
            mirror_lower(sums[name])

    @contextlib.contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        def hook(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            x = args[0].detach()
            return observer(
                Observation(
                    slice(None), lambda: layers.input_rows(layer, x), output, lambda g: layers.output_rows(layer, g)
                )
            )

        with self.slot.module.register_forward_hook(hook):
            yield


class ExpertWeightTarget(WeightTarget):
    """One of the two 3-D tensors of a layer of stock experts."""

    def to_matrices(self, tensor: Tensor) -> Tensor:
        return flags_of(self.slot.module).matrices(tensor)

    def from_matrices(self, matrices: Tensor) -> Tensor:
        return self.to_matrices(matrices)

    @contextlib.contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        def observe(expert: int, site: str, inputs: Tensor, node: Tensor) -> Tensor:
            if site != ("down_proj" if self.slot.attribute == "down_proj" else "gate_up_proj"):
                return node
            x = inputs.detach()
            return observer(Observation(slice(expert, expert + 1), lambda: x[None], node, lambda g: g[None]))

        with looped(self.slot.module, observe):
            yield


@register_structure
class Weights(Structure):
    name = "weight"
    changes_shapes = False

    def find(self, model: nn.Module) -> Sequence[Candidate]:
        modules = dict(layers.walk(model))
        unknown = parts.unknown_experts(modules, lambda name: parts.holds_own_experts(modules[name]))
        return [*_weight_targets(model, modules), *unknown]


def inner_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The linear layers and convolutions with weights of their own, but for embeddings, heads and routers."""
    shared = parts.shared_parameters(model)
    return [
        (target.modules[0], target.slot.module)
        for target in _weight_targets(model, dict(layers.walk(model)))
        if type(target) is WeightTarget
        and (target.default or parts.SHARED_EXPERTS.search(target.name))
        and id(target.slot.tensor) not in shared
    ]


def _weight_targets(model: nn.Module, modules: parts.Modules) -> Iterator[WeightTarget]:
    layer_names = [name for name, module in modules.items() if isinstance(module, layers.LAYERS)]
    has_experts = any(hasattr(module, "experts") for module in modules.values())
    spared: set[object] = {module.weight for module in modules.values() if isinstance(module, nn.Embedding)}
    if isinstance(model, PreTrainedModel) and (head := model.get_output_embeddings()) is not None:
        spared.add(head.weight)
    elif len(layer_names) > 1 and not parts.is_library_code(layer_names[-1], modules):
        spared.add(modules[layer_names[-1]].weight)
    for name, module in modules.items():
        if isinstance(module, layers.LAYERS):
            target = WeightTarget(name, module)
            target.default = module.weight not in spared and not parts.is_spared(model, name, modules, has_experts)
            yield target
        elif is_experts(module):
            refusal = unsupported_layout(module)
            if isinstance(module, CompactExperts):
                refusal = "single weights cannot be pruned in compact experts. Prune the weights first, then the atoms"
            for attribute in (flags_of(module).up_name, "down_proj"):
                target = ExpertWeightTarget(name, module, attribute)
                target.refusal = refusal
                yield target
