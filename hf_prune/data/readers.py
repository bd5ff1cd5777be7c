"""Reading files and folders as tables. Every local file of data is read here.

Rows wait in temporary files that have no name. So a folder may be larger than memory, and no copy of its text
outlasts the process, as one in the cache of `datasets` would.
"""

from __future__ import annotations

import io
import itertools
import json
import mmap
import os
import statistics
import tempfile
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeAlias

from ..support.errors import MissingSplitError, PruningError, suggest
from .columns import by_plain_name, plain
from .conll import conll_rows, looks_like_conll
from .files import (
    COMPRESSIONS,
    CONLL_ENDINGS,
    JSON_ENDINGS,
    SEPARATORS,
    SPLITS,
    check_split,
    data_files,
    ending,
    is_about_the_data,
    is_data_file,
    is_plain_text,
    is_saved_data_set,
    split_files,
    split_of,
    visible_files,
)
from .folders import file_rows, file_splits, names_media, with_found_files, with_full_paths
from .formats import Row, csv_rows, decode, json_rows, text_rows
from .media import Medium, media_in, medium_of_file

if TYPE_CHECKING:
    from datasets import Dataset

Table: TypeAlias = "Rows | Dataset"
_BLOCK_ROWS = 32


class Rows:
    """A table whose cells, unlike those of a `Dataset`, may differ in type. Each row has every column."""

    def __init__(self, rows: Iterator[Row]) -> None:
        self._empty_row: Row = {}
        self._offsets, self._length = [0], 0
        with tempfile.TemporaryFile() as file:
            while block := list(itertools.islice(rows, _BLOCK_ROWS)):
                self._empty_row |= dict.fromkeys(itertools.chain(*block))
                self._offsets.append(self._offsets[-1] + file.write(json.dumps(block).encode()))
                self._length += len(block)
            self._bytes = _mapped(file) if self._length else b""
        self.column_names = list(self._empty_row)
        self._last_block: tuple[int, list[Row]] = (-1, [])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Row:
        number, place = divmod(range(self._length)[index], _BLOCK_ROWS)
        if self._last_block[0] != number:
            self._last_block = number, json.loads(self._bytes[self._offsets[number] : self._offsets[number + 1]])
        return self._empty_row | self._last_block[1][place]

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(self._length))


def _mapped(file: IO[bytes]) -> mmap.mmap:
    file.flush()
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def read_path(
    path: Path, split: str | None = None, media: Collection[Medium] = tuple(Medium), media_only: bool = False
) -> list[Table]:
    """A table for each kind of file, or one of a folder's files of these `media`. The cells of a CSV file are text.

    A folder may be one of texts with a few pictures among them. With `media_only` it is never read as that.
    """
    import datasets

    if is_saved_data_set(path):
        saved = datasets.load_from_disk(str(path))
        return [pick_split(saved, split, repr(str(path))) if isinstance(saved, Mapping) else saved]
    if media and (table := _read_media(path, split, media, media_only)):
        return [table]
    by_ending: dict[str, list[Path]] = {}
    for file in data_files(path, split):
        by_ending.setdefault(ending(file), []).append(file)
    return list(map(_read_table, by_ending.values()))


def _read_media(path: Path, split: str | None, media: Collection[Medium], media_only: bool) -> Rows | None:
    """The rows of the tables that list a folder's images or clips, or else a row for each. None if it has none."""
    everything = visible_files(path)
    files = [file for file in everything if medium_of_file(file) in media]
    if not files:
        return None
    folder = path if path.is_dir() else path.parent
    splits = file_splits(files, folder, split)
    stems = {file.with_suffix("") for file in files}  # a text or JSON file of the same name is about one file
    texts = [file for file in everything if is_data_file(file) and file.with_suffix("") not in stems]
    listings = [file for file in texts if not is_plain_text(file) and _lists_media(file)]
    if any(ending(file) == ".parquet" and file not in listings for file in texts):
        return None
    if texts and not (listings or media_only) and _is_mainly_text(path, split, texts, files, splits):
        return None
    by_path, rows = {os.path.abspath(file): name for file, name in splits.items()}, []
    for table in listings:
        listed = with_found_files(_listed_rows(table), files)
        rows += [_with_split(row, split_of(table, folder), by_path) for row in listed]
    listed_splits = {row.get("split") for row in rows}
    unlisted = [file for file in files if not rows or (file in splits and splits[file] not in listed_splits)]
    commonest = statistics.mode(map(medium_of_file, files))  # clips may have a cover, and photographs a voice note
    rows += file_rows([file for file in unlisted if medium_of_file(file) is commonest], folder, splits)
    names = list(dict.fromkeys(str(row["split"]) for row in rows if "split" in row))
    if split is not None and (names or (split not in SPLITS and path.is_dir())):
        check_split(split, names, path)
        rows = [row for row in rows if row.get("split") == split]
    elif "train" in names:
        rows = [row for row in rows if row.get("split") in ("train", None)]
    return Rows({key: value for key, value in row.items() if key != "split"} for row in rows)


def _is_mainly_text(
    folder: Path, split: str | None, texts: list[Path], media: list[Path], splits: Mapping[Path, str]
) -> bool:
    """Whether only texts make up the split or, if no split tells, whether they have more rows than there are media."""
    if split is not None:
        has_texts = split in split_files(folder)
        if has_texts or splits:
            return has_texts and split not in splits.values()
    rows = itertools.chain.from_iterable(_read_rows(file) for file in texts if not is_about_the_data(file))
    return any(True for _ in itertools.islice(rows, len(media), None))


def _lists_media(table: Path) -> bool:
    """Whether it is a folder's metadata, or else names a media file in its first rows."""
    if plain(table.name).startswith("metadata."):
        return True
    try:
        rows = [] if ending(table) == ".parquet" else list(itertools.islice(_read_rows(table), _BLOCK_ROWS))
    except PruningError:
        if split_of(table, table.parent) or ending(table) != ".json":
            raise
        return False  # a stray file
    return any(map(names_media, rows))


def _listed_rows(table: Path) -> Sequence[Row]:
    if ending(table) != ".parquet":
        return list(_read_table([table]))
    return [with_full_paths(row, table.parent) for row in _read_parquet([table]).to_list()]


def _with_split(row: Row, of_table: str | None, of_files: Mapping[str, str]) -> Row:
    """A row's split is in its own column, in the name of its table, or in the folder of its file."""
    own = plain(row.pop(by_plain_name(row).get("split", ""), "") or "")
    of_file = next((of_files.get(str(cell)) for medium in Medium for cell in media_in(row, medium)), None)
    split = own or of_table or of_file
    return {**row, "split": split} if split else row


def read_split(data: str | os.PathLike[str], split: str | None) -> Table:
    """One file, or one split of a folder, as a single table."""
    table, *others = read_path(Path(data).expanduser(), split)
    if others:
        raise PruningError(f"The split {split!r} of {os.fspath(data)!r} has files of several formats. Keep one.")
    return table


def read_splits(data: str | os.PathLike[str]) -> dict[str, Dataset]:
    """A folder's tables by split, or one file as the split "test". Columns of numbers in a CSV file are numbers."""
    path = Path(data).expanduser()
    splits = split_files(path) if path.is_dir() else {"test": data_files(path)}
    names = [name for name, files in splits.items() if not (path.is_dir() and is_plain_text(files[0]))]
    tables = {name: read_split(path, name) for name in names}
    try:
        return {name: _as_dataset(tables[name], find_numbers=ending(splits[name][0]) in SEPARATORS) for name in names}
    except (TypeError, ValueError) as error:
        raise PruningError(f"Each column of {str(path)!r} must hold one type of value: {error}") from error


def _as_dataset(table: Table, find_numbers: bool) -> Dataset:
    import pandas
    from datasets import Dataset

    if not isinstance(table, Rows):
        return table
    if not find_numbers:
        return Dataset.from_list(list(table))
    cells = io.StringIO(pandas.DataFrame(list(table)).to_csv(index=False))
    return Dataset.from_pandas(pandas.read_csv(cells, keep_default_na=False, low_memory=False))


def pick_split(splits: Mapping[str, Dataset], split: str | None, owner: str) -> Dataset:
    """The split of this name. By default "train", or the only one."""
    name = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if name not in splits:
        raise MissingSplitError(
            f"{owner} has the splits {list(splits)}, not {name!r}.{suggest(name, splits)} Choose one with --split or "
            "TextSource(..., split=)."
        )
    return splits[name]


def _read_table(files: list[Path]) -> Table:
    if ending(files[0]) == ".parquet":
        return _read_parquet(files)
    table = Rows(itertools.chain.from_iterable(map(_read_rows, files)))
    if not table:
        raise PruningError(f"Cannot read {str(files[0])!r}: it is empty, or has only a header.")
    return table


def _read_rows(file: Path) -> Iterator[Row]:
    import pyarrow

    try:
        with pyarrow.input_stream(file, COMPRESSIONS.get(file.suffix.lower())) as stream:
            text = decode(stream.read())
        if ending(file) in CONLL_ENDINGS or (ending(file) in (".txt", ".tsv") and looks_like_conll(text)):
            yield from conll_rows(text)
        elif ending(file) in SEPARATORS:
            yield from (with_full_paths(row, file.parent) for row in csv_rows(text, SEPARATORS[ending(file)]))
        elif ending(file) in JSON_ENDINGS:
            yield from (with_full_paths(row, file.parent) for row in json_rows(text))
        else:
            yield from text_rows(text)
    except MemoryError as error:
        raise PruningError(f"{str(file)!r} is too large for memory. Split it into a folder of files.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise PruningError(f"Cannot read {str(file)!r}: {error}") from error


def _read_parquet(files: list[Path]) -> Dataset:
    import pyarrow.parquet
    from datasets import Dataset

    tables = []
    try:
        for file in files:
            with pyarrow.parquet.ParquetFile(file) as source, tempfile.TemporaryFile() as copy:
                with pyarrow.ipc.new_stream(copy, source.schema_arrow) as writer:
                    for batch in source.iter_batches(1024):
                        writer.write(batch)
                tables.append(pyarrow.ipc.open_stream(pyarrow.py_buffer(_mapped(copy))).read_all())
        # Given no fingerprint, `datasets` would hash the whole table.
        return Dataset(pyarrow.concat_tables(tables, promote_options="permissive"), fingerprint=uuid.uuid4().hex)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise PruningError(f"Cannot read {str(file)!r}: {error}") from error
