"""Digests that tell whether a model or a tokenizer is the one that something was measured on."""

import functools
import hashlib
import json
import re
import uuid
from collections.abc import Iterator

import torch
import transformers
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..offloading.paging import release
from ..record.history import KEY
from ..runtime.running import input_device
from ..support import internals
from ..support.cache import digest
from ..support.sentence import embedder_of

_SAMPLED_VALUES = 4096
_VALUES_AT_ONCE = 1 << 20
_NOT_IN_KEY = {KEY, "training", "name_or_path", "_name_or_path", "architectures", "hf_device_map", "model_tags"}
_NOT_IN_KEY.add("is_swiglu")  # compact experts find it out when they first decode
#: Entries of a config that loading, saving or a Trainer may change, and that have no effect on predictions.
_INCIDENTAL = re.compile(
    rf"{KEY}|_.*|architectures|auto_map|dtype|transformers_version|quantization_config|.*_implementation|use_cache"
    r"|return_dict|output_(attentions|hidden_states|router_logits)|problem_type|.*(dropout|pdrop|nextn|mtp).*"
)
SAMPLING_SETTINGS = {"do_sample", "temperature", "top_k", "top_p", "min_p"}
#: Settings of a generation config that have no effect on greedy decoding of a set number of tokens.
NOT_FOR_GREEDY_DECODING = SAMPLING_SETTINGS | {
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "use_cache", "cache_implementation"),
    *("output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"),
}


def fingerprint(model: PreTrainedModel, generating: bool = False) -> str:
    """Covers every weight and saved buffer, and the config. It is the same in fp32 and in bf16, and after a reload.

    Its parts are joined by dashes: a sample of the weights, which is all that the oldest files hold; the whole model;
    and, with `generating`, the settings that greedy answers depend on.
    """
    sample, whole = hashlib.sha256(), xxhash.xxh3_128()
    for tensor in _with_values(model, model.named_parameters()):
        sample.update(repr(tuple(tensor.shape)).encode())
        if not tensor.is_meta:
            values = tensor.flatten()[:: tensor.numel() // _SAMPLED_VALUES | 1]
            sample.update(values.to("cpu", torch.bfloat16).float().numpy().tobytes())
            whole.update(values_digest(tensor))
    for tensor in _with_values(model, internals.saved_buffers(model)):
        whole.update(b"" if tensor.is_meta else values_digest(tensor))
    if isinstance(model, PreTrainedModel) or hasattr(model, "get_base_model"):
        whole.update(config_digest(model.config, model.can_generate()).encode())
    parts = [sample.hexdigest(), whole.hexdigest()]
    if generating and (config := getattr(model, "generation_config", None)):
        settings = config.to_diff_dict()
        parts.append(digest({key: settings[key] for key in sorted(settings.keys() - NOT_FOR_GREEDY_DECODING)}))
    return "-".join(parts)


def matches(saved: str, current: str) -> bool:
    """Whether all the parts of a saved fingerprint are the same in the current one."""
    return f"{current}-".startswith(f"{saved}-")


def _with_values(model: nn.Module, named: Iterator[tuple[str, Tensor]]) -> Iterator[Tensor]:
    """The tensors, with those that accelerate has offloaded read back one at a time."""
    for name, tensor in named:
        if isinstance(tensor, torch.sparse.SparseSemiStructuredTensor):
            tensor = tensor.to_dense()
        if tensor.is_meta:
            if name in getattr(model, "all_tied_weights_keys", ()):
                continue
            owner, _, attribute = name.rpartition(".")
            for hook in internals.device_hooks(model.get_submodule(owner)):
                if hook.offload:
                    tensor = hook.weights_map[attribute].to(tensor.dtype)
        yield tensor.detach()


def values_digest(tensor: Tensor) -> bytes:
    """A digest of all a tensor's values, with floats rounded to bf16."""
    result = xxhash.xxh3_128()
    for part in tensor.detach().flatten().split(_VALUES_AT_ONCE):
        if part.is_floating_point():
            part = part.to(torch.bfloat16) + 0.0  # a masked weight may be -0.0, and load as 0.0
        result.update(part.cpu().contiguous().view(torch.uint8).numpy().data)
        release(tensor)
    return result.digest()


def config_digest(config: PreTrainedConfig, generates: bool) -> str:
    """Covers the entries that are not at their defaults, so that those a newer transformers adds change nothing."""
    entries: dict[str, object] = {}
    for key, value in config.to_dict().items():
        if _INCIDENTAL.fullmatch(key) or (generates and key in ("pad_token_id", "bos_token_id", "eos_token_id")):
            continue
        if isinstance(inner := vars(config).get(key), PreTrainedConfig):
            entries[key] = config_digest(inner, generates)
        elif _as_saved(value) != _as_saved(getattr(type(config), key, None)):
            entries[key] = _as_saved(value)
    return digest(sorted(entries.items()))


def _as_saved(value: object) -> str:
    """JSON that is the same after a reload, which makes lists of tuples and text of keys."""
    return json.dumps(json.loads(json.dumps(value, default=str)), sort_keys=True)


def has_user_hooks(model: nn.Module) -> bool:
    """Whether code that no digest can cover takes part in the forward pass: a hook, or a replaced `forward`."""

    def is_users(function: object) -> bool:
        while isinstance(function, functools.partial):
            function = function.func
        module = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        return module.partition(".")[0] not in ("hf_prune", "transformers", "accelerate")

    return any(is_users(function) for module in model.modules() for function in internals.added_to_forward(module))


def model_key(model: nn.Module) -> str:
    """Covers every weight, the configs, each module's plain settings, the kind of device and the libraries.

    A model with a user's hooks gets a new key each time.
    """
    if has_user_hooks(model):
        return uuid.uuid4().hex

    def settings(values: dict[str, object]) -> str:
        return repr(sorted((key, repr(value)) for key, value in values.items() if key not in _NOT_IN_KEY))

    def is_plain(value: object) -> bool:
        if isinstance(value, dict | list | tuple):
            return bool(value) and all(map(is_plain, value.values() if isinstance(value, dict) else value))
        return isinstance(value, int | float | str)

    configs = [getattr(model, name, None) for name in ("config", "generation_config")]
    device = input_device(model).type
    return digest(
        [*model.named_parameters(), *model.named_buffers()],
        [settings(config.to_dict()) for config in configs if config and hasattr(config, "to_dict")],
        [(type(m).__name__, settings({k: v for k, v in vars(m).items() if is_plain(v)})) for m in model.modules()],
        (device, torch.__version__, transformers.__version__),
        (torch.is_autocast_enabled(device), "_original_forward" in vars(model)),  # accelerate's mixed precision
        *(embedder.settings() if (embedder := embedder_of(model)) else ()),
    )


def tokenizer_key(tokenizer: PreTrainedTokenizerBase) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else {"vocabulary": sorted(tokenizer.get_vocab().items())}
    rules |= {"padding": None, "truncation": None}  # the backend remembers those of its last call
    return digest(rules, tokenizer.special_tokens_map, tokenizer.chat_template)
