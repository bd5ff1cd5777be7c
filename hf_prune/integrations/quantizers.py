"""Loading a compact checkpoint through a real quantizer, which needs the `quantization_config` entry for itself."""

from collections.abc import Callable, Sequence

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightTransform
from transformers.quantizers import HfQuantizer

from ..checkpoint.shards import saved_shapes
from ..layouts.rebuilding import rebuild
from ..layouts.stored import BESIDE_QUANTIZER, NAME, StoredShapes, bitmask_conversions, prepare_for_saving
from ..record.history import read_record, stored_name
from ..support import internals
from ..support.errors import PruningError
from .loader import check_tensors, holds_plain_values, prepare_config


def choose_quantizer(config: PreTrainedConfig, requested: object, choose: Callable[[], tuple]) -> tuple:
    """`choose` is transformers' own step. It returns the quantizer, the config and the device map."""
    entry = getattr(config, "quantization_config", None)
    entry = entry.to_dict() if isinstance(entry, StoredShapes) else entry
    is_compact = isinstance(entry, dict) and entry.get("quant_method") == NAME
    if is_compact and requested is not None and not isinstance(requested, StoredShapes):
        setattr(config, BESIDE_QUANTIZER, entry)
        del config.quantization_config
    quantizer, config, device_map = choose()
    if hasattr(config, BESIDE_QUANTIZER):
        if quantizer is None:
            raise PruningError("The checkpoint is quantized by a method that transformers does not know.")
        prepare_config(config)
        _CompactSteps(quantizer, StoredShapes(**getattr(config, BESIDE_QUANTIZER)))
    return quantizer, config, device_map


class _CompactSteps:
    """The constructor puts these steps in the place of one quantizer's. Each of them calls the one it replaces."""

    def __init__(self, quantizer: HfQuantizer, stored: StoredShapes) -> None:
        if stored.packed:
            raise PruningError("This checkpoint is quantized already. Load it without a quantization_config.")
        if stored.gates:
            raise PruningError("This checkpoint's pruning is not finished. Finish it, then quantize.")
        self.quantizer, self.stock, self.stored = quantizer, type(quantizer), stored
        for step in (
            "preprocess_model",
            "update_weight_conversions",
            "postprocess_model",
            "remove_quantization_config",
        ):
            setattr(quantizer, step, getattr(self, step))

    def preprocess_model(self, model: PreTrainedModel, **options: Sequence[str]) -> None:
        read_record(model)  # it may be newer than the layout
        rebuild(model, self.stored)
        self.bitmasks = bitmask_conversions(model)
        self.shapes = {name: list(tensor.shape) for name, tensor in model.named_parameters()}
        if files := options.get("checkpoint_files"):
            if self.quantizer.pre_quantized:
                saved_shapes(files)  # only that they are whole: the quantizer has its own names and packing
            else:
                check_tensors(model, files, self.stored)
        keys = {*self.stored.experts, *self.stored.expert_counts}
        experts = {name: module for name, module in model.named_modules() if stored_name(model, name) in keys}
        self.stock.preprocess_model(self.quantizer, model=model, **options)
        for name, module in experts.items():
            tensors = (key for key, _ in module.named_parameters(name))
            is_replaced = module not in model.modules()
            if is_replaced or any(self.quantizer.param_needs_quantization(model, key) for key in tensors):
                raise PruningError(
                    f"{self.stock.__name__} cannot quantize the compact experts at {name}. Exclude them in its "
                    'config, or prune with layout="portable".'
                )

    def update_weight_conversions(self, _: object, *model: PreTrainedModel) -> list[WeightTransform]:
        """A compact checkpoint has the model's own names, so none of the family's conversions applies."""
        return [*self.bitmasks, *self.stock.update_weight_conversions(self.quantizer, [], *model)]

    def postprocess_model(self, model: PreTrainedModel, **options: object) -> PreTrainedModel:
        for name, tensor in model.named_parameters():
            has_true_shape = holds_plain_values(tensor) or hasattr(tensor, "__tensor_flatten__")  # others are packed
            shape = list(tensor.shape)
            if has_true_shape and (wanted := self.shapes.get(name, shape)) != shape:
                raise PruningError(f"The checkpoint's {name} is {shape}, and its config implies {wanted}.")
        if self.stored.bitmasks:  # quantized tensors are saved whole
            self.stored.bitmasks, self.bitmasks = [], []
            internals.set_weight_conversions(model, [])
        setattr(model.config, BESIDE_QUANTIZER, self.stored.to_dict())
        model.config.experts_implementation = NAME
        return self.stock.postprocess_model(self.quantizer, model, **options)

    def remove_quantization_config(self, model: PreTrainedModel) -> None:
        """A dequantized model is a plain compact one again."""
        self.stock.remove_quantization_config(self.quantizer, model)
        delattr(model.config, BESIDE_QUANTIZER)
        model.config.quantization_config = self.stored
        prepare_for_saving(model)
