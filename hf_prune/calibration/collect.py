"""Adding up statistics while the model runs."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from ..config import GRADIENT_STATISTICS, KL
from ..offloading.borrowing import borrowing_again
from ..offloading.paging import return_freed_memory
from ..runtime.running import measuring
from ..structures.base import Observation, Target
from ..structures.experts import ExpertAtoms
from ..support.errors import PruningError
from ..support.internals import replaced_forward
from .batches import Batch
from .objective import backward, interleaved_parts
from .progress import Progress
from .team import ALONE, Team

#: For each target, the names of the statistics to take.
Wanted = Mapping[Target, Collection[str]]
Sums = dict[str, dict[str, Tensor]]
_GRAM_BLOCK = 256


def united(*parts: Wanted) -> Wanted:
    """All that any of the parts wants. Targets of one name count as one."""
    targets = {target.name: target for part in parts for target in part}
    names: dict[Target, set[str]] = {}
    for part in parts:
        for target, wanted in part.items():
            names.setdefault(targets[target.name], set()).update(wanted)
    return names


def statistic_shapes(target: Target, names: Collection[str]) -> dict[str, tuple[int, ...]]:
    """The shape of "tokens", which is always counted, and of each named statistic."""
    if "routed_norm" in names and target.kind != "expert":
        raise PruningError('The "routed_norm" statistic exists only for whole experts.')
    if isinstance(target, ExpertAtoms) and "covariance" in names:  # each atom's row is with those of its own expert
        return statistic_shapes(target, set(names) - {"covariance"}) | {"covariance": (target.size, max(target.widths))}
    if target.kind != "weight":
        if "covariance" in names:
            raise PruningError('The "covariance" statistic exists for weights and fused experts, not for other units.')
        return dict.fromkeys(("tokens", *sorted(names)), target.shape)
    if routed := [name for name in names if name.startswith("routed")]:
        raise PruningError(f"The {routed[0]!r} statistic exists for units, not for weights.")
    matrices, outputs, inputs = target.shape
    shapes = {
        "activation": (matrices, inputs),
        "gradient": (matrices, outputs),
        "fisher": (matrices, outputs, inputs),
        "covariance": (matrices, inputs, inputs),
    }
    return {"tokens": (matrices,), **{name: shapes[name.removeprefix(KL)] for name in sorted(names)}}


class _Accumulator:
    """`passing` holds, during a backward pass, the prefixes of the statistics that its gradient is for."""

    def __init__(self, target: Target, names: Collection[str], passing: Sequence[str]) -> None:
        device, self.passing = target.slots()[0].tensor.device, passing
        self.units = target.kind != "weight"
        # In fp64, the order in which batches and processes are added up cannot change a plan.
        dtype = torch.float64 if self.units and not torch.backends.mps.is_available() else torch.float32
        special = {"tokens": torch.int64, "covariance": torch.float32}
        self.sums = {
            name: torch.zeros(shape, dtype=special.get(name, dtype), device=device)
            for name, shape in statistic_shapes(target, names).items()
        }

    def __call__(self, seen: Observation) -> Tensor:
        if self.sums["tokens"].device != seen.node.device:  # its weights are offloaded
            self.sums.update({name: total.to(seen.node.device) for name, total in self.sums.items()})
        self._add_inputs(seen, seen.read_inputs().float())
        if not (torch.is_grad_enabled() and GRADIENT_STATISTICS & self.sums.keys()):
            return seen.node
        # No weight needs a gradient, so the graph starts here if it has not yet.
        node = seen.node if seen.node.requires_grad else seen.node.detach().requires_grad_()
        if seen.router_weights is None:  # a copy is safe from in-place steps, and our own loop over experts has none
            node = node.clone()
        node.register_hook(functools.partial(self._add_gradient, seen.where, seen.read_inputs, seen.arrange))
        return node

    def _add_inputs(self, seen: Observation, x: Tensor) -> None:
        where, weights = seen.where, x.new_ones(len(x), 1) if seen.router_weights is None else seen.router_weights
        self.sums["tokens"][where] += x.shape[0 if self.units else 1]
        if "activation" in self.sums:
            self.sums["activation"][where] += x.square().sum((0, 2) if self.units else 1)
        if "routed_tokens" in self.sums:
            self.sums["routed_tokens"][where] += weights.square().sum()
        if "routed_activation" in self.sums:
            self.sums["routed_activation"][where] += (x * weights[..., None]).square_().sum((0, 2))
        if "routed_norm" in self.sums:
            self.sums["routed_norm"][where] += (torch.linalg.vector_norm(x, dim=2) * weights).sum(0)
        if "covariance" in self.sums and self.units:
            weighted = (x[..., 0] * weights).float()
            self.sums["covariance"][where, : x.shape[1]].addmm_(weighted.T, weighted)
        elif "covariance" in self.sums:
            _add_gram(self.sums["covariance"][where], x)

    def _add_gradient(
        self, where: slice, read_inputs: Callable[[], Tensor], arrange: Callable[[Tensor], Tensor], gradient: Tensor
    ) -> None:
        g = arrange(gradient).float()
        for prefix in self.passing:
            squares, fisher = self.sums.get(f"{prefix}gradient"), self.sums.get(f"{prefix}fisher")
            if squares is not None:
                squares[where] += g.square().sum((0, 2) if self.units else 1)
            if fisher is not None and self.units:
                fisher[where] += (read_inputs() * g).sum(2).square_().sum(0)
            elif fisher is not None:
                fisher[where].baddbmm_(g.square().mT, read_inputs().float().square())

    def result(self, name: str) -> dict[str, Tensor]:
        if "covariance" in self.sums and not self.units:
            lower = self.sums["covariance"].tril_()
            lower += lower.tril(-1).mT
        if not all(total.isfinite().all() for total in self.sums.values()):
            raise PruningError(
                f"Calibration met NaN or infinite values at {name}. If the model is in float16, try bfloat16."
            )
        return {key: total.cpu() if key == "tokens" else total.cpu().float() for key, total in self.sums.items()}


def _add_gram(total: Tensor, x: Tensor) -> None:
    """Add x'x on and below the diagonal, which is little more than half the work of all of it."""
    for start in range(0, x.shape[-1], _GRAM_BLOCK):
        end = start + _GRAM_BLOCK
        total[:, start:end, :end] += x[..., start:end].mT @ x[..., :end]


@contextlib.contextmanager
def accumulating(wanted: Wanted, team: Team, passing: Sequence[str] = ()) -> Iterator[Sums]:
    """Watch the targets. The dict has this process's running sums and, once the context ends, the team's results."""
    accumulators = {target: _Accumulator(target, names, passing) for target, names in wanted.items()}
    sums = {target.name: accumulator.sums for target, accumulator in accumulators.items()}
    with contextlib.ExitStack() as stack:
        for target, accumulator in accumulators.items():
            stack.enter_context(target.watch(accumulator))
        yield sums
    for target, accumulator in accumulators.items():
        team.add_up(accumulator.sums)
        sums[target.name] = accumulator.result(target.name)


def collect(model: nn.Module, wanted: Wanted, batches: Sequence[Batch], seed: int, team: Team = ALONE) -> Sums:
    """One forward pass over the data and a backward pass for each kind of gradient that a statistic needs."""
    of_gradients = GRADIENT_STATISTICS & set().union(*wanted.values())
    prefixes = sorted({KL * name.startswith(KL) for name in of_gradients})
    probed, *others = interleaved_parts(batches) if KL in prefixes else [batches]
    unprobed = [prefix for prefix in prefixes if prefix != KL]
    own = team.share([(batch, prefixes) for batch in probed] + [(batch, unprobed) for part in others for batch in part])
    passing: list[str] = []
    data = [(vars(batch), kinds) for batch, kinds in own]
    job = [(t.name, t.shape, sorted(names)) for t, names in wanted.items()], data, seed, team.rank
    with torch.inference_mode(False), accumulating(wanted, team, passing) as sums:
        progress = Progress(model, job, sums)
        done = progress.resume()
        with torch.set_grad_enabled(bool(prefixes)), measuring(model), borrowing_again(model):
            for batch, kinds in logging.tqdm(own[done:], desc="Calibrating", initial=done, total=len(own)):
                if kinds:
                    backward(model, batch, seed, kinds, passing)
                else:
                    with torch.no_grad(), without_head(model, wanted):
                        batch.run(model)
                progress.note(done := done + 1)
    progress.finish()
    if others:  # the probed tokens stand for all
        scale = sum(batch.tokens for batch in batches) / sum(batch.tokens for batch in probed)
        for totals in sums.values():
            totals.update({name: total * scale for name, total in totals.items() if name.startswith(KL)})
    return_freed_memory()
    return sums


def without_head(model: Any, wanted: Wanted) -> AbstractContextManager[None]:
    """Within this context a language model skips its output head, unless the head is being watched."""
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    if not isinstance(head, nn.Linear) or any(slot.module is head for target in wanted for slot in target.slots()):
        return contextlib.nullcontext()
    return replaced_forward(head, lambda x: x[..., :1].expand(*x.shape[:-1], head.out_features))
