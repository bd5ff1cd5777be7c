"""Running a user's model for measurement, and leaving it as it was."""

import contextlib
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn

from ..kernels.matmul import WideProducts, is_emulated
from ..support import internals
from .experts import is_experts, looped, unsupported_layout
from .stock import is_stock


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, then give each module back its own mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])  # transformers chooses its Hub kernels here
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def measuring(model: nn.Module) -> Iterator[None]:
    """Eval mode, plain modules and no weight gradients, with converted products where the CPU emulates the dtype."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(internals.without_hub_kernels(model))
        stack.enter_context(eval_mode(model))
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        if any(is_emulated(parameter) for parameter in model.parameters()):
            stack.enter_context(WideProducts())
            stack.enter_context(plain_experts(model, is_stock))
        yield


@contextlib.contextmanager
def plain_experts(model: nn.Module, chosen: Callable[[nn.Module], bool] = is_experts) -> Iterator[None]:
    """Within this context, layers of experts run by the reference forward, which is made of plain products."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if chosen(module) and not unsupported_layout(module):
                stack.enter_context(looped(module))
        yield


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Put Python's, numpy's and torch's generators back afterwards, for Trainer and lm-eval seed them all."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def input_device(model: nn.Module) -> torch.device:
    """Where the model takes its inputs."""
    device = next(model.parameters()).device
    return torch.device("cpu") if device.type == "meta" else device
