"""Every use of a private attribute of transformers, accelerate or lm-eval. `tests/test_internals.py` pins each one."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightTransform, rename_source_key
from transformers.utils import cached_file

from . import state


def _unhooked_copy(module: nn.Module) -> Any:
    """A shallow copy that runs its class's own forward."""
    twin, left_out = copy.copy(module), ("forward", "_old_forward", "_hf_hook", state.ATTRIBUTE)
    twin.__dict__ = {name: value for name, value in vars(module).items() if name not in left_out}
    return twin


def plain_activation(function: Any) -> Any:
    """The activation without the Hub kernel that transformers may have swapped in for it."""
    swapped = hasattr(function, "kernel_layer_name") and "forward" in vars(function)
    return _unhooked_copy(function) if swapped and not function.state_dict() else function


def _shell(experts: nn.Module) -> Any:
    """The experts' settings and child modules, with none of their own weights."""
    shell = _unhooked_copy(experts)
    shell._parameters = {}
    shell._modules = {name: plain_activation(child) for name, child in experts._modules.items()}
    return shell


def gate_function(experts: nn.Module) -> Callable[[Tensor], Tensor]:
    """Return the family's own map from gate and up to activations, holding none of the experts' weights."""
    return _shell(experts)._apply_gate


def post_norm_function(experts: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the family's own norm of outputs, given each row's expert. It reads the experts' child modules."""
    return _shell(experts)._apply_post_expert_norm


def saved_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The buffers that a checkpoint holds, by name."""
    for name, buffer in model.named_buffers():
        owner, _, attribute = name.rpartition(".")
        if attribute not in model.get_submodule(owner)._non_persistent_buffers_set:
            yield name, buffer


def added_to_forward(module: nn.Module) -> Iterator[object]:
    """The hooks that run when the module is called, and its `forward` if that is not its class's."""
    everywhere = nn.modules.module
    yield from (*everywhere._global_forward_pre_hooks.values(), *everywhere._global_forward_hooks.values())
    yield from (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if hook := vars(module).get("_hf_hook"):
        yield from getattr(hook, "hooks", [hook])
    for name in ("forward", "_old_forward"):
        if name in vars(module) and getattr(vars(module)[name], "__func__", None) is not type(module).forward:
            yield vars(module)[name]


def device_hooks(module: nn.Module) -> list[Any]:
    """The hooks by which accelerate moves the module's inputs, and fetches its weights if they are offloaded."""
    hook = vars(module).get("_hf_hook")
    return [part for part in getattr(hook, "hooks", [hook]) if hasattr(part, "execution_device")]


def attention_implementation(model: PreTrainedModel) -> str | None:
    return model.config.get_text_config()._attn_implementation


def current_forward(module: nn.Module) -> Callable[..., Any]:
    """The module's forward, inside any accelerate hook."""
    return vars(module).get("_old_forward", module.forward)


def _forward_slot(module: nn.Module) -> str:
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def set_forward(module: nn.Module, forward: Callable[..., object]) -> None:
    """From now on, calls of the module go to `forward`. Under an accelerate hook, the hook still runs."""
    vars(module)[_forward_slot(module)] = forward


@contextlib.contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., object]) -> Iterator[None]:
    """The same, within this context."""
    slot = _forward_slot(module)
    previous = vars(module).get(slot)
    vars(module)[slot] = forward
    try:
        yield
    finally:
        del vars(module)[slot]
        if previous is not None:
            vars(module)[slot] = previous


@contextlib.contextmanager
def without_hub_kernels(model: nn.Module) -> Iterator[None]:
    """Within this context the model runs its plain modules, for the Hub's kernels may have no gradient."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if vars(module).get("_use_kernels"):  # or `train()` and `eval()` would swap them in again
                stack.callback(setattr, module, "_use_kernels", True)
                vars(module)["_use_kernels"] = False
            for layer in (module, *vars(module).get("_kernel_funcs", {}).values()):
                forward, plain = current_forward(layer), MethodType(type(layer).forward, layer)
                if hasattr(layer, "kernel_layer_name") and isinstance(forward, MethodType) and forward != plain:
                    stack.enter_context(replaced_forward(layer, plain))
        yield


def wrap_end_of_loading(wrapper: Callable[..., object]) -> None:
    """Have `from_pretrained` call `wrapper(model, loading_info, step)` in place of its step after reading tensors."""
    step = PreTrainedModel._finalize_model_loading

    def wrapped(model: PreTrainedModel, load_config: object, loading_info: object) -> object:
        return wrapper(model, loading_info, lambda: step(model, load_config, loading_info))

    PreTrainedModel._finalize_model_loading = staticmethod(wrapped)


def wrap_choice_of_quantizer(wrapper: Callable[..., object]) -> None:
    """Have `from_pretrained` call `wrapper(config, requested, step)` in place of its step that picks a quantizer."""
    step = modeling_utils.get_hf_quantizer

    def wrapped(config: PreTrainedConfig, requested: object, *args: object, **options: object) -> object:
        return wrapper(config, requested, lambda: step(config, requested, *args, **options))

    modeling_utils.get_hf_quantizer = wrapped


def size_static_caches_lazily(applies_to: Callable[[nn.Module], bool]) -> None:
    """For such models `generate` sizes a static cache by the first keys that each layer stores, not by the config."""
    step = getattr(GenerationMixin, "_get_static_cache_init_shape", None)
    if step is not None:
        GenerationMixin._get_static_cache_init_shape = lambda self: None if applies_to(self) else step(self)


def weight_conversions(model: PreTrainedModel) -> list[WeightTransform]:
    """Return the conversions between the model's tensors and those that `save_pretrained` writes."""
    conversions = getattr(model, "_weight_conversions", None)
    return get_model_conversion_mapping(model, add_legacy=False) if conversions is None else conversions


def set_weight_conversions(model: PreTrainedModel, conversions: list[WeightTransform] | None) -> None:
    """Make `save_pretrained` write the model's own tensor names, but for these conversions. None: the family's."""
    model._weight_conversions = conversions


def is_part_of_loaded_model(model: PreTrainedModel) -> bool:
    """Whether `from_pretrained` built the model only as part of another class's: it marks just the one it returns."""
    other_class = type(model).__name__ not in (model.config.architectures or [type(model).__name__])
    return other_class and bool(model.config.name_or_path) and not hasattr(model, "_weight_conversions")


def to_model_names(model: PreTrainedModel, saved: dict[str, Tensor]) -> None:
    """Convert, in place, tensors as `save_pretrained` wrote them to the model's own, as `from_pretrained` would."""
    own = model.state_dict(keep_vars=True)
    conversions = weight_conversions(model)
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    renamings = [conversion for conversion in conversions if conversion not in converters]
    jobs: dict[str, WeightConverter] = {}
    for key in sorted(saved, key=lambda name: [part.zfill(9) for part in name.split(".")]):
        if key in own and getattr(saved[key], "shape", None) == getattr(own[key], "shape", None):
            continue
        name, pattern = rename_source_key(key, renamings, converters)
        if name in own and pattern is not None:
            if name not in jobs:
                jobs[name] = copy.deepcopy(next(c for c in converters if pattern in c.source_patterns))
            jobs[name].add_tensor(name, key, pattern, saved.pop(key))
        elif name in own:
            saved[name] = saved.pop(key)
    for name, job in jobs.items():
        for key, value in job.convert(name, model=model, config=model.config).items():
            saved[key] = value[0] if isinstance(value, list) else value


def call_first(callback: object) -> None:
    """From inside one of a Trainer callback's events: have later events reach it before the loggers.

    Callbacks get no handle on the Trainer, and what a later one adds to `logs` reaches no `report_to` integration.
    """
    frame = inspect.currentframe()
    while frame is not None:
        handler = frame.f_locals.get("self") if frame.f_code.co_name == "call_event" else None
        if handler is not None and callback in handler.callbacks:
            handler.callbacks = [callback, *(other for other in handler.callbacks if other is not callback)]
            return
        frame = frame.f_back


def drop_experts_implementation(config: PreTrainedConfig, name: str) -> None:
    """Return a config, and its sub-configs, from the experts implementation `name` to the default one."""
    if config._experts_implementation == name:
        config._experts_implementation = None


def clear_quantized_flags(model: PreTrainedModel) -> None:
    """Undo the marks of a load through a quantizer, which make Trainer and `.half()` refuse the model."""
    model.is_quantized = False
    del model.hf_quantizer, model.quantization_method
    for module in model.modules():
        vars(getattr(module, "config", module)).pop("_is_quantized", None)


def optional_key_patterns(model: PreTrainedModel) -> list[str]:
    """Return regular expressions for the tensors that a complete checkpoint of this model may lack."""
    return [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]


def rename_tied_weights(model: nn.Module, names: Mapping[str, str]) -> None:
    """Keep parameters tied, in loading and saving, that now have these other names."""
    for prefix, part in model.named_modules():
        if isinstance(part, PreTrainedModel):
            start = f"{prefix}." if prefix else ""
            own = {
                old.removeprefix(start): new.removeprefix(start) for old, new in names.items() if old.startswith(start)
            }
            part.all_tied_weights_keys = {own.get(a, a): own.get(b, b) for a, b in part.all_tied_weights_keys.items()}
            part._tied_weights_keys = dict(part.all_tied_weights_keys)


def reinitialise(model: PreTrainedModel) -> None:
    """Draw all weights afresh. transformers passes over whatever it has marked as initialised or loaded."""
    for item in (*model.modules(), *model.parameters(), *model.buffers()):
        vars(item).pop("_is_hf_initialized", None)
    model.initialize_weights()


def optional_file(model_name: str, file: str) -> str | None:
    """The path of a file of a model in a folder or on the Hub, or None if it has no such file."""
    return cached_file(model_name, file, _raise_exceptions_for_missing_entries=False)


def read_task_file(path: Path, functions: bool) -> dict[str, Any]:
    """An lm-eval task file, with what it includes. With `functions`, the code that it names is imported."""
    from lm_eval.tasks._yaml_loader import load_yaml

    return load_yaml(path, resolve_func=functions)
