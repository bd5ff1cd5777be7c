"""Taking data through a model one block at a time, so that the work grows only linearly with the model's depth.

The model's own forward prepares masks and positions as only it knows how. It runs once for each stack of blocks, to
record what each block is called with. After that the blocks are called directly.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import Cache

from ..offloading.paging import on_disk
from ..runtime.running import measuring
from ..support.errors import PruningError
from ..support.files import default_folder
from ..support.internals import replaced_forward
from .batches import Batch

_HELD_BYTES = 1 << 27
#: What a block returns: the hidden states, alone or first.
Output = Tensor | tuple[Tensor, ...]
Stack = list[nn.Module]


class StopForward(Exception):
    """Ends a forward pass early."""


def hold(tensor: Tensor, earlier: int) -> Tensor:
    """The tensor, on disk if so many earlier ones of its size are large, so that memory does not grow with the data."""
    if tensor.is_cpu and earlier * tensor.nbytes > _HELD_BYTES:
        with contextlib.suppress(OSError, PruningError):
            return on_disk(tensor, default_folder())
    return tensor


def _items(output: Output) -> tuple[Tensor, ...]:
    return (output,) if isinstance(output, Tensor) else output


def copy_of(output: Output, *args: object, **kwargs: object) -> Output:
    """Stands in for a block's forward. It copies, because the next block may change its input in place."""
    return output.clone() if isinstance(output, Tensor) else (output[0].clone(), *output[1:])


@dataclass(frozen=True)
class _FromPrevious:
    """Marks an argument that is this item of the output of the block before."""

    index: int


class Stream:
    """The hidden states of all batches, at one place in the model. Use it without gradients, while `measuring`."""

    def __init__(self, model: nn.Module, batches: Sequence[Batch]) -> None:
        self.model, self.batches = model, batches
        #: For each batch: what the stacks that are done returned, what the last block did, and each block's arguments.
        self._finished: list[dict[nn.Module, Output]] = [{} for _ in batches]
        self._outputs: list[Output] = []
        self._calls: list[dict[nn.Module, tuple[tuple[object, ...], dict[str, object]]]] = []

    def enter(self, stack: Stack) -> None:
        """Go to the start of the next stack."""
        for finished, calls, output in zip(self._finished, self._calls, self._outputs, strict=False):
            finished.update(dict.fromkeys(calls, output))
        self._outputs, self._calls = [], []
        for batch, finished in zip(self.batches, self._finished, strict=True):
            self._record(stack, batch, finished)

    def _record(self, stack: Stack, batch: Batch, finished: dict[nn.Module, Output]) -> None:
        """Only the stack's first block really runs. The others return its output again."""
        calls: dict[nn.Module, tuple[tuple[object, ...], dict[str, object]]] = {}
        latest: list[Output] = []

        def note(block: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            previous = latest[0] if latest else args[0] if args else kwargs["hidden_states"]
            assert isinstance(previous, Tensor | tuple)
            if not latest:
                self._outputs.append(hold(_items(previous)[0].clone(), len(self._outputs)))
            known = {id(item): _FromPrevious(i) for i, item in enumerate(_items(previous))}
            known.pop(id(None), None)
            calls[block] = tuple(known.get(id(v), v) for v in args), {k: known.get(id(v), v) for k, v in kwargs.items()}
            if block is stack[-1]:
                raise StopForward

        with contextlib.ExitStack() as context, contextlib.suppress(StopForward):
            for block, output in finished.items():
                context.enter_context(replaced_forward(block, functools.partial(copy_of, output)))
            for block in stack:
                context.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
                context.enter_context(block.register_forward_hook(lambda _, args, output: latest.insert(0, output)))
            for block in stack[1:]:
                context.enter_context(replaced_forward(block, lambda *args, **kwargs: latest[0]))
            batch.run(self.model)
        self._calls.append(calls)

    def run(self, block: nn.Module, number: int) -> Output | None:
        """Call the next block on one batch. None if the batch skips it, or a hook stopped the pass."""
        if block not in self._calls[number]:
            return None
        (args, kwargs), items = self._calls[number][block], _items(copy_of(self._outputs[number]))

        def filled(value: object) -> object:
            return items[value.index] if isinstance(value, _FromPrevious) else value

        with contextlib.suppress(StopForward):
            return block(*map(filled, args), **{name: filled(value) for name, value in kwargs.items()})
        return None

    def advance(self, block: nn.Module) -> Iterator[int]:
        """Take each batch through the block, and yield its number."""
        for number in range(len(self.batches)):
            if (output := self.run(block, number)) is not None:
                first = hold(_items(output)[0], number)
                self._outputs[number] = first if isinstance(output, Tensor) else (first, *output[1:])
            yield number


def find_stacks(model: nn.Module, batch: Batch) -> list[Stack]:
    """The outermost module lists in which each block runs once, on the very tensor that the one before returned."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module)]
    nested = {inner for outer in lists for block in outer for inner in block.modules()}
    stacks = [list(stack) for stack in lists if stack not in nested]
    calls: list[nn.Module] = []
    takes_hidden: set[nn.Module] = set()
    chained: set[nn.Module] = set()
    previous: list[Tensor] = []

    def before(block: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        # Through a dict, blocks can pass each other state that a replay would leave out, as Gemma's share keys.
        shares_state = any(isinstance(value, MutableMapping | Cache) for value in (*args, *kwargs.values()))
        hidden = args[0] if args else kwargs.get("hidden_states")
        if isinstance(hidden, Tensor) and not shares_state:
            takes_hidden.add(block)
            if previous and hidden is previous[0] and torch.equal(*previous):
                chained.add(block)
        calls.append(block)

    def after(block: nn.Module, args: object, output: object) -> None:
        first = output[0] if type(output) is tuple else output
        previous[:] = [first, first.clone()] if isinstance(first, Tensor) else []
        if not previous:
            takes_hidden.discard(block)

    with torch.no_grad(), measuring(model), contextlib.ExitStack() as hooks:
        for block in itertools.chain(*stacks):
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(after))
        batch.run(model)
    stacks = [s for s in stacks if takes_hidden.issuperset(s) and chained.issuperset(s[1:])]
    return sorted((s for s in stacks if _runs_in_a_row(s, calls)), key=lambda stack: calls.index(stack[0]))


def _runs_in_a_row(stack: Stack, calls: list[nn.Module]) -> bool:
    start = calls.index(stack[0])
    return calls[start : start + len(stack)] == stack and sum(call in stack for call in calls) == len(stack)
