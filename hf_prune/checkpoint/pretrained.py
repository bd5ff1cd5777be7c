"""Loading a model by name, with the head that it was saved with."""

import contextlib
import json
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.utils import cached_file

from ..errors import PruningError
from ..files import default_folder
from ..runtime.offload import take_over_offloaded

#: The sizes in bytes that are worth it, and that malloc does not map by itself.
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


def load_config(name: str) -> Any:
    with _loading(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_model(name: str, **options: Any) -> Any:
    """Load it exactly: a tensor that the checkpoint lacks is an error here, not a warning."""
    with _loading(name):
        return _whole(name, *_auto_class(load_config(name)).from_pretrained(name, output_loading_info=True, **options))


def load_on_disk(
    name: str | os.PathLike[str], device: torch.device | str = "cpu", folder: str | os.PathLike[str] | None = None
) -> Any:
    """Load a model that may be larger than memory, to prune and save as any other. Its weights stay on disk.

    Args:
        name: A folder or a Hub id, with safetensors weights.
        device: Where it runs. Each module borrows its weights for each call.
        folder: For a working copy of the weights. Default: in the Hugging Face cache.
    """
    name, folder = os.fspath(name), Path(folder or default_folder()).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with _loading(name), tempfile.TemporaryDirectory(dir=folder, prefix=".offload-") as offloaded:
        config = load_config(name)
        # transformers would map all the files at once, and all that it converts would stay in memory until the end.
        files = [safe_open(file, framework="pt", backend="pread") for file in _weight_files(name)]
        state = {key: _Unread(file.get_slice(key)) for file in files for key in file.offset_keys()}
        options = {"device_map": {"": "disk"}, "offload_folder": offloaded, "output_loading_info": True}
        dtype = config.dtype or next(t.dtype for part in state.values() if (t := part[...]).is_floating_point())
        model_class = _auto_class(config)
        model_class = transformers.MODEL_MAPPING[type(config)] if model_class is transformers.AutoModel else model_class
        model = _whole(
            name, *model_class.from_pretrained(None, config=config, state_dict=state, dtype=dtype, **options)
        )
        model.name_or_path = model.config.name_or_path = name
        if model.can_generate() and _find(name, "generation_config.json"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)
        take_over_offloaded(model, device, folder)
    return model


class _Unread:
    """A tensor in a file. It is read into pages of its own, for malloc would keep what thousands of experts free."""

    def __init__(self, part: Any) -> None:
        self._part, self.get_dtype, self.get_shape = part, part.get_dtype, part.get_shape

    def __getitem__(self, index: Any) -> torch.Tensor:
        values = self._part[index]
        if not _OWN_PAGES[0] <= values.nbytes <= _OWN_PAGES[1]:
            return values
        return torch.frombuffer(mmap.mmap(-1, values.nbytes), dtype=values.dtype).view(values.shape).copy_(values)


def _find(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def _weight_files(name: str) -> list[str]:
    if single := _find(name, "model.safetensors"):
        return [single]
    index = json.loads(Path(cached_file(name, "model.safetensors.index.json")).read_bytes())
    return [cached_file(name, file) for file in sorted(set(index["weight_map"].values()))]


def _whole(name: str, model: Any, info: Any) -> Any:
    if info["missing_keys"]:
        raise PruningError(f"{name!r} lacks tensors, among them {min(info['missing_keys'])}.")
    return model


def _auto_class(config: Any) -> Any:
    for architecture in config.architectures or ():
        model_class = getattr(transformers, architecture, None)
        if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
            return model_class
    return transformers.AutoModel


def load_processor(name: str) -> Any:
    """The tokenizer or processor saved with a model, or None."""
    with _loading(name):
        if not any(_find(name, file) for file in _PROCESSOR_FILES):
            return None
    try:
        return transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (ValueError, ImportError) as error:
        raise PruningError(f"Cannot load the tokenizer or processor of {name!r}: {error}") from error
