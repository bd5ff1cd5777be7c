"""Where text comes from: lists, files, folders, data sets, the Hub, and weighted mixes of them."""

import dataclasses
import glob
import math
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import PruningError
from .python_corpus import python_corpus

_TABLE = {"keep_default_na": False, "index_col": False, "skipinitialspace": True}
#: For each file ending, the method of `datasets.Dataset` that reads it, and its options.
_READERS: dict[str, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys((".txt", ".md", ".rst", ".py"), ("from_text", {"encoding": "utf-8-sig", "keep_linebreaks": True})),
    **dict.fromkeys((".json", ".jsonl"), ("from_json", {})),
    ".csv": ("from_csv", _TABLE),
    ".tsv": ("from_csv", {**_TABLE, "sep": "\t"}),
    ".parquet": ("from_parquet", {}),
}
BUILT_IN = ("python", "python:held-out")
#: The folders of the local copies that are not named as their Hub data set is.
_FOLDERS = {"wikitext": "wikitext2", "ai2_arc": "arc_easy"}


@dataclass
class TextSource:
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
    is_file = isinstance(item, str) and _ending(Path(item)) in _READERS and os.path.isfile(item)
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
        data = _read_path(path) if os.fspath(data) and os.path.exists(path) else [_stream_hub(source)]
    else:
        data = [data]
    return [_pick_split(table, source) if isinstance(table, Mapping) else table for table in data]


def _pick_split(splits: Mapping[str, Any], source: TextSource) -> Iterable[Any]:
    if not all(hasattr(table, "column_names") for table in splits.values()):
        raise PruningError("A dict must map sources to weights. Put a batch of model inputs in a list.")
    if source.split not in splits and (len(splits) > 1 or source.split != TextSource.split):
        raise PruningError(f"{source.label} has the splits {list(splits)}. Choose one with TextSource(..., split=).")
    return splits[source.split if source.split in splits else next(iter(splits))]


def _ending(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix


def local_copy(root: str | os.PathLike[str], hub_id: str) -> Path:
    """The folder in `root` that stands in for a Hub data set."""
    name = hub_id.rpartition("/")[2]
    folder = Path(root, _FOLDERS.get(name, name)).expanduser()
    if not folder.is_dir():
        raise PruningError(f"There is no folder {str(folder)!r}, for the local copy of {hub_id}.")
    return folder


def located(source: TextSource, root: str | os.PathLike[str] | None) -> TextSource:
    """With a `root` of local copies, the copy of a source that is on the Hub."""
    if root is None or not isinstance(source.data, str) or source.data in BUILT_IN or not is_hub_id(source.data):
        return source
    files = _split_files(local_copy(root, source.data))
    if source.split not in files:
        raise PruningError(f"The local copy of {source.data} has the splits {list(files)}, not {source.split!r}.")
    return dataclasses.replace(source, data=files[source.split], copy_of=source.data)


def _split_files(folder: Path) -> dict[str, Path]:
    files = (file for file in sorted(folder.iterdir()) if _ending(file) in _READERS and _ending(file) != ".md")
    return {file.name.partition(".")[0]: file for file in files}


def read_splits(data: str | os.PathLike[str]) -> dict[str, Any]:
    """The tables in a folder, each under its file's name, or one file as the split "test"."""
    path = Path(data).expanduser()
    if not path.exists():
        raise PruningError(f"There is no file or folder {str(path)!r}.")
    return {
        split: _read_path(file)[0] for split, file in (_split_files(path) if path.is_dir() else {"test": path}).items()
    }


def _read_path(path: Path) -> list[Any]:
    import datasets

    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return [datasets.load_from_disk(str(path))]
    inside = (file for file in sorted(path.rglob("*")) if not any(p[0] == "." for p in file.relative_to(path).parts))
    files = [file for file in (inside if path.is_dir() else [path]) if file.is_file() and _ending(file) in _READERS]
    if not files:
        raise PruningError(f"{str(path)!r} holds no file that ends in one of {', '.join(_READERS)}.")
    tables = []
    for ending in dict.fromkeys(map(_ending, files)):
        reader, options = _READERS[ending]
        names = [glob.escape(str(file.resolve())) for file in files if _ending(file) == ending]
        try:
            with warnings.catch_warnings():
                # pandas only warns when a row has more cells than the header, and drops the rest of its text.
                warnings.filterwarnings("error", "Length of header")
                tables.append(getattr(datasets.Dataset, reader)(names, **options))
        except Exception as error:  # each reader has errors of its own
            cause = error.__cause__ or error if any(file.stat().st_size for file in files) else "it is empty."
            hint = " It needs its header first, and quotes around text with separators." if reader == "from_csv" else ""
            raise PruningError(f"Cannot read {str(path)!r} as {ending}: {cause}{hint}") from error
    return tables


def is_hub_id(name: str) -> bool:
    """Whether the name could be that of a Hub repository, and is not that of anything here."""
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return _ending(Path(name)) not in _READERS and not os.path.exists(name)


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
