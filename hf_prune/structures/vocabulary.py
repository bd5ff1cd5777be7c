"""The vocabulary: the rows of the embeddings and of the output head, and the token ids in the model's settings."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..data.processors import media_of
from ..record.history import Record
from ..support.errors import PruningError
from ..support.trimmed import VOCABULARY
from . import layers
from .base import Candidate, Slot
from .stock_config import ConfigChanges, Path, meta_model, paths, reconfigure
from .structure import Structure, recorded_targets, register_structure

#: The names of the settings that hold token ids, in a config or a generation config.
_ID_KEYS = re.compile(
    r".*token_(ids?|index)|(bos|eos|pad|unk|mask|sep|cls)_(id|idx|index)|.*suppress_tokens|.*_words_ids|sequence_bias"
)


@register_structure
class Vocabulary(Structure):
    """Tokens are counted, not watched, and the tokenizer changes too. So `engine/trimming.py` prunes them."""

    name = VOCABULARY
    trims_tokenizer = True
    mask_refusal = "A token whose embedding is zero is still in the tokenizer."

    def find(self, model: nn.Module) -> Sequence[Candidate]:
        return []


def trimmed_embeddings(record: Record) -> str | None:
    """The record's name for the embeddings, if the vocabulary was trimmed."""
    return next((name for name, history in record.targets.items() if history.kind == VOCABULARY), None)


class TokenTables:
    """All that holds a value for each token of a model, or names a token by its id.

    The constructor refuses a model in which they cannot be told.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, embeddings = _text_model(model)
        self.name = next(name for name, module in model.named_modules() if module is embeddings)
        self.size = len(embeddings.weight)
        self._size_keys = [path for path in paths(self.model.config, self.size) if "vocab_size" in str(path[-1])]
        #: Each tensor, with its dimension that runs over the tokens.
        self.slots = self._sized_by_vocabulary()
        found = {id(slot.tensor) for slot, _ in self.slots}
        head = self.model.get_output_embeddings()
        if id(embeddings.weight) not in found or (layers.is_linear(head) and id(head.weight) not in found):
            raise self.refusal("its config's vocab_size does not give the size of both its embeddings and its head")
        if any(id(slot.tensor) in found for target in recorded_targets(model) for slot in target.slots()):
            raise self.refusal("its head has been pruned. Trim the vocabulary first")
        for slot, _ in self.slots:
            if isinstance(slot.tensor, nn.Parameter) and (problem := layers.unusable(slot.module, slot.attribute)):
                raise self.refusal(problem)

    def refusal(self, reason: str) -> PruningError:
        return _refusal(self.model, reason)

    def _sized_by_vocabulary(self) -> list[tuple[Slot, int]]:
        """Found by building the model without storage, with one more token."""
        before, after = (meta_model(self.model, dict.fromkeys(self._size_keys, self.size + more)) for more in (0, 1))
        if before is None or after is None:
            raise self.refusal("its config does not build a model with another vocab_size")
        slots, present, larger = [], _tensors(self.model), _tensors(after)
        for name, tensor in _tensors(before).items():
            for dim, sizes in enumerate(zip(tensor.shape, larger[name].shape, strict=True)):
                if sizes[0] != sizes[1]:
                    if sizes != (self.size, self.size + 1) or name not in present:
                        raise self.refusal(f"{name} depends on vocab_size, and has no part for each token")
                    owner, _, attribute = name.rpartition(".")
                    slots.append((Slot(self.model.get_submodule(owner), attribute), dim))
        return slots

    @property
    def token_bytes(self) -> int:
        """What one token takes in a checkpoint."""
        return sum({id(slot.tensor): slot.tensor.nbytes for slot, _ in self.slots}.values()) // self.size

    def required(self) -> set[int]:
        """The ids that the settings name. RoBERTa counts positions from the padding id, so that must not move."""
        ids = {value for _, value in _ids_in(self.model.config)}
        for value in self._generation_settings().values():
            _map_ids(value, ids.add)
        for name, module in self.model.named_modules():
            if "position" in name.rpartition(".")[2] and isinstance(pad := vars(module).get("padding_idx"), int):
                ids.update(range(pad + 1))
        return ids & set(range(self.size))

    def _generation_settings(self) -> dict[str, object]:
        config = getattr(self.model, "generation_config", None)
        return {key: value for key, value in (vars(config) if config else {}).items() if _ID_KEYS.fullmatch(key)}

    def cut(self, kept: Sequence[int]) -> None:
        """Keep these tokens, which are in order. The model must have a config of its own."""
        model, new_ids = self.model, {old: new for new, old in enumerate(kept)}
        changes: ConfigChanges = {path: new_ids.get(value, value) for path, value in _ids_in(model.config)}
        reconfigure(model, changes | dict.fromkeys(self._size_keys, len(kept)))
        if settings := self._generation_settings():
            model.generation_config = copy.deepcopy(model.generation_config)  # so that an undo gets the old one back
            for key, value in settings.items():
                setattr(model.generation_config, key, _map_ids(value, lambda old: new_ids.get(old, old)))
        smaller: dict[int, Tensor] = {}
        for slot, dim, old in [(slot, dim, slot.tensor) for slot, dim in self.slots]:
            if id(old) in smaller:  # tied tensors stay one
                setattr(slot.module, slot.attribute, smaller[id(old)])
            else:
                rows = old.detach().index_select(dim, torch.tensor(kept, device=old.device))
                layers.replace_tensors(slot.module, {slot.attribute: rows})
                smaller[id(old)] = slot.tensor


def _refusal(model: nn.Module, reason: str) -> PruningError:
    return PruningError(f"Cannot trim the vocabulary of this {type(model).__name__}: {reason}.")


def _text_model(model: nn.Module) -> tuple[PreTrainedModel, nn.Embedding]:
    if not isinstance(model, PreTrainedModel):
        raise _refusal(model, "it is not a transformers model")
    if getattr(model, "is_quantized", False):
        raise _refusal(model, "it is quantized. Trim the plain model, then quantize it")
    if model.main_input_name != "input_ids" or media_of(model):
        raise _refusal(model, "it reads more than text, and the processors of such models rely on fixed token ids")
    try:
        embeddings = model.get_input_embeddings()
    except NotImplementedError:
        embeddings = None
    if not isinstance(embeddings, nn.Embedding):
        raise _refusal(model, "it has no single table of token embeddings")
    return model, embeddings


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def _ids_in(config: PreTrainedConfig) -> Iterator[tuple[Path, int]]:
    """Each token id in a config and its sub-configs, with the way to it."""
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            yield from (((key, *path), found) for path, found in _ids_in(value))
        elif _ID_KEYS.fullmatch(key):
            if type(value) is int:
                yield (key,), value
            elif isinstance(value, list):
                yield from (((key, index), item) for index, item in enumerate(value) if type(item) is int)


def _map_ids(value: Any, change: Callable[[int], object]) -> object:
    """The value with each whole number in it changed, at any depth."""
    if isinstance(value, list | tuple):
        return type(value)(_map_ids(item, change) for item in value)
    if isinstance(value, Mapping):  # sequence_bias may map tuples of ids to their biases
        return {_map_ids(ids, change): bias for ids, bias in value.items()}
    return change(value) if type(value) is int else value
