"""Digests that tell whether a model or a tokenizer is the one that something was measured on."""

import hashlib
import json
from typing import Any

import torch
import transformers
from torch import nn

from ..offloading.paging import release
from ..runtime.running import input_device
from ..support.cache import digest
from .record import KEY

_SAMPLED_VALUES = 4096
_NOT_IN_KEY = {KEY, "training", "name_or_path", "_name_or_path", "architectures", "hf_device_map", "model_tags"}
_NOT_IN_KEY.add("is_swiglu")  # compact experts find it out when they first decode


def fingerprint(model: nn.Module) -> str:
    """A digest of every parameter's shape and of a sample of its values, the same in fp32 and in bf16."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(repr(tuple(parameter.shape)).encode())
        if not parameter.is_meta:
            sample = parameter.detach().flatten()[:: parameter.numel() // _SAMPLED_VALUES | 1]
            digest.update(sample.to("cpu", torch.bfloat16).float().numpy().tobytes())
            release(parameter)
    return digest.hexdigest()


def model_key(model: Any) -> str:
    """Covers every weight, the configs, each module's plain settings, the kind of device and the libraries."""

    def settings(values: dict[str, Any]) -> str:
        return repr(sorted((key, repr(value)) for key, value in values.items() if key not in _NOT_IN_KEY))

    def is_plain(value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            return bool(value) and all(map(is_plain, value.values() if isinstance(value, dict) else value))
        return isinstance(value, int | float | str)

    configs: list[Any] = [getattr(model, name, None) for name in ("config", "generation_config")]
    return digest(
        [*model.named_parameters(), *model.named_buffers()],
        [settings(config.to_dict()) for config in configs if hasattr(config, "to_dict")],
        [(type(m).__name__, settings({k: v for k, v in vars(m).items() if is_plain(v)})) for m in model.modules()],
        (input_device(model).type, torch.__version__, transformers.__version__),
    )


def tokenizer_key(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else {"vocabulary": sorted(tokenizer.get_vocab().items())}
    last_call = {"padding": None, "truncation": None}
    return digest({**rules, **last_call}, tokenizer.special_tokens_map, tokenizer.chat_template)
