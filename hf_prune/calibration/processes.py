"""Sharing calibration among the processes of torchrun."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed, nn

from ..runtime.running import input_device
from ..support.errors import PruningError

Item = TypeVar("Item")


@dataclass(frozen=True)
class ProcessGroup:
    """The default is one process on its own."""

    rank: int = 0
    size: int = 1
    #: Where the backend wants its tensors.
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def check_same(self, **digests: object) -> None:
        everyone = [digests] * self.size
        if self.size > 1:
            distributed.all_gather_object(everyone, digests)
        for name, value in digests.items():
            if any(other[name] != value for other in everyone):
                raise PruningError(
                    f"The processes differ in their {name}. Give each the same: they share out the work."
                )

    def add_up(self, sums: Mapping[str, Tensor]) -> None:
        """In place. Every process gets the same bits, and so makes the same plan."""
        for _, total in sorted(sums.items()) if self.size > 1 else ():
            sent = total.to(self.device)
            distributed.all_reduce(sent)
            total.copy_(sent)


ALONE = ProcessGroup()


def process_group(model: nn.Module, together: bool) -> ProcessGroup:
    """All the processes that were launched together, or this one alone. Their group is started, unless it has been."""
    if not together:
        return ALONE
    if not distributed.is_initialized():
        from accelerate import PartialState

        PartialState(cpu=input_device(model).type == "cpu")
    if not distributed.is_initialized():
        return ALONE
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device("cpu") if accelerator is None or "gloo" in distributed.get_backend() else accelerator
    return ProcessGroup(distributed.get_rank(), distributed.get_world_size(), device)
