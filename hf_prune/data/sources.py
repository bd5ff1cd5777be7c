"""Where text comes from: lists, files, folders, data sets, the Hub, and weighted mixes of them."""

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..support.checks import Settings
from ..support.errors import PruningError
from .python_corpus import python_corpus
from .readers import is_data_file, local_copy, read_path, split_files

BUILT_IN = ("python", "python:held-out")


@dataclass
class TextSource(Settings):
    """One source of text, and how to read it.

    Args:
        data: Strings or conversations, a file or folder, a `datasets` data set, a Hub data set id, or "python".
        weight: Its share of the samples in a mix.
        column: The column with the text or the chat messages. Default: the one with a usual name, or the only one.
        template: Builds the text from several columns, as in "Q: {question} A: {answer}".
        name: The configuration of a Hub data set.
        split: The split of a Hub data set or of a `DatasetDict`.
        copy_of: The id of the Hub data set that `data` is a copy of, for a model card to name in its place.
    """

    data: Any
    weight: float = 1.0
    column: str | None = None
    template: str | None = None
    name: str | None = None
    split: str = "train"
    copy_of: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.weight, int | float) or not 0 < self.weight < math.inf:
            raise PruningError(f"The weight of {self.label} must be a positive number, not {self.weight!r}.")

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


def as_mix(data: Any) -> list[TextSource]:
    """Turn any description of text into a flat list of sources."""
    return [part for source in unexpanded_mix(data) for part in _expand(source)]


def unexpanded_mix(data: Any) -> list[TextSource]:
    """The same, with the built-in corpus as one source."""
    if isinstance(data, TextSource):
        sources = [data]
    elif type(data) is dict and all(isinstance(weight, int | float) for weight in data.values()):
        sources = [TextSource(source, weight) for source, weight in data.items()]
    elif isinstance(data, list | tuple) and data and all(map(_is_source, data)):
        sources = [_as_source(item) for item in data]
    else:
        sources = [TextSource(data)]
    if not sources:
        raise PruningError("The mix of texts is empty.")
    return sources


def _is_source(item: Any) -> bool:
    is_pair = isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], int | float)
    is_file = isinstance(item, str) and is_data_file(Path(item)) and os.path.isfile(item)
    return is_file or is_pair or isinstance(item, TextSource | os.PathLike) or hasattr(item, "column_names")


def _as_source(item: Any) -> TextSource:
    return item if isinstance(item, TextSource) else TextSource(*item) if isinstance(item, tuple) else TextSource(item)


def _expand(source: TextSource) -> list[TextSource]:
    if isinstance(source.data, str) and source.data in BUILT_IN:
        halves = python_corpus(held_out=source.data != "python")
        return [dataclasses.replace(source, data=half, weight=source.weight / 2) for half in halves]
    return [source]


def open_tables(source: TextSource) -> list[Iterable[Any]]:
    """Return the source's rows, as one table for each kind of file in it."""
    data = source.data
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        data = read_path(path) if os.fspath(data) and os.path.exists(path) else [_stream_hub(source)]
    else:
        data = [data]
    return [_pick_split(table, source) if isinstance(table, Mapping) else table for table in data]


def _pick_split(splits: Mapping[str, Any], source: TextSource) -> Iterable[Any]:
    if not all(hasattr(table, "column_names") for table in splits.values()):
        raise PruningError("A dict must map sources to weights. Put a batch of model inputs in a list.")
    if source.split not in splits and (len(splits) > 1 or source.split != TextSource.split):
        raise PruningError(f"{source.label} has the splits {list(splits)}. Choose one with TextSource(..., split=).")
    return splits[source.split if source.split in splits else next(iter(splits))]


def located(source: TextSource, root: str | os.PathLike[str] | None) -> TextSource:
    """With a `root` of local copies, the copy of a source that is on the Hub."""
    if root is None or not isinstance(source.data, str) or source.data in BUILT_IN or not is_hub_id(source.data):
        return source
    files = split_files(local_copy(root, source.data))
    if source.split not in files:
        raise PruningError(f"The local copy of {source.data} has the splits {list(files)}, not {source.split!r}.")
    return dataclasses.replace(source, data=files[source.split], copy_of=source.data)


def is_hub_id(name: str) -> bool:
    """Whether the name could be that of a Hub repository, and is not that of anything here."""
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return not is_data_file(Path(name)) and not os.path.exists(name)


def _stream_hub(source: TextSource) -> Any:
    import datasets

    if not is_hub_id(source.data):
        raise PruningError(f"{source.label[:200]} is not a file or folder. To pass text itself, put it in a list.")
    try:
        return datasets.load_dataset(source.data, source.name, streaming=True)
    except Exception as error:  # the Hub client, its HTTP library and datasets share no base class
        raise PruningError(
            f"{source.label} is not a file or folder, and the Hub cannot be reached or has no such data set "
            f'({type(error).__name__}: {error}). Pass your own text as calibration=, or use calibration="python".'
        ) from error
