"""Keeping a pruned model's masks in force, after a load or a change of its weights."""

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..record.history import SCHEDULE_PREFIX, new_record, read_record
from ..runtime.lora import mask_adapter
from ..runtime.stock import GATE_SUFFIX
from ..runtime.zeros import release_zeros, zero_keepers
from ..structures.structure import recorded_targets
from ..support import internals
from ..support.errors import PruningError
from ..support.state import Field

RESUMED_AFTER_FINISH = (
    "This checkpoint is from the middle of pruning, and this model's pruning is finished. To resume, load the "
    "checkpoint with from_pretrained, and give that model to a new Trainer."
)
_WATCHED = Field[bool]("watches_loading")


def restore_masks(model: nn.Module) -> None:
    """Read the masks of all recorded targets from their zeros, so that training, with LoRA too, keeps them."""
    if (record := read_record(model)) is None or record.quantization:
        return
    watch_state_loading(model)
    targets = recorded_targets(model)
    for target in targets:
        for slot in target.slots():
            release_zeros(slot.module, slot.attribute)
    for target in targets:
        target.hold_zeros()
    for module in model.modules():
        mask_adapter(module)


def watch_state_loading(model: nn.Module) -> None:
    """Make `load_state_dict` read what `save_pretrained` writes. Trainer's resume counts on it, and only warns."""
    if not _WATCHED.get(model):
        _WATCHED.set(model, True)
        model.register_load_state_dict_pre_hook(_before_loading)


def _before_loading(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    is_unfinished = any(SCHEDULE_PREFIX in key or key.endswith(GATE_SUFFIX) for key in state if key.startswith(prefix))
    if is_unfinished and not new_record(model).pending:
        raise PruningError(RESUMED_AFTER_FINISH)
    if isinstance(model, PreTrainedModel) and not prefix:
        internals.to_model_names(model, state)
    for keeper in zero_keepers(model):
        keeper.forget()
