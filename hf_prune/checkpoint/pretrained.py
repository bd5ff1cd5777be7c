"""Loading a model by name, with the head that it was saved with."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from ..errors import PruningError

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
        model, info = _auto_class(load_config(name)).from_pretrained(name, output_loading_info=True, **options)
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
        if not any(cached_file(name, file, _raise_exceptions_for_missing_entries=False) for file in _PROCESSOR_FILES):
            return None
    try:
        return transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (ValueError, ImportError) as error:
        raise PruningError(f"Cannot load the tokenizer or processor of {name!r}: {error}") from error
