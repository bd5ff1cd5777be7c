"""A fast tokenizer's rules, as the `tokenizers` library saves them: what must stay, and the rules for fewer tokens."""

import collections
import copy
import json
import re
from collections.abc import Callable, Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..record.history import JsonObject
from ..support.errors import PruningError

_KINDS = ("BPE", "WordPiece", "Unigram")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class TokenizerRules:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None or type(backend.model).__name__ not in _KINDS:
            raise PruningError(
                f"Cannot trim the vocabulary of a {type(tokenizer).__name__}: only fast tokenizers of the kinds "
                f"{', '.join(_KINDS)} can be rewritten."
            )
        self._rules: JsonObject = json.loads(backend.to_str())
        self._model: JsonObject = self._rules["model"]
        vocabulary = self._model["vocab"]
        is_scored = isinstance(vocabulary, list)
        #: Each token's text, by its id. Some ids may have none.
        self.pieces: dict[int, str] = (
            {index: piece for index, (piece, _) in enumerate(vocabulary)}
            if is_scored
            else {index: piece for piece, index in vocabulary.items()}
        )
        self._scores: list[float] = [score for _, score in vocabulary] if is_scored else []
        self.pieces |= {token["id"]: token["content"] for token in self._rules["added_tokens"]}
        self._prefix = self._model.get("continuing_subword_prefix") or ""
        self._suffix = self._model.get("end_of_word_suffix") or ""
        #: The ids of each merge's two parts, and of its result.
        self._merges: list[tuple[int, int, int]] = [
            (vocabulary[left], vocabulary[right], vocabulary[left + right[len(self._prefix) :]])
            for left, right in self._model.get("merges", ())
        ]

    def parts(self) -> dict[int, list[int]]:
        """For each token of BPE, the tokens that it is merged from. It cannot be reached without them."""
        parts: dict[int, list[int]] = collections.defaultdict(list)
        for *pair, merged in self._merges:
            parts[merged] += [part for part in pair if part != merged]
        return dict(parts)

    def ranks(self, size: int) -> np.ndarray:
        """Each id's place from the commonest token down, by the scores, the merges or the order of the vocabulary."""
        keys = np.arange(size, dtype=float)
        if self._scores:
            keys[: len(self._scores)] = np.negative(self._scores)
        for place, (_, _, merged) in reversed(list(enumerate(self._merges))):
            keys[merged] = place
        return keys.argsort(kind="stable").argsort()

    def required(self) -> set[int]:
        """The added and special tokens, and those that spell any text that could be spelt before."""
        ids = {token["id"] for token in self._rules["added_tokens"]}
        _change_ids(copy.deepcopy({**self._rules, "model": {"unk_id": self._model.get("unk_id")}}), ids.add)
        known = set(self.pieces.values())
        merged = {merge[2] for merge in self._merges}
        for index, piece in self.pieces.items():
            if (
                piece == self._model.get("unk_token")
                or _BYTE.fullmatch(piece)
                or (index not in merged and not self._can_be_spelt(piece, known))
            ):
                ids.add(index)
        if self._scores:  # an unknown character's score follows from the lowest
            ids.add(int(np.argmin(self._scores)))
        return ids

    def _can_be_spelt(self, piece: str, known: set[str]) -> bool:
        """Whether it has several characters, each of which is a token in its place in a word."""
        letters = piece.removeprefix(self._prefix).removesuffix(self._suffix)
        first = letters[:1] if not piece.startswith(self._prefix) else self._prefix + letters[:1]
        return len(letters) > 1 and first in known and all(self._prefix + letter in known for letter in letters[1:])

    def trimmed(self, kept: Sequence[int]) -> str:
        """The text of a tokenizer.json with only these tokens, which are in order, numbered from 0."""
        new_ids = {old: new for new, old in enumerate(kept)}
        rules = copy.deepcopy({**self._rules, "model": {**self._model, "vocab": None, "merges": None}})
        _change_ids(rules, new_ids.__getitem__)
        model, vocabulary = rules["model"], self._model["vocab"]
        if self._scores:
            model["vocab"] = [entry for index, entry in enumerate(vocabulary) if index in new_ids]
        else:
            model["vocab"] = {piece: new_ids[index] for piece, index in vocabulary.items() if index in new_ids}
        if "merges" in self._model:
            merges = zip(self._model["merges"], self._merges, strict=True)
            model["merges"] = [pair for pair, ids in merges if all(index in new_ids for index in ids)]
        else:
            del model["merges"]
        return json.dumps(rules)


def _change_ids(rules: JsonObject, change: Callable[[int], object]) -> None:
    """Change, in place, each id outside the vocabulary itself."""
    for token in rules["added_tokens"]:
        token["id"] = change(token["id"])
    if rules["model"].get("unk_id") is not None:
        rules["model"]["unk_id"] = change(rules["model"]["unk_id"])
    if rules["padding"]:
        rules["padding"]["pad_id"] = change(rules["padding"]["pad_id"])
    outer = rules["post_processor"] or {}
    for processor in outer.get("processors", [outer]):
        for token in processor.get("special_tokens", {}).values():
            token["ids"] = list(map(change, token["ids"]))
        for key in processor.keys() & {"sep", "cls"}:
            processor[key][1] = change(processor[key][1])
