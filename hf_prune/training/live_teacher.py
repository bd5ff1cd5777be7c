"""A copy of the unpruned model that runs beside the student, to answer new inputs and show its hidden states."""

import contextlib
import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..calibration.batches import Batch
from ..calibration.blocks import Output, find_stacks
from ..calibration.objective import prediction
from ..kernels.matmul import has_fast_bfloat16
from ..offloading.borrowing import was_offloaded
from ..runtime.running import input_device, measuring
from ..support.errors import PruningError
from .students import AllWeights


class LiveTeacher:
    def __init__(self, model: PreTrainedModel, batch: Batch) -> None:
        names = {module: name for name, module in model.named_modules()}
        self.blocks = [names[block] for stack in find_stacks(model, batch) for block in stack]
        self.model = copy.deepcopy(model)

    @staticmethod
    def fits(model: PreTrainedModel) -> bool:
        """Whether there is memory to keep a copy of the model, and to train all the weights of another."""
        return AllWeights.suits(model, further_copies=1) and not any(map(was_offloaded, model.modules()))

    def losses(self, student: PreTrainedModel, batch: Batch) -> list[Tensor]:
        """How far the student's prediction is from the teacher's and, if they have blocks, its hidden states."""
        if not set(self.blocks) <= dict(student.named_modules()).keys():
            raise PruningError("The teacher has blocks that the model lacks. Is one a pruned copy of the other?")
        with (
            torch.no_grad(),
            measuring(self.model),
            _mixed_precision(self.model),
            _recording(self.model, self.blocks) as aims,
        ):
            aim, is_logits = prediction(self.model, batch)
        with _mixed_precision(student), _recording(student, self.blocks) as states:
            output, _ = prediction(student, batch)
        aim, output = aim.to(output.device, torch.float32), output.float()
        if is_logits:
            log_p, log_q = aim.log_softmax(-1), output.log_softmax(-1)
            error = (log_p.exp() * torch.where(log_p.isneginf(), 0, log_p - log_q)).sum(-1).mean()
        else:
            error = (output - aim).square().sum(-1).mean()
        # A block that lost some of its outputs, as a convolution can, has nothing to match.
        drifts = [_relative_error(own, aim) for own, aim in zip(states, aims, strict=False) if own.shape == aim.shape]
        return [error, torch.stack([drift.to(error.device) for drift in drifts]).mean()] if drifts else [error]


def _mixed_precision(model: PreTrainedModel) -> torch.autocast:
    """A float32 model's products in bfloat16, where the device has instructions for them."""
    device = input_device(model)
    return torch.autocast(device.type, torch.bfloat16, model.dtype == torch.float32 and has_fast_bfloat16(device))


@contextlib.contextmanager
def _recording(model: nn.Module, blocks: Sequence[str]) -> Iterator[list[Tensor]]:
    states: list[Tensor] = []

    def note(block: nn.Module, args: object, output: Output) -> None:
        states.append((output if isinstance(output, Tensor) else output[0]).to(torch.float32, copy=True))

    with contextlib.ExitStack() as hooks:
        for name in blocks:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(note))
        yield states


def _relative_error(state: Tensor, aim: Tensor) -> Tensor:
    """Each token's counts against its own size, so that the few huge ones do not drown the rest."""
    aim = aim.to(state.device)
    sizes = aim.square().sum(-1)
    return ((state - aim).square().sum(-1) / (sizes + sizes.median() + 1e-30)).mean()
