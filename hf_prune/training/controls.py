"""The controls that a lottery ticket must beat."""

import copy
import dataclasses

import torch
from torch import nn
from transformers import PreTrainedModel

from ..api import Model
from ..engine.pending import pending_of
from ..engine.upkeep import restore_masks
from ..record.history import new_record, write_record
from ..runtime.experts import CompactExperts
from ..structures.structure import recorded_targets
from ..support import internals
from ..support.checks import check_choice
from ..support.errors import PruningError


def control_ticket(ticket: Model, control: str, seed: int = 0) -> Model:
    """Return an untrained copy of a pruned model, to train as the ticket was trained.

    Args:
        ticket: A finished, pruned model.
        control: "reinit" for the same mask with fresh weights, or "random" for fresh weights under a random mask
            with as many zeros in each layer. For a compact model the two are the same.
        seed: For the weights and the mask.
    """
    check_choice("control", control, ("reinit", "random"))
    if pending_of(ticket) or not recorded_targets(ticket):
        raise PruningError("A control needs a pruned, finalised model.")
    model = copy.deepcopy(ticket)
    masks = [(target, target.alive()) for target in recorded_targets(model)]
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        _reinitialise(model)
        if control == "random":
            masks = [(target, keep.flatten()[torch.randperm(keep.numel())].view(keep.shape)) for target, keep in masks]
    for target, keep in masks:
        for slot, mask in target.masks(keep):
            slot.tensor.data.masked_fill_(~mask, 0)
    restore_masks(model)
    notes = [f"This is the {control!r} control of a ticket."]
    write_record(model, dataclasses.replace(new_record(model), rounds=[], notes=notes))
    return model


def _reinitialise(model: nn.Module) -> None:
    if isinstance(model, PreTrainedModel):
        internals.reinitialise(model)
    for module in model.modules():
        if not isinstance(model, PreTrainedModel):
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
        elif isinstance(module, CompactExperts):
            deviation = model.config.get_text_config().initializer_range
            for name, parameter in module.named_parameters(recurse=False):
                parameter.normal_(0, 0 if name.endswith("_bias") else deviation)
