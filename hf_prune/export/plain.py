"""Refusing a checkpoint that is quantized already, for each runtime quantises in its own way."""

from transformers import PreTrainedConfig

from ..layouts.stored import NAME
from ..support.errors import PruningError


def check_plain(config: PreTrainedConfig) -> None:
    entry = getattr(config, "quantization_config", None) or {}
    if (method := entry.get("quant_method", NAME)) != NAME or entry.get("packed"):
        raise PruningError(f"This model is quantized by {method}. Export the plain one, with --quantize.")
