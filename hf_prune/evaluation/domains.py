"""The texts to evaluate on: their names, and their chunks, which are cached."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from ..checkpoint.fingerprints import tokenizer_key
from ..data.files import data_files, is_saved_data_set
from ..data.naming import name_data
from ..data.processors import context_length, resolve_tokenizer
from ..data.sources import TextSource, located, unexpanded_mix
from ..support.cache import Cache
from .language import text_chunks

#: Change it when the same source would give other chunks.
_CACHE_NAME = "chunks-2"


def named_texts(texts: object) -> dict[str, object]:
    """A mapping of names to texts as it is; anything else, a mix by weights included, as one domain."""
    if texts is None:
        return {}
    if type(texts) is dict and not any(isinstance(value, int | float) for value in texts.values()):
        return {str(name): text for name, text in texts.items()}
    return {" + ".join(source["name"] for source in name_data(texts)): texts}


def domain_chunks(
    model: nn.Module,
    text: object,
    tokenizer: object,
    cache: Cache,
    local_data: str | os.PathLike[str] | None,
    settings: Mapping[str, int],
) -> list[Tensor]:
    """`settings` are `samples`, `length` and `seed`. Text on the Hub is read once, and a file again if it changes."""
    if isinstance(text, Tensor) or (isinstance(text, list) and text and isinstance(text[0], Tensor)):
        return list(text)
    sources = [located(source, local_data) for source in unexpanded_mix(text)]
    tokenizer = resolve_tokenizer(model, tokenizer)

    def draw() -> dict[str, Tensor]:
        return {str(index): chunk for index, chunk in enumerate(text_chunks(model, sources, tokenizer, **settings))}

    if all(isinstance(source.data, str | os.PathLike) and not source.is_built_in for source in sources):
        key = (_CACHE_NAME, list(map(_source_key, sources)), settings, context_length(model), tokenizer_key(tokenizer))
        chunks = cache.tensors(key, draw)
    else:
        chunks = draw()
    return [chunks[str(index)].clone() for index in range(len(chunks))]


def _source_key(source: TextSource) -> object:
    path = Path(source.data).expanduser()
    digests = {}
    if os.path.exists(path):
        for file in sorted(path.rglob("*.arrow")) if is_saved_data_set(path) else data_files(path, source.split):
            with file.open("rb") as stream:
                digests[str(file)] = hashlib.file_digest(stream, "sha256").hexdigest()
    return dataclasses.asdict(source), digests
