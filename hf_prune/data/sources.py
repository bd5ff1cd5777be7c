"""Where data comes from: lists, files, folders, data sets, the Hub, and weighted mixes of them."""

import dataclasses
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from huggingface_hub.utils import HFValidationError, validate_repo_id

from ..support.checks import Settings
from ..support.errors import PruningError
from .files import data_files, is_data_file, local_copy
from .media import Medium, medium_of, undecoded
from .python_corpus import python_corpus
from .readers import pick_split, read_path, read_split

BUILT_IN = ("python", "python:held-out")
#: How many of a list's items are looked at, to tell a list of sources from one of texts.
_ITEMS_LOOKED_AT = 100


@dataclass
class TextSource(Settings):
    """One source of data, and how to read it.

    Args:
        data: Texts, chats, images or clips, a file or folder, a `datasets` data set, a Hub data set id, or "python".
        weight: Its share of the samples in a mix.
        column: The column with the text, chat messages, caption or transcript. Default: the one with a usual name.
        template: Builds the text from several columns, as in "Q: {question} A: {answer}".
        name: The configuration of a Hub data set. It may also follow the id, as in "allenai/c4:en".
        split: The split of a Hub data set, a `DatasetDict` or a folder. Default: "train", if there are several.
        copy_of: The id of the Hub data set that `data` is a copy of, for a model card to name in its place.
    """

    data: Any
    weight: float = 1.0
    column: str | None = None
    template: str | None = None
    name: str | None = None
    split: str | None = None
    copy_of: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.weight, int | float) or not 0 < self.weight < math.inf:
            raise PruningError(f"The weight of {self.label} must be a positive number, not {self.weight!r}.")
        if isinstance(self.data, str) and self.name is None and not os.path.exists(self.data):
            hub_id, _, name = self.data.partition(":")
            if name and "/" in hub_id and is_hub_id(hub_id):
                self.data, self.name = hub_id, name

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.data, str) and self.data in BUILT_IN

    @property
    def is_on_hub(self) -> bool:
        return isinstance(self.data, str) and not self.is_built_in and is_hub_id(self.data)

    @property
    def label(self) -> str:
        """What to call it in a message."""
        return repr(os.fspath(self.data)) if isinstance(self.data, str | os.PathLike) else "the given data"


DEFAULT_MIX = (
    TextSource("allenai/c4", weight=28, name="en"),
    TextSource("Salesforce/wikitext", weight=16, name="wikitext-2-raw-v1", split="validation"),
    TextSource("openai/gsm8k", weight=14, name="main", template="Q: {question} A: {answer}"),
    TextSource("google-research-datasets/mbpp", weight=6, name="full", template="{text}\n{code}"),
)


def as_mix(data: object) -> list[TextSource]:
    """Turn any description of text into a flat list of sources. The built-in corpus becomes its prose and its code."""
    sources = []
    for source in unexpanded_mix(data):
        if source.is_built_in:
            halves = python_corpus(held_out=source.data != "python")
            sources += [dataclasses.replace(source, data=half, weight=source.weight / 2) for half in halves]
        else:
            sources.append(source)
    return sources


def unexpanded_mix(data: object) -> list[TextSource]:
    """The same, with the built-in corpus as one source."""
    if type(data) is dict and all(isinstance(weight, int | float) for weight in data.values()):
        data = list(data.items())
        if not data:
            raise PruningError("The mix of texts is empty.")
    if _lists_sources(data):
        return [part for item in data for part in _listed_in(_as_source(item))]
    return _listed_in(data if isinstance(data, TextSource) else TextSource(data))


def _listed_in(source: TextSource) -> list[TextSource]:
    """A source that is a list of sources gives each its options, and a share of its weight."""
    if not _lists_sources(source.data):
        return [source]
    parts = unexpanded_mix(source.data)
    options = {key: getattr(source, key) for key in ("column", "template", "name", "split") if getattr(source, key)}
    scale = source.weight / sum(part.weight for part in parts)
    return [dataclasses.replace(part, weight=part.weight * scale, **options) for part in parts]


def _lists_sources(data: object) -> TypeGuard[Iterable[object]]:
    """If half of a list's items are sources then all are, so that a mistyped one is an error and not a text."""
    items = data[:_ITEMS_LOOKED_AT] if isinstance(data, list | tuple) else []
    return 2 * sum(map(_is_source, items)) >= len(items) > 0


def _is_source(item: object) -> bool:
    if medium_of(item[0] if isinstance(item, tuple) and item else item):
        return False
    if isinstance(item, str):
        exists = any(map(str.isalnum, item)) and os.path.exists(os.path.expanduser(item))
        is_one_word = re.fullmatch(r"\S+", item) and "://" not in item
        return exists or item in BUILT_IN or bool(is_one_word and ("/" in item or is_data_file(Path(item))))
    is_pair = isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], int | float)
    return is_pair or isinstance(item, TextSource | os.PathLike) or hasattr(item, "column_names")


def _as_source(item: object) -> TextSource:
    return item if isinstance(item, TextSource) else TextSource(*item) if isinstance(item, tuple) else TextSource(item)


def is_indexed(table: Iterable[object]) -> TypeGuard[Sequence[object]]:
    return isinstance(table, Sized) and hasattr(table, "__getitem__")


def open_tables(source: TextSource, media: Collection[Medium] = (), media_only: bool = False) -> list[Iterable[object]]:
    """Return the source's rows, as one table for each kind of file in it. `read_path` explains the options."""
    data = source.data
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if os.fspath(data) and os.path.exists(path):
            return list(map(undecoded, read_path(path, source.split, media, media_only)))
        data = _load_from_hub(source, streaming=True)
    if not isinstance(data, Mapping):
        if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
            raise PruningError(f"Expected texts, a file, a folder or a data set, not {data!r:.80}.")
        return [undecoded(data)]
    if not all(hasattr(table, "column_names") for table in data.values()):
        raise PruningError("A dict must map sources to weights. Put a batch of model inputs in a list.")
    return [undecoded(pick_split(data, source.split, source.label))]


def open_split(name: str | os.PathLike[str], split: str | None, root: str | None = None, streaming: bool = True) -> Any:
    """One table: a file, or a split of a folder or of a Hub data set. `root` is a folder of local copies.

    Images and clips come as paths or bytes, for `encode_rows`, `read_image` and `read_audio`.
    """
    source = located(TextSource(name, split=split), root)
    if source.is_on_hub:
        return undecoded(pick_split(_load_from_hub(source, streaming), split, source.label))
    return undecoded(read_split(source.data, split))


def located(source: TextSource, root: str | os.PathLike[str] | None) -> TextSource:
    """With a `root` of local copies, the copy of a source that is on the Hub."""
    if root is None or not source.is_on_hub:
        return source
    folder, split = local_copy(root, source.data), source.split or "train"
    data_files(folder, split)  # a missing split is refused now, before a model is loaded
    return dataclasses.replace(source, data=folder, split=split, copy_of=source.data)


def is_hub_id(name: str) -> bool:
    """Whether the name could be that of a Hub repository, and is not that of anything here."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return not (is_data_file(Path(name)) or medium_of(name) or os.path.exists(name))


def _load_from_hub(source: TextSource, streaming: bool) -> Any:
    import datasets

    if not is_hub_id(source.data):
        raise PruningError(
            f"{source.label[:200]} is not a file or folder. To pass text itself, put it in a list with other texts, or "
            'in a row: [{"text": ...}].'
        )
    try:
        return datasets.load_dataset(source.data, source.name, streaming=streaming)
    except Exception as error:  # the Hub client, its HTTP library and datasets share no base class
        if isinstance(error, ValueError) and re.search("Config name is missing|BuilderConfig", str(error)):
            raise PruningError(
                f"{source.label} needs the name of one of its configurations, as in {source.data}:NAME. {error}"
            ) from error
        raise PruningError(
            f"{source.label} is not a file or folder, and the Hub cannot be reached or has no such data set "
            f"({type(error).__name__}: {error}). Give a file or a folder instead. For text, "
            'calibration="python" needs no network.'
        ) from error
