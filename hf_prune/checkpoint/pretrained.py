"""Loading a model by name, with the head that it was saved with."""

import contextlib
import copy
import math
import mmap
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers import PreTrainedConfig, PreTrainedModel

from ..offloading.borrowing import take_over_offloaded
from ..support.errors import PruningError
from ..support.files import default_folder
from ..support.internals import optional_file
from ..support.sentence import PIPELINE
from .companions import Processor, embedder_modules
from .shards import saved_shapes, weight_files

#: A config may ask for this many times the stored values, so that a missing head is named as such.
_SLACK = 2
_MOST_LAYERS = 10_000
#: Tensors between these sizes in bytes get their own memory pages. malloc does that itself for larger ones.
_OWN_PAGES = (1 << 12, 1 << 25)
_PROCESSOR_FILES = ("tokenizer_config.json", "tokenizer.json", "preprocessor_config.json", "processor_config.json")


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise PruningError(f"There is no folder {name!r}.")
    try:
        yield
    except PruningError:
        raise
    except Exception as error:  # transformers, safetensors and the Hub client share no base class
        raise PruningError(f"Cannot load the model {name!r}: {error}") from error


def load_config(name: str) -> PreTrainedConfig:
    with _loading(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_model(name: str, head: type[transformers.AutoModel] | None = None, **options: object) -> PreTrainedModel:
    """Load it exactly: a tensor that the checkpoint lacks is an error here, not a warning.

    `head` is an Auto class to load it with. Then the head's own tensors may be new.
    """
    with _loading(name):
        _check_size(name, config := load_config(name))
        options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}  # so that our error names them
        model, info = (head or _model_class(config)).from_pretrained(name, trust_remote_code=False, **options)
        if head:
            body = f"{model.base_model_prefix}."
            info["missing_keys"] = [key for key in info["missing_keys"] if key.startswith(body) and "pooler" not in key]
        for key in _unused_tensors(model).intersection(info["missing_keys"]):
            torch.nn.init.zeros_(model.get_parameter(key))  # and not random, so that each load gives the same model
        _check_complete(name, info | {"missing_keys": set(info["missing_keys"]) - _unused_tensors(model)})
    return model


def _unused_tensors(model: PreTrainedModel) -> set[str]:
    """Published checkpoints lack these, which no prediction reads: wav2vec2's training mask, and TrOCR's pooler."""
    pooler = ("encoder.pooler.",) if isinstance(model.config, transformers.VisionEncoderDecoderConfig) else ()
    return {key for key, _ in model.named_parameters() if key.endswith("masked_spec_embed") or key.startswith(pooler)}


def load_on_disk(
    name: str | os.PathLike[str], device: torch.device | str = "cpu", folder: str | os.PathLike[str] | None = None
) -> PreTrainedModel:
    """Load a model that may be larger than memory, to prune and save as any other. Its weights stay on disk.

    Args:
        name: A folder or a Hub id, with safetensors weights.
        device: Where it runs. Each module borrows its weights for each call.
        folder: For a working copy of the weights. Default: in the Hugging Face cache.
    """
    name, folder = os.fspath(name), Path(folder or default_folder()).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with _loading(name), tempfile.TemporaryDirectory(dir=folder, prefix=".offload-") as offloaded:
        _check_size(name, config := load_config(name))
        if not weight_files(name):
            raise PruningError(f"{name!r} has no safetensors weights, which keeping them on disk needs.")
        # transformers would map all the files at once, and all that it converts would stay in memory until the end.
        files = [safe_open(file, framework="pt", backend="pread") for file in weight_files(name)]
        state = {key: _LazyTensor(file.get_slice(key)) for file in files for key in file.offset_keys()}
        dtype = config.dtype or next(t.dtype for part in state.values() if (t := part[...]).is_floating_point())
        options = {"dtype": dtype, "device_map": {"": "disk"}, "offload_folder": offloaded, "output_loading_info": True}
        model, info = _model_class(config).from_pretrained(None, config=config, state_dict=state, **options)
        _check_complete(name, info)
        model.name_or_path = model.config.name_or_path = name
        if model.can_generate() and optional_file(name, "generation_config.json"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)
        take_over_offloaded(model, device, folder)
    return model


def with_pipeline(model: PreTrainedModel) -> PreTrainedModel:
    """If the model was loaded from a sentence embedder's folder or repository, give it that embedder's modules."""
    with _loading(name := model.config.name_or_path):
        if embedder_modules(name):
            from .sentence import load_pipeline

            PIPELINE.set(model, load_pipeline(name, model))
    return model


class _LazyTensor:
    """A tensor in a file. It is read into pages of its own, because malloc would not return freed memory."""

    def __init__(self, part: Any) -> None:
        self._part, self.get_dtype, self.get_shape = part, part.get_dtype, part.get_shape

    def __getitem__(self, index: object) -> torch.Tensor:
        values = self._part[index]
        if not _OWN_PAGES[0] <= values.nbytes <= _OWN_PAGES[1]:
            return values
        return torch.frombuffer(mmap.mmap(-1, values.nbytes), dtype=values.dtype).view(values.shape).copy_(values)


def check_depth(config: PreTrainedConfig) -> None:
    """Even without storage, a model takes time and memory to build for each layer."""
    depth = getattr(config.get_text_config(decoder=True), "num_hidden_layers", None)
    if isinstance(depth, int) and depth > _MOST_LAYERS:
        raise PruningError(f"The config asks for {depth:,} layers, over the limit of {_MOST_LAYERS:,}.")


def _check_size(name: str, config: PreTrainedConfig) -> None:
    """transformers would allocate whatever the config asks for before it saw that the files disagree."""
    check_depth(config)
    files = weight_files(name)
    if not files or getattr(config, "quantization_config", None):  # our loader checks its own, and others pack tensors
        return
    stored = sum(map(math.prod, saved_shapes(files).values()))
    with torch.device("meta"):
        wanted = _model_class(config)(copy.deepcopy(config)).num_parameters()
    if wanted > _SLACK * stored:
        raise PruningError(f"The config of {name!r} asks for {wanted:,} parameters, and its files hold {stored:,}.")


def _check_complete(name: str, info: Mapping[str, Any]) -> None:
    if info["mismatched_keys"]:
        key, saved, wanted = min(info["mismatched_keys"])
        raise PruningError(f"In {name!r}, {key} is {list(saved)}, and the config implies {list(wanted)}.")
    if info["missing_keys"]:
        raise PruningError(f"{name!r} lacks tensors, among them {min(info['missing_keys'])}.")


def _model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    for architecture in config.architectures or ():
        if ("For" in architecture or "Head" in architecture) and embedder_modules(config.name_or_path):
            continue  # many embedders still name the head of the model that they were trained from
        model_class = getattr(transformers, architecture, None)
        if isinstance(model_class, type) and issubclass(model_class, PreTrainedModel):
            return model_class
    classes = transformers.MODEL_MAPPING[type(config)]
    return classes[0] if isinstance(classes, tuple) else classes


def load_processor(name: str) -> Processor | None:
    """The tokenizer or processor saved with a model, or None."""
    with _loading(name):
        if not any(optional_file(name, file) for file in _PROCESSOR_FILES):
            return None
    try:
        return transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (ValueError, ImportError) as error:
        raise PruningError(f"Cannot load the tokenizer or processor of {name!r}: {error}") from error
