"""Reading files and folders as tables."""

import glob
import io
import os
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..support.errors import PruningError, suggest

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_PLAIN_TEXT = (".txt", ".md", ".rst", ".py")
#: Of two files for one split, that of the earlier ending counts.
_ENDINGS = (".parquet", ".jsonl", ".json", *_SEPARATORS, *_PLAIN_TEXT)
TABLE_HINT = (
    "A .csv file needs commas, not semicolons, and a .tsv file tabs. Each needs UTF-8, its header first with no title "
    "above it, and quotes around text with separators."
)
#: The folders of the local copies that are not named as their Hub data set is.
_FOLDERS = {"wikitext": "wikitext2", "ai2_arc": "arc_easy"}


def _uncompressed(path: Path) -> Path:
    return Path(path.stem if path.suffix.lower() in (".gz", ".zst") else path.name)


def _ending(path: Path) -> str:
    return _uncompressed(path).suffix.lower()


def is_data_file(path: Path) -> bool:
    return _ending(path) in _ENDINGS


def is_plain_text(path: Path) -> bool:
    return _ending(path) in _PLAIN_TEXT


def local_copy(root: str | os.PathLike[str], hub_id: str) -> Path:
    """The folder in `root` that stands in for a Hub data set."""
    name = hub_id.rpartition("/")[2]
    folder = Path(root, _FOLDERS.get(name, name)).expanduser()
    if not folder.is_dir():
        raise PruningError(f"There is no folder {str(folder)!r}, for the local copy of {hub_id}.")
    return folder


def split_files(folder: Path) -> dict[str, Path]:
    """The data files in a folder, by their names without the ending."""
    files = [file for file in sorted(folder.iterdir()) if is_data_file(file) and not file.name.startswith(".")]
    files.sort(key=lambda file: _ENDINGS.index(_ending(file)), reverse=True)
    return {_uncompressed(file).stem: file for file in files if _ending(file) != ".md"}


def read_splits(data: str | os.PathLike[str], only: Collection[str] | None = None) -> dict[str, Any]:
    """The tables in a folder, or `only` some, each under its file's name; or one file as the split "test"."""
    path = Path(data).expanduser()
    if not path.exists():
        raise PruningError(f"There is no file or folder {str(path)!r}.")
    files = {s: f for s, f in split_files(path).items() if not is_plain_text(f)} if path.is_dir() else {"test": path}
    if missing := [split for split in only or () if split not in files]:
        raise PruningError(
            f"{str(path)!r} has the splits {list(files)}, not {missing[0]!r}.{suggest(missing[0], files)}"
        )
    return {split: read_path(files[split], numbers=True)[0] for split in only or files}


def read_path(path: Path, numbers: bool = False) -> list[Any]:
    """A table for each kind of file. The cells of a CSV file are text, unless `numbers` is set."""
    import datasets

    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return [datasets.load_from_disk(str(path))]
    inside = (file for file in sorted(path.rglob("*")) if not any(p[0] == "." for p in file.relative_to(path).parts))
    files = [file for file in (inside if path.is_dir() else [path]) if file.is_file() and is_data_file(file)]
    if not files:
        raise PruningError(f"{str(path)!r} holds no file that ends in one of {', '.join(_ENDINGS)}.")
    tables = []
    for ending in dict.fromkeys(map(_ending, files)):
        try:
            tables.append(_read([file for file in files if _ending(file) == ending], ending, numbers))
        except Exception as error:  # each reader has errors of its own
            cause = error.__cause__ or error if any(file.stat().st_size for file in files) else "it is empty."
            hint = f" {TABLE_HINT}" if ending in _SEPARATORS else ""
            raise PruningError(f"Cannot read {str(path)!r} as {ending}: {cause}{hint}") from error
    return tables


def _read(files: list[Path], ending: str, numbers: bool) -> Any:
    from datasets import Dataset

    if ending in _SEPARATORS:
        return Dataset.from_pandas(_read_cells(files, _SEPARATORS[ending], numbers), preserve_index=False)
    names = [glob.escape(str(file.resolve())) for file in files]
    if ending in _PLAIN_TEXT:
        return Dataset.from_text(names, encoding="utf-8-sig", keep_linebreaks=True)
    return (Dataset.from_parquet if ending == ".parquet" else Dataset.from_json)(names)


def _read_cells(files: list[Path], separator: str, numbers: bool) -> Any:
    """Types are found last, for a spreadsheet's rows of nothing but separators would make every column text."""
    import pandas

    options: Any = {"keep_default_na": False, "index_col": False, "skipinitialspace": True}
    with warnings.catch_warnings():
        # pandas only warns when a row has more cells than the header, and drops the rest of its text.
        warnings.filterwarnings("error", "Length of header")
        cells = pandas.concat(pandas.read_csv(file, sep=separator, dtype=str, **options) for file in files).fillna("")
    cells = cells[cells.ne("").any(axis=1)]
    for cell in cells.to_numpy().flat if separator == "\t" else ():
        if "\t" in cell and "\n" in cell:
            raise ValueError(f"a quote at the start of a cell runs over other rows: {cell!r:.80}.")
    return pandas.read_csv(io.StringIO(cells.to_csv(index=False)), low_memory=False, **options) if numbers else cells
