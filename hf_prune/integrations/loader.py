"""Loading pruned checkpoints through plain `from_pretrained`: exactly, or not at all."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.utils.loading_report import LoadStateDictInfo

from ..checkpoint import bitmask
from ..checkpoint.layout import NAME, CompactLayout, apply_layout, bitmask_conversions, check_depth, prepare_for_saving
from ..checkpoint.record import KEY, read_record, stored_name, watch_state_loading
from ..checkpoint.shards import saved_shapes
from ..engine.pending import pending_of
from ..engine.upkeep import restore_masks
from ..support import internals
from ..support.errors import PruningError


def finish_loading(
    model: PreTrainedModel, info: LoadStateDictInfo, fill_in: Callable[[], LoadStateDictInfo]
) -> LoadStateDictInfo:
    """After any checkpoint's tensors are read. `fill_in` is transformers' own last step, which draws those it lacks."""
    if not hasattr(model.config, KEY):
        return fill_in()
    read_record(model)
    for name, saved, wanted in sorted(info.mismatched_keys):
        if not _is_of_head(model, name):
            raise PruningError(f"The checkpoint's {name} is {list(saved)}, and its config implies {list(wanted)}.")
    if info.conversion_errors:
        raise PruningError(f"The checkpoint lacks parts of {min(info.conversion_errors)}, or their shapes disagree.")
    info = fill_in()
    for name in sorted(info.missing_keys):
        if not _may_be_missing(model, name):
            raise PruningError(f"The checkpoint lacks the tensor {name}.")
    watch_state_loading(model)
    pending_of(model)  # a checkpoint from the middle of training still needs its callback
    if all(map(_holds_plain_values, model.parameters())):
        restore_masks(model)
    return info


def _holds_plain_values(tensor: nn.Parameter) -> bool:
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


class CompactLoader(HfQuantizer):
    requires_calibration = True
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def update_attn_implementation(self, config: Any) -> Any:
        check_depth(config)
        internals.drop_experts_implementation(config, NAME)
        return config

    update_tp_plan = update_attn_implementation  # the hook that older releases of transformers call there

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        read_record(model)  # it may be newer than the layout
        apply_layout(model, self.quantization_config)
        self._conversions = bitmask_conversions(model)
        if checkpoint_files:
            _check_tensors(model, _read_shapes(model, checkpoint_files), self.quantization_config)

    def update_weight_conversions(self, *_: Any) -> list[Any]:
        """A compact checkpoint has the model's own names, so none of the family's conversions applies."""
        return self._conversions

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        internals.clear_quantized_flags(model)
        prepare_for_saving(model)
        return model


def _read_shapes(model: Any, files: Sequence[str]) -> dict[str, list[int]]:
    """Names go without the base model's prefix, also if this model has no head."""
    return {name.removeprefix(f"{model.base_model_prefix}."): shape for name, shape in saved_shapes(files).items()}


def _check_tensors(model: Any, saved: dict[str, list[int]], layout: CompactLayout) -> None:
    """transformers checks no shapes for a quantizer, and knows nothing of bitmasks."""
    tied = {stored_name(model, a): stored_name(model, b) for a, b in model.all_tied_weights_keys.items()}
    tied |= {source: name for name, source in tied.items() if name in saved}
    for name, tensor in model.state_dict(keep_vars=True).items():
        key = stored_name(model, name)
        expected = {key: list(tensor.shape)}
        if key in layout.bitmasks:
            expected = {key: saved.get(key, [-1])[:1], key + bitmask.SUFFIX: [-(-tensor.numel() // 8)]}
        for stored, shape in expected.items():
            if stored in saved:
                if saved[stored] != shape and not _is_of_head(model, name):
                    raise PruningError(f"The checkpoint's {stored} is {saved[stored]}, and its config implies {shape}.")
            elif tied.get(key) not in saved and not _may_be_missing(model, name):
                raise PruningError(f"The checkpoint lacks the tensor {stored}.")
