"""Putting a pruned model's masks back in force, after a load or a change of its weights."""

from torch import nn

from ..checkpoint.record import read_record, recorded_targets, watch_state_loading
from ..runtime.lora import mask_adapter
from ..runtime.zeros import keep_zeros, release_zeros
from ..structures.weights import WeightTarget


def restore_masks(model: nn.Module) -> None:
    """Read the masks of all recorded targets from their zeros, so that training, with LoRA too, keeps them."""
    if read_record(model) is None:
        return
    watch_state_loading(model)
    targets = [target for target, _ in recorded_targets(model)]
    for target in targets:
        for slot in target.slots():
            release_zeros(slot.module, slot.attribute)
    for target in targets:
        if isinstance(target, WeightTarget):
            if target.weight.count_nonzero() < target.size:
                keep_zeros(target.slot.module, target.slot.attribute)
        elif not (alive := target.alive()).all():
            target.mask(alive)
    for module in model.modules():
        mask_adapter(module)
