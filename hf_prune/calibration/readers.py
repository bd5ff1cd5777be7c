"""Reading files and folders as tables."""

import glob
import os
import warnings
from pathlib import Path
from typing import Any

from ..errors import PruningError

_TABLE = {"keep_default_na": False, "index_col": False, "skipinitialspace": True}
#: For each file ending, the method of `datasets.Dataset` that reads it, and its options.
_READERS: dict[str, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys((".txt", ".md", ".rst", ".py"), ("from_text", {"encoding": "utf-8-sig", "keep_linebreaks": True})),
    **dict.fromkeys((".json", ".jsonl"), ("from_json", {})),
    ".csv": ("from_csv", _TABLE),
    ".tsv": ("from_csv", {**_TABLE, "sep": "\t"}),
    ".parquet": ("from_parquet", {}),
}
TABLE_HINT = (
    "A .csv file needs commas, not semicolons, and a .tsv file tabs. Each needs UTF-8, its header first with no title "
    "above it, and quotes around text with separators."
)
#: The folders of the local copies that are not named as their Hub data set is.
_FOLDERS = {"wikitext": "wikitext2", "ai2_arc": "arc_easy"}


def _ending(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix


def is_data_file(path: Path) -> bool:
    return _ending(path) in _READERS


def local_copy(root: str | os.PathLike[str], hub_id: str) -> Path:
    """The folder in `root` that stands in for a Hub data set."""
    name = hub_id.rpartition("/")[2]
    folder = Path(root, _FOLDERS.get(name, name)).expanduser()
    if not folder.is_dir():
        raise PruningError(f"There is no folder {str(folder)!r}, for the local copy of {hub_id}.")
    return folder


def split_files(folder: Path) -> dict[str, Path]:
    files = (file for file in sorted(folder.iterdir()) if is_data_file(file) and _ending(file) != ".md")
    return {file.name.partition(".")[0]: file for file in files}


def read_splits(data: str | os.PathLike[str]) -> dict[str, Any]:
    """The tables in a folder, each under its file's name, or one file as the split "test"."""
    path = Path(data).expanduser()
    if not path.exists():
        raise PruningError(f"There is no file or folder {str(path)!r}.")
    files = split_files(path) if path.is_dir() else {"test": path}
    return {split: _without_blank_rows(read_path(file)[0], file) for split, file in files.items()}


def _without_blank_rows(table: Any, file: Path) -> Any:
    """Spreadsheets write rows of nothing but separators."""
    if _READERS.get(_ending(file), ("",))[0] != "from_csv":
        return table

    def is_filled(row: dict[str, Any]) -> bool:
        cells = [str(cell) for cell in row.values()]
        if _ending(file) == ".tsv" and (merged := [cell for cell in cells if "\t" in cell and "\n" in cell]):
            raise PruningError(
                f"In {file.name}, a quote at the start of a cell runs over other rows: {merged[0]!r:.80}"
            )
        return any(map(str.strip, cells))

    return table.filter(is_filled, keep_in_memory=True)


def read_path(path: Path) -> list[Any]:
    import datasets

    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return [datasets.load_from_disk(str(path))]
    inside = (file for file in sorted(path.rglob("*")) if not any(p[0] == "." for p in file.relative_to(path).parts))
    files = [file for file in (inside if path.is_dir() else [path]) if file.is_file() and is_data_file(file)]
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
            hint = f" {TABLE_HINT}" if reader == "from_csv" else ""
            raise PruningError(f"Cannot read {str(path)!r} as {ending}: {cause}{hint}") from error
    return tables
