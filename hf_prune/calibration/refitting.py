"""Refitting a plan's output projections, sublayer by sublayer, so that the pruned model follows the unpruned one.

Two streams of hidden states go through the model: the unpruned model's and the pruned one's. Each projection is fitted
by ridge regression, on the pruned model's inputs, so that the residual stream after it meets the unpruned model's.
That also corrects the drift: what earlier sublayers got wrong. The model is left as it was.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..offloading.paging import stored_like
from ..runtime.undo import trial
from ..structures.base import Slot, Target
from ..structures.dense import DenseUnits
from ..structures.refit import Regression
from .batches import Batch
from .blocks import StopForward, Stream, hold
from .blockwise import collect_by_block, estimating, targets_by_block
from .collect import Sums, Wanted, accumulating, without_head
from .objective import prediction
from .processes import ProcessGroup
from .residuals import ResidualFinder
from .samples import one_of_each_kind

#: Tensors of the model, and their new values, which wait on the CPU.
NewValues = list[tuple[Tensor, Tensor]]


def refit_alone(keeps: Mapping[Target, Tensor], sums: Sums) -> NewValues:
    """Refit each target that loses items and whose statistics these are, from the unpruned model's own inputs."""
    new = []
    for target, keep in keeps.items():
        if (source := target.refit_source()) and source.name in sums and not keep.all():
            new += _waiting(target.refitted(sums[source.name], keep))
    return new


def _waiting(values: Sequence[tuple[Slot, Tensor]]) -> NewValues:
    return [(slot.tensor, stored_like(slot.tensor, new.to("cpu", slot.tensor.dtype))) for slot, new in values]


def refit_needs(targets: Sequence[Target]) -> Wanted:
    return {source: target.refit_statistics for target in targets if (source := target.refit_source())}


def refit_in_order(
    model: nn.Module, keeps: Mapping[Target, Tensor], batches: Sequence[Batch], processes: ProcessGroup
) -> NewValues:
    """Targets that are not sublayers, such as experts, and those outside any block are refitted alone."""
    steps, outside = targets_by_block(model, batches, keeps, "Refitting")
    unpruned, pruned = (Stream(model, processes.share(batches)) for _ in range(2))
    new: NewValues = []
    has_drifted, predictions = False, _count_predictions(model, batches)
    for stack, block, targets in steps:
        if block is stack[0]:
            with estimating(model):
                unpruned.enter(stack)
                pruned.enter(stack)
        has_drifted |= not all(keeps[target].all() for target in targets)
        sublayers = [t for t in targets if has_drifted and isinstance(t, DenseUnits) and t.is_sublayer]
        others = {target: keeps[target] for target in targets if target not in sublayers and not keeps[target].all()}
        with estimating(block), trial(block):
            with accumulating(refit_needs(list(others)), processes) as sums:
                aims, order = _unpruned_aims(unpruned, block, sublayers)
            new += (alone := refit_alone(others, sums))
            _try_out(alone, others)
            for target in order:
                values = _fitted(pruned, block, target, keeps[target], aims[target], predictions, processes)
                new += (fitted := _waiting(values))
                _try_out(fitted, {target: keeps[target]})
            list(pruned.advance(block))
    others = {target: keeps[target] for target in outside if not keeps[target].all()}
    for sums in collect_by_block(model, refit_needs(list(others)), batches, False, processes) if others else []:
        new += refit_alone(others, sums)
    return new


def _count_predictions(model: nn.Module, batches: Sequence[Batch]) -> int:
    """About how many the data gives: one for each sample of a classifier, one for each token of a tagger."""
    with estimating(model), without_head(model, {}):
        output, _ = prediction(model, one_of_each_kind(batches)[0])
    return output.shape[:-1].numel() * sum(len(batch.indices) for batch in batches)


def _try_out(values: NewValues, keeps: Mapping[Target, Tensor]) -> None:
    """Within a `trial`: put the values in place, and zero the weights that read what is not kept."""
    for parameter, new in values:
        parameter.data = new.to(parameter.device)
    for target, keep in keeps.items():
        for slot, mask in target.masks(keep):
            slot.tensor.data = stored_like(slot.tensor, slot.tensor * mask.to(slot.tensor.device))


@contextlib.contextmanager
def _watching(sublayers: Sequence[DenseUnits], stops: bool) -> Iterator[dict[DenseUnits, list[Tensor]]]:
    """For one pass, yield each sublayer's inputs, and its output plus the residual stream if that is found."""
    seen: dict[DenseUnits, list[Tensor]] = {}
    finder = ResidualFinder()

    def add_residual(target: DenseUnits, residual: Tensor) -> None:
        seen[target][1] += residual
        if stops:
            raise StopForward

    def note(target: DenseUnits, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        seen[target] = [args[0], output.to(torch.float32, copy=True)]
        finder.follow(output, functools.partial(add_residual, target))

    with contextlib.ExitStack() as hooks, finder:
        for target in sublayers:
            hooks.enter_context(target.consumer.slot.module.register_forward_hook(functools.partial(note, target)))
        yield seen


def _unpruned_aims(
    stream: Stream, block: nn.Module, sublayers: Sequence[DenseUnits]
) -> tuple[dict[DenseUnits, dict[int, Tensor]], list[DenseUnits]]:
    """Advance the stream. Return what each sublayer should reach on each batch, and the order in which they run."""
    aims: dict[DenseUnits, dict[int, Tensor]] = {target: {} for target in sublayers}
    with _watching(sublayers, stops=False) as seen:
        for number in stream.advance(block):
            for target, (_, aim) in seen.items():
                aims[target][number] = hold(aim, number)
            order = list(seen)
            seen.clear()
    return aims, order


def _fitted(
    stream: Stream,
    block: nn.Module,
    target: DenseUnits,
    keep: Tensor,
    aims: Mapping[int, Tensor],
    predictions: int,
    processes: ProcessGroup,
) -> list[tuple[Slot, Tensor]]:
    """It makes up for all that its removed inputs gave, and for a share of the drift.

    The tokens behind one prediction drift together. With few predictions, a fit would learn that by heart.
    """
    is_kept, weights = target.kept_inputs(keep), target.consumer.weight[0]
    kept, removed = is_kept.nonzero()[:, 0], (~is_kept).nonzero()[:, 0]
    lost_weights, drift_share = weights[:, removed].T.float(), predictions / (predictions + len(weights))
    regression = Regression(len(kept), len(weights), weights.device)
    for number, aim in aims.items():
        with _watching([target], stops=True) as seen:
            stream.run(block, number)
        inputs, reached = (tensor.flatten(0, -2).to(weights.device) for tensor in seen[target])
        drift = aim.flatten(0, -2).to(reached) - reached
        errors = drift.addmm_(inputs.index_select(1, removed).float(), lost_weights, beta=drift_share)
        regression.add(inputs.index_select(1, kept), errors)
    processes.add_up(regression.sums)
    return target.corrected(kept, *regression.solve(target.bias_slot() is not None, target.token_worth, drift_share))
