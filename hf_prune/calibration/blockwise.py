"""Collecting statistics one block at a time, so that only one block's covariances are in memory.

Each pass runs the model's own forward, which prepares masks and positions as only it knows how. Finished blocks
return what the last of them returned before, and the pass stops after the block of interest.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, MutableMapping, Sequence

import torch
from torch import Tensor, nn
from transformers.utils import logging

from ..offloading.paging import on_disk
from ..runtime.running import measuring
from ..support.errors import PruningError
from ..support.files import default_folder
from ..support.internals import replaced_forward
from .batches import Batch
from .collect import Sums, Wanted, accumulating, without_head
from .processes import ProcessGroup

_HELD_BYTES = 1 << 27
#: What a block returns: the hidden states, alone or first.
Output = Tensor | tuple[Tensor, ...]


class _BlockDoneError(Exception):
    """Ends a forward pass early."""


def collect_by_block(
    model: nn.Module, wanted: Wanted, batches: Sequence[Batch], changes: bool, processes: ProcessGroup
) -> Iterator[Sums]:
    """Yield each block's statistics, in order, and then those of the targets outside any block.

    With `changes`, the caller alters each block before it asks for the next, and later blocks see the effect.
    """
    with torch.no_grad(), measuring(model), without_head(model, {}):
        stacks = _chained_stacks(model, batches[0])
    remaining, batches = dict(wanted), processes.share(batches)
    replays: list[dict[nn.Module, Output]] = [{} for _ in batches]
    blocks = [(stack, block) for stack in stacks for block in stack]
    for stack, block in logging.tqdm(blocks, desc="Calibrating by block"):
        inside = set(block.modules())
        here = {t: remaining.pop(t) for t in list(remaining) if t.slots()[0].module in inside}
        with accumulating(here, processes) as sums:
            outputs = _run(model, batches, replays, block) if here or not changes else []
        yield sums
        if changes and remaining:
            outputs = _run(model, batches, replays, block)
        if not remaining:
            return
        for replay, output in zip(replays, outputs, strict=True):
            replay.update(dict.fromkeys(stack[: stack.index(block) + 1], output))
    # Layers before or between the stacks must see true inputs, so this pass replays nothing.
    with torch.no_grad(), measuring(model), without_head(model, remaining), accumulating(remaining, processes) as sums:
        for batch in batches:
            batch.run(model)
    yield sums


def _run(
    model: nn.Module, batches: Sequence[Batch], replays: list[dict[nn.Module, Output]], last: nn.Module
) -> list[Output]:
    outputs: list[Output] = []

    def stop(module: nn.Module, args: object, output: Output) -> None:
        first = output if isinstance(output, Tensor) else output[0]
        if first.is_cpu and len(outputs) * first.nbytes > _HELD_BYTES:  # so that memory does not grow with the data
            with contextlib.suppress(OSError, PruningError):
                first = on_disk(first, default_folder())
        outputs.append(first if isinstance(output, Tensor) else (first, *output[1:]))
        raise _BlockDoneError

    with torch.no_grad(), measuring(model), last.register_forward_hook(stop):
        for batch, replay in zip(batches, replays, strict=True):
            with contextlib.ExitStack() as stack, contextlib.suppress(_BlockDoneError):
                for block, output in replay.items():
                    stack.enter_context(replaced_forward(block, functools.partial(_copy_of, output)))
                batch.run(model)
    return outputs


def _copy_of(output: Output, *args: object, **kwargs: object) -> Output:
    """A block's earlier output, copied because the next block may change its input in place."""
    if isinstance(output, Tensor):
        return output.clone()
    return (output[0].clone(), *output[1:])


def _chained_stacks(model: nn.Module, batch: Batch) -> list[list[nn.Module]]:
    """The outermost module lists in which each block runs once, on the very tensor that the one before returned."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) > 1]
    nested = {inner for outer in lists for block in outer for inner in block.modules()}
    stacks = [list(stack) for stack in lists if stack not in nested]
    calls: list[nn.Module] = []
    chained: set[nn.Module] = set()
    previous: list[Tensor | None] = [None]

    def note(block: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], output: object) -> None:
        # Through a dict, blocks can pass each other state that a replay would leave out, as Gemma's share keys.
        shares_state = any(isinstance(value, MutableMapping) for value in (*args, *kwargs.values()))
        if not shares_state and any(value is previous[0] for value in (*args[:1], kwargs.get("hidden_states", block))):
            chained.add(block)
        calls.append(block)
        first = output[0] if type(output) is tuple else output
        previous[0] = first if isinstance(first, Tensor) else None

    with contextlib.ExitStack() as hooks:
        for block in itertools.chain(*stacks):
            hooks.enter_context(block.register_forward_hook(note, with_kwargs=True))
        batch.run(model)
    stacks = [s for s in stacks if [call for call in calls if call in s] == s and chained.issuperset(s[1:])]
    return sorted(stacks, key=lambda stack: calls.index(stack[0]))
