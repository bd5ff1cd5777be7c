"""Loading compact checkpoints through plain `from_pretrained`: exactly, or not at all."""

import re
from collections.abc import Sequence
from typing import Any

from transformers.quantizers import HfQuantizer

from ..checkpoint import bitmask
from ..checkpoint.layout import NAME, CompactLayout, apply_layout, bitmask_conversions, check_depth, prepare_for_saving
from ..checkpoint.record import read_record, stored_name, watch_state_loading
from ..checkpoint.shards import saved_shapes
from ..runtime.zeros import keep_zeros
from ..support import internals
from ..support.errors import PruningError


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
        watch_state_loading(model)
        for name, tensor in model.named_parameters():
            if stored_name(model, name) in self.quantization_config.bitmasks and not tensor.is_meta:
                owner, _dot, attribute = name.rpartition(".")
                keep_zeros(model.get_submodule(owner), attribute)
        return model


def _read_shapes(model: Any, files: Sequence[str]) -> dict[str, list[int]]:
    """Names go without the base model's prefix, also if this model has no head."""
    return {name.removeprefix(f"{model.base_model_prefix}."): shape for name, shape in saved_shapes(files).items()}


def _check_tensors(model: Any, saved: dict[str, list[int]], layout: CompactLayout) -> None:
    """transformers would fill a missing tensor with random values. Only a new head may be missing."""
    same_head = type(model).__name__ in (model.config.architectures or [type(model).__name__])
    body = {id(tensor) for tensor in model.base_model.state_dict(keep_vars=True).values()}
    tied = {stored_name(model, a): stored_name(model, b) for a, b in model.all_tied_weights_keys.items()}
    tied |= {source: name for name, source in tied.items() if name in saved}
    optional = internals.optional_key_patterns(model)
    for name, tensor in model.state_dict(keep_vars=True).items():
        key = stored_name(model, name)
        expected = {key: list(tensor.shape)}
        if key in layout.bitmasks:
            expected = {key: saved.get(key, [-1])[:1], key + bitmask.SUFFIX: [-(-tensor.numel() // 8)]}
        for stored, shape in expected.items():
            if stored in saved:
                if saved[stored] != shape and id(tensor) in body:
                    raise PruningError(f"The checkpoint's {stored} is {saved[stored]}, and its config implies {shape}.")
            elif (same_head or id(tensor) in body) and not (
                tied.get(key) in saved or any(re.search(pattern, name) for pattern in optional)
            ):
                raise PruningError(f"The checkpoint lacks the tensor {stored}.")
