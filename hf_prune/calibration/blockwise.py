"""Collecting statistics one block at a time, so that only one block's covariances are in memory."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import nn
from transformers.utils import logging

from ..kernels.rounded import rounded_products
from ..runtime.running import measuring
from ..structures.base import Target
from .batches import Batch
from .blocks import Stack, Stream, find_stacks
from .collect import Sums, Wanted, accumulating, without_head
from .processes import ProcessGroup

_Target = TypeVar("_Target", bound=Target)


@contextlib.contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    with torch.no_grad(), measuring(model):
        yield


@contextlib.contextmanager
def estimating(model: nn.Module) -> Iterator[None]:
    """Inference for statistics and fits, which can spare some precision for speed."""
    with inference(model), rounded_products(model):
        yield


def targets_by_block(
    model: nn.Module, batches: Sequence[Batch], targets: Iterable[_Target], task: str
) -> tuple[Iterator[tuple[Stack, nn.Module, list[_Target]]], list[_Target]]:
    """Each block in order with its stack and its targets, up to the last that has any; and the targets outside all."""
    with without_head(model, {}):
        blocks = [(stack, block) for stack in find_stacks(model, batches[0]) for block in stack]
    owners = {module: block for _, block in blocks for module in block.modules()}
    inside: dict[nn.Module | None, list[_Target]] = {}
    for target in targets:
        inside.setdefault(owners.get(target.slots()[-1].module), []).append(target)
    while blocks and blocks[-1][1] not in inside:
        blocks.pop()
    steps = [(stack, block, inside.get(block, [])) for stack, block in blocks]
    return iter(logging.tqdm(steps, desc=task)), inside.get(None, [])


def collect_by_block(
    model: nn.Module, wanted: Wanted, batches: Sequence[Batch], changes: bool, processes: ProcessGroup
) -> Iterator[Sums]:
    """Yield each block's statistics, in order, and then those of the targets outside any block.

    With `changes`, the caller alters each block before it asks for the next, and later blocks see the effect.
    """
    steps, outside = targets_by_block(model, batches, wanted, "Calibrating by block")
    stream = Stream(model, processes.share(batches))
    for stack, block, targets in steps:
        if block is stack[0]:
            with estimating(model):
                stream.enter(stack)
        with estimating(block), accumulating({target: wanted[target] for target in targets}, processes) as sums:
            for number in range(len(stream.batches)) if changes else stream.advance(block):
                if changes and targets:
                    stream.run(block, number)
        yield sums
        if changes:
            with estimating(block):
                list(stream.advance(block))
    if remaining := {target: wanted[target] for target in outside}:  # these must see the true inputs
        with estimating(model), without_head(model, remaining), accumulating(remaining, processes) as sums:
            for batch in stream.batches:
                batch.run(model)
        yield sums
