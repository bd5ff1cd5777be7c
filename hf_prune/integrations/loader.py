"""Loading pruned checkpoints through plain `from_pretrained`: exactly, or not at all."""

import re
from collections.abc import Callable, Sequence

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightConverter
from transformers.quantizers import HfQuantizer
from transformers.utils.loading_report import LoadStateDictInfo

from ..checkpoint.pretrained import check_depth
from ..checkpoint.shards import saved_shapes
from ..engine.pending import pending_of
from ..engine.upkeep import restore_masks, watch_state_loading
from ..layouts import bitmask
from ..layouts.rebuilding import rebuild
from ..layouts.stored import NAME, StoredShapes, bitmask_conversions, prepare_for_saving
from ..record.history import read_record, stored_name
from ..support import internals
from ..support.errors import PruningError


def finish_loading(
    model: PreTrainedModel, info: LoadStateDictInfo, fill_in: Callable[[], LoadStateDictInfo]
) -> LoadStateDictInfo:
    """After any checkpoint's tensors are read. `fill_in` is transformers' own last step, which draws those it lacks."""
    if read_record(model) is None:
        return fill_in()
    for name, saved, wanted in sorted(info.mismatched_keys):
        if not _is_of_head(model, name):
            raise PruningError(f"The checkpoint's {name} is {list(saved)}, and its config implies {list(wanted)}.")
    if info.conversion_errors:
        raise PruningError(f"The checkpoint lacks parts of {min(info.conversion_errors)}, or their shapes disagree.")
    info = fill_in()
    if missing := [name for name in info.missing_keys if not _may_be_missing(model, name)]:
        raise PruningError(f"The checkpoint lacks the tensor {min(missing)}.")
    watch_state_loading(model)
    pending_of(model)  # a checkpoint from the middle of training still needs its callback
    if all(map(holds_plain_values, model.parameters())):
        restore_masks(model)
    return info


def holds_plain_values(tensor: nn.Parameter) -> bool:
    """False if it is offloaded, sharded or quantized."""
    plain = type(tensor) is nn.Parameter and tensor.is_floating_point() and tensor.itemsize > 1
    return plain and not tensor.is_meta and tensor.numel() > 0


def _is_of_head(model: PreTrainedModel, name: str) -> bool:
    top = name.partition(".")[0]
    return top in ("classifier", "lm_head") if model.base_model is model else top != model.base_model_prefix


def _may_be_missing(model: PreTrainedModel, name: str) -> bool:
    """Whether the tensor is optional, or of another head than the saved one. A pooler comes and goes with the head."""
    new_head = type(model).__name__ not in (model.config.architectures or [type(model).__name__])
    if new_head and (_is_of_head(model, name) or "pooler" in name):
        return True
    return any(re.search(pattern, name) for pattern in internals.optional_key_patterns(model))


def prepare_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Check a compact checkpoint's config, and take out the key that makes stock transformers raise."""
    check_depth(config)
    internals.drop_experts_implementation(config, NAME)
    return config


class CompactLoader(HfQuantizer):
    """Gives a model its compact shapes before the tensors are read, which only a quantizer may do."""

    requires_calibration = True
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        return prepare_config(config)

    update_tp_plan = update_attn_implementation  # the hook that older releases of transformers call there

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Sequence[str]) -> None:
        read_record(model)  # it may be newer than the layout
        rebuild(model, self.quantization_config)
        self._conversions = bitmask_conversions(model)
        if files := options.get("checkpoint_files"):
            check_tensors(model, files, self.quantization_config)

    def update_weight_conversions(self, *_: object) -> list[WeightConverter]:
        """A compact checkpoint has the model's own names, so none of the family's conversions applies."""
        return self._conversions

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> PreTrainedModel:
        internals.clear_quantized_flags(model)
        prepare_for_saving(model)
        return model


def check_tensors(model: PreTrainedModel, files: Sequence[str], layout: StoredShapes) -> None:
    """Check the files' headers. For a quantizer transformers checks no shapes, and it knows nothing of bitmasks."""
    saved = {name.removeprefix(f"{model.base_model_prefix}."): shape for name, shape in saved_shapes(files).items()}
    tied = {stored_name(model, a): stored_name(model, b) for a, b in model.all_tied_weights_keys.items()}
    tied |= {source: name for name, source in tied.items() if name in saved}
    for name, tensor in model.state_dict(keep_vars=True).items():
        key = stored_name(model, name)
        expected = {key: list(tensor.shape)}
        if key in layout.bitmasks:
            expected = {key: saved.get(key, [-1])[:1], key + bitmask.SUFFIX: [-(-tensor.numel() // 8)]}
        for stored, shape in expected.items():
            if saved.get(stored, shape) != shape and not _is_of_head(model, name):
                raise PruningError(f"The checkpoint's {stored} is {saved[stored]}, and its config implies {shape}.")
            if stored not in saved and tied.get(key) not in saved and not _may_be_missing(model, name):
                raise PruningError(f"The checkpoint lacks the tensor {stored}.")
