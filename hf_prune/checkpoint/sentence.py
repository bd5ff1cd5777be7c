"""Loading the modules that a sentence-transformers model has around its transformers model.

sentence-transformers is slow to import, so import this only for such a model.
"""

import json
from pathlib import Path

from sentence_transformers.sentence_transformer import modules
from torch import nn
from transformers import PreTrainedModel

from ..support.errors import PruningError
from ..support.internals import optional_file
from ..support.sentence import Pipeline
from .companions import SENTENCE_SETTINGS_NAME, embedder_modules

_ACTIVATIONS = {f"{kind.__module__}.{kind.__name__}" for kind in vars(nn).values() if isinstance(kind, type)}


class _AroundLoadedModel(modules.Transformer):
    def _load_model(self, *_: object, loaded: PreTrainedModel, **__: object) -> PreTrainedModel:  # type: ignore[override]
        return loaded


def load_pipeline(name: str, model: PreTrainedModel) -> Pipeline:
    """`model` is the one in the folder or repository `name`, which is not loaded again."""
    file = optional_file(name, SENTENCE_SETTINGS_NAME)
    settings = json.loads(Path(file).read_bytes()) if file else {}
    following = [_load_module(name, path, kind) for path, kind in embedder_modules(name).items()]
    prompts = settings.get("prompts") or {}
    prompt = prompts.get(settings.get("default_prompt_name"))
    first = _AroundLoadedModel.load(name, model_kwargs={"loaded": model})
    return Pipeline(first, following, prompt, settings.get("truncate_dim"), list(prompts.values()))


def _load_module(name: str, path: str, kind: str) -> nn.Module:
    module_class = getattr(modules, kind)
    activation = module_class.load_config(name, subfolder=path).get("activation_function")
    if activation is not None and activation not in _ACTIVATIONS:  # sentence-transformers would import it by name
        raise PruningError(f"In {name!r}, {path} names the activation {activation!r}, which is not one of torch.nn's.")
    return module_class.load(name, subfolder=path)
