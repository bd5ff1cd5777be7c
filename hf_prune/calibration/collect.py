"""Adding up statistics while the model runs."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from ..kernels.rounded import rounded_products
from ..offloading.borrowing import borrowing_again
from ..offloading.paging import return_freed_memory
from ..runtime.running import measuring
from ..structures.base import GRADIENT_STATISTICS, KL, Observation, Target
from ..support.errors import PruningError
from ..support.internals import replaced_forward
from .batches import Batch
from .objective import backward, interleaved_parts
from .processes import ALONE, ProcessGroup
from .progress import Progress

#: For each target, the names of the statistics to take.
Wanted = Mapping[Target, Collection[str]]
Sums = dict[str, dict[str, Tensor]]


def united(*parts: Wanted) -> Wanted:
    """All that any of the parts wants. Targets of one name count as one."""
    targets = {target.name: target for part in parts for target in part}
    names: dict[Target, set[str]] = {}
    for part in parts:
        for target, wanted in part.items():
            names.setdefault(targets[target.name], set()).update(wanted)
    return names


class _Accumulator:
    """`passing` holds, during a backward pass, the prefixes of the statistics that its gradient is for."""

    def __init__(self, target: Target, names: Collection[str], passing: Sequence[str]) -> None:
        self.target, self.passing, device = target, passing, target.slots()[0].tensor.device
        dtypes = {"tokens": torch.int64, "covariance": torch.float32}
        self.sums = {
            name: torch.zeros(shape, dtype=dtypes.get(name, target.sum_dtype), device=device)
            for name, shape in target.statistic_shapes(names).items()
        }

    def __call__(self, seen: Observation) -> Tensor:
        if self.sums["tokens"].device != seen.node.device:  # its weights are offloaded
            self.sums.update({name: total.to(seen.node.device) for name, total in self.sums.items()})
        self.target.add_inputs(self.sums, seen)
        if not (torch.is_grad_enabled() and GRADIENT_STATISTICS & self.sums.keys()):
            return seen.node
        # No weight needs a gradient, so the graph starts here if it has not yet.
        node = seen.node if seen.node.requires_grad else seen.node.detach().requires_grad_()
        if seen.router_weights is None:  # a copy is safe from in-place steps, and our own loop over experts has none
            node = node.clone()
        node.register_hook(functools.partial(self._add_gradient, seen.where, seen.read_inputs, seen.arrange))
        return node

    def _add_gradient(
        self, where: slice, read_inputs: Callable[[], Tensor], arrange: Callable[[Tensor], Tensor], gradient: Tensor
    ) -> None:
        for prefix in self.passing:
            sums = {name.removeprefix(KL): total for name, total in self.sums.items() if _prefix(name) == prefix}
            self.target.add_gradient(sums, where, read_inputs, arrange(gradient).float())

    def result(self) -> dict[str, Tensor]:
        self.target.finish_sums(self.sums)
        if not all(total.isfinite().all() for total in self.sums.values()):
            raise PruningError(
                f"Calibration met NaN or infinite values at {self.target.name}. "
                "If the model is in float16, try bfloat16."
            )
        return {key: total.cpu() if key == "tokens" else total.cpu().float() for key, total in self.sums.items()}


def _prefix(statistic: str) -> str:
    return KL if statistic.startswith(KL) else ""


@contextlib.contextmanager
def accumulating(wanted: Wanted, processes: ProcessGroup, passing: Sequence[str] = ()) -> Iterator[Sums]:
    """Watch the targets. The dict has this process's running sums and, once the context ends, the totals."""
    accumulators = {target: _Accumulator(target, names, passing) for target, names in wanted.items()}
    sums = {target.name: accumulator.sums for target, accumulator in accumulators.items()}
    with contextlib.ExitStack() as stack:
        for target, accumulator in accumulators.items():
            stack.enter_context(target.watch(accumulator))
        yield sums
    for target, accumulator in accumulators.items():
        processes.add_up(accumulator.sums)
        sums[target.name] = accumulator.result()


def collect(
    model: nn.Module, wanted: Wanted, batches: Sequence[Batch], seed: int, processes: ProcessGroup = ALONE
) -> Sums:
    """One forward pass over the data and a backward pass for each kind of gradient that a statistic needs."""
    of_gradients = GRADIENT_STATISTICS & set().union(*wanted.values())
    prefixes = sorted({_prefix(name) for name in of_gradients})
    probed, *others = interleaved_parts(batches) if KL in prefixes else [batches]
    unprobed = [prefix for prefix in prefixes if prefix != KL]
    own = processes.share(
        [(batch, prefixes) for batch in probed] + [(batch, unprobed) for part in others for batch in part]
    )
    passing: list[str] = []
    data = [(vars(batch), kinds) for batch, kinds in own]
    job = [(t.name, t.shape, sorted(names)) for t, names in wanted.items()], data, seed, processes.rank
    with torch.inference_mode(False), accumulating(wanted, processes, passing) as sums:
        progress = Progress(model, job, sums)
        done = progress.resume()
        with torch.set_grad_enabled(bool(prefixes)), measuring(model), rounded_products(model), borrowing_again(model):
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


def without_head(model: nn.Module, wanted: Wanted) -> AbstractContextManager[None]:
    """Within this context a language model skips its output head, unless the head is being watched."""
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    if not isinstance(head, nn.Linear) or any(slot.module is head for target in wanted for slot in target.slots()):
        return contextlib.nullcontext()
    return replaced_forward(head, lambda x: x[..., :1].expand(*x.shape[:-1], head.out_features))
