"""The files beside a model's weights that still apply once it is pruned.

They are chosen by name, so that neither exports of the unpruned weights nor data that lies in the folder travel along.
"""

import glob
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from ..data.sources import is_hub_id
from ..support.errors import PruningError
from ..support.files import save_tensors
from ..support.internals import optional_file
from ..support.sentence import pipeline_of
from ..support.trimmed import TRIMMED_TOKENIZER
from .unloaded import CODE_KEYS

Processor: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin
LICENCE_FILES = (
    *("LICEN[CS]E*", "*[-_]LICEN[CS]E", "*[-_]LICEN[CS]E.*", "NOTICE*", "COPYING*", "USE_POLICY*"),
    *(name + suffix for name in ("[Ll]icen[cs]e", "[Nn]otice") for suffix in ("", ".txt", ".md")),
)
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("vocab.txt", "merges.txt", "normalizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("spm.model", "tekken.json", "chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", *TOKENIZER_FILES),
    *(f"*_tokenizer/{name}" for name in TOKENIZER_FILES),  # a processor's second tokenizer
)
#: sentence-transformers lists here the modules, such as pooling, that follow the model. Each has a folder.
MODULES_NAME = "modules.json"
SENTENCE_SETTINGS_NAME = "config_sentence_transformers.json"
_EMBEDDER_MODULES = {"Pooling", "WeightedLayerPooling", "Dense", "Normalize", "LayerNorm", "Dropout"}
_PIPELINE_FILES = (MODULES_NAME, SENTENCE_SETTINGS_NAME, "sentence_*_config.json")
_PICKLE, _SAFETENSORS = "pytorch_model.bin", "model.safetensors"


def files_in(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    """The files that match any of the patterns, by their names within the folder."""
    matches = (file for pattern in patterns for file in folder.glob(pattern))
    return {file.relative_to(folder).as_posix(): file for file in matches if file.is_file()}


def companions_of(model: PreTrainedModel, with_processor: bool, with_pipeline: bool = True) -> dict[str, Path]:
    """The companions in the folder or repository that the model was loaded from. Those on the Hub are downloaded."""
    origin = model.config.name_or_path
    with_processor &= TRIMMED_TOKENIZER.get(model) is None  # those files hold the old vocabulary
    patterns = [*LICENCE_FILES, *(PROCESSOR_FILES if with_processor else ())]
    folder = _local_copy(origin, ["config.json", *patterns, *_PIPELINE_FILES])
    if folder is None or not (folder / "config.json").is_file():
        return {}
    files = files_in(folder, patterns)
    saved_as = json.loads((folder / "config.json").read_bytes()).get("architectures") or ()
    if with_pipeline and (model.base_model is model or type(model).__name__ in saved_as):  # they fit no new head
        _local_copy(origin, _module_patterns(folder))
        files |= pipeline_files(folder)
    return files


def pipeline_files(folder: Path) -> dict[str, Path]:
    """What sentence-transformers reads beside the model."""
    files = files_in(folder, [*_PIPELINE_FILES, *_module_patterns(folder)])
    for path, kind in _modules(folder).items():
        if not kind.endswith("Normalize") and not any(name.startswith(f"{path}/") for name in files):
            raise PruningError(f"{folder / MODULES_NAME} lists the module {path!r}, whose files are missing.")
    unused = {name for name, file in files.items() if file.name == _PICKLE and file.with_name(_SAFETENSORS).exists()}
    return {name: file for name, file in files.items() if name not in unused}


def embedder_modules(name: str) -> dict[str, str]:
    """For a sentence embedder, the class name of each module that follows the model, by its folder. Else nothing.

    A model with modules of its own making, or other than those that pool and project, does not count as one.
    """
    file = optional_file(name, MODULES_NAME) if os.path.isdir(name) or is_hub_id(name) else None
    types = _modules(Path(file).parent) if file else {}
    kinds = {path: kind.rpartition(".")[2] for path, kind in types.items() if kind.startswith("sentence_transformers.")}
    is_known = len(kinds) == len(types) and set(kinds.values()) <= _EMBEDDER_MODULES
    return kinds if is_known and "Pooling" in kinds.values() else {}


def unknown_modules(model: PreTrainedModel) -> list[str]:
    """The class names of the sentence-transformers modules after the model that do more than pool and project."""
    if pipeline := pipeline_of(model):
        kinds = [type(module).__name__ for module in pipeline.following]
    else:
        folder = _local_copy(model.config.name_or_path, [MODULES_NAME])
        kinds = [kind.rpartition(".")[2] for kind in (_modules(folder).values() if folder else ())]
    return [kind for kind in kinds if kind not in _EMBEDDER_MODULES]


def save_companions(files: Mapping[str, Path], processor: Processor | None, folder: Path) -> None:
    """Copy the files into the folder, and save the tokenizer or processor over them."""
    for name, file in files.items():
        place = folder / name
        place.parent.mkdir(parents=True, exist_ok=True)
        if place.name == _PICKLE:
            state = torch.load(file, map_location="cpu", weights_only=True)
            save_tensors(state, place.with_name(_SAFETENSORS), {"format": "pt"})
        else:
            shutil.copyfile(file, place)
    if processor is not None:
        processor.save_pretrained(folder)
    if not any(folder.glob("*.py")):
        for file in files_in(folder, ["*processor_config.json", "tokenizer_config.json"]).values():
            _drop_code_keys(file)


def _drop_code_keys(file: Path) -> None:
    text = file.read_text(encoding="utf-8")
    settings = json.loads(text, object_hook=lambda part: {key: part[key] for key in part if key not in CODE_KEYS})
    if settings != json.loads(text):
        file.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _modules(folder: Path) -> dict[str, str]:
    """The type of each sentence-transformers module that has a folder of its own, by that folder's name."""
    file = folder / MODULES_NAME
    if not file.is_file():
        return {}
    try:
        modules = {Path(row["path"]).as_posix(): str(row["type"]) for row in json.loads(file.read_bytes())}
    except (ValueError, KeyError, TypeError) as error:
        raise PruningError(f"Cannot read {file}, which should list modules by path and type: {error!r}") from error
    for path in modules:
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise PruningError(f"{file} lists the module {path!r}, which is outside the model's folder.")
    return {path: kind for path, kind in modules.items() if path != "."}


def _module_patterns(folder: Path) -> list[str]:
    names = ("*config.json", _SAFETENSORS, _PICKLE)
    return [f"{glob.escape(path)}/{depth}{name}" for path in _modules(folder) for depth in ("", "*/") for name in names]


def _local_copy(origin: str, patterns: list[str]) -> Path | None:
    """The model's folder or, for one on the Hub, its folder in the cache, into which these files are fetched."""
    if os.path.isdir(origin):
        return Path(origin)
    if not patterns or not is_hub_id(origin):
        return None
    try:
        return Path(snapshot_download(origin, allow_patterns=patterns))
    except (LocalEntryNotFoundError, RepositoryNotFoundError):  # out of reach, the model is what the cache holds of it
        config = try_to_load_from_cache(origin, "config.json")
        return Path(config).parent if isinstance(config, str) else None
    except Exception as error:  # the Hub client and its HTTP library share no base class
        raise PruningError(f"Cannot fetch the files that go with {origin!r}: {error}") from error
