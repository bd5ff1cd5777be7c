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
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeAlias

from ..support.errors import PruningError, suggest
from .files import (
    COMPRESSIONS,
    JSON_ENDINGS,
    SEPARATORS,
    data_files,
    ending,
    is_plain_text,
    is_saved_data_set,
    split_files,
)
from .formats import Row, csv_rows, decode, json_rows, text_rows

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


def read_path(path: Path, split: str | None = None) -> list[Table]:
    """A table for each kind of file. The cells of a CSV file are text."""
    import datasets

    if is_saved_data_set(path):
        saved = datasets.load_from_disk(str(path))
        return [pick_split(saved, split, repr(str(path))) if isinstance(saved, Mapping) else saved]
    by_ending: dict[str, list[Path]] = {}
    for file in data_files(path, split):
        by_ending.setdefault(ending(file), []).append(file)
    return list(map(_read_table, by_ending.values()))


def read_split(data: str | os.PathLike[str], split: str) -> Table:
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
        raise PruningError(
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
        if ending(file) in SEPARATORS:
            yield from csv_rows(text, SEPARATORS[ending(file)])
        elif ending(file) in JSON_ENDINGS:
            yield from json_rows(text)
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
