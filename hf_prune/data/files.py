"""Which files hold data, and which split of a folder each belongs to."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from ..support.errors import MissingSplitError, PruningError, suggest

JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
SEPARATORS = {".csv": ",", ".tsv": "\t"}
CONLL_ENDINGS = (".conll", ".iob", ".iob2", ".bio")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_DOCUMENTS = (".md", ".rst", ".py")
#: Of two files for one split, that of the earlier ending counts.
_ENDINGS = (".parquet", *JSON_ENDINGS, *SEPARATORS, *CONLL_ENDINGS, ".txt", *_DOCUMENTS)
_ABOUT_THE_DATA = ("readme", "license", "licence", "changelog", "citation", "dataset_info", "dataset_infos")
HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval")
SPLITS = ("train", *HELD_OUT)
#: The folders of the local copies that are not named as their Hub data set is.
_FOLDERS = {"wikitext": "wikitext2", "ai2_arc": "arc_easy"}


def _uncompressed(path: Path) -> Path:
    return Path(path.stem if path.suffix.lower() in COMPRESSIONS else path.name)


def ending(path: Path) -> str:
    return _uncompressed(path).suffix.lower()


def is_data_file(path: Path) -> bool:
    return ending(path) in _ENDINGS


def is_plain_text(path: Path) -> bool:
    return ending(path) in (".txt", *_DOCUMENTS)


def is_about_the_data(path: Path) -> bool:
    return _uncompressed(path).stem.lower() in _ABOUT_THE_DATA


def is_saved_data_set(path: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return (path / "state.json").exists() or (path / "dataset_dict.json").exists()


def local_copy(root: str | os.PathLike[str], hub_id: str) -> Path:
    """The folder in `root` that stands in for a Hub data set."""
    name = hub_id.rpartition("/")[2]
    folder = Path(root, _FOLDERS.get(name, name)).expanduser()
    if not folder.is_dir():
        raise PruningError(f"There is no folder {str(folder)!r}, for the local copy of {hub_id}.")
    return folder


def data_files(path: Path, split: str | None = None) -> list[Path]:
    """The file itself, or a folder's files of one split. With no split, all but those held out from a `train` split."""
    if not path.is_dir():
        return _all_files(path)
    splits = split_files(path)
    if split is None:
        return [file for file in _all_files(path) if "train" not in splits or split_of(file, path) not in HELD_OUT]
    check_split(split, splits, path)
    return splits[split]


def check_split(split: str, splits: Collection[str], folder: Path) -> None:
    if split not in splits:
        raise MissingSplitError(
            f"{str(folder)!r} has the splits {list(splits)!s:.200}, not {split!r}.{suggest(split, splits)}"
        )


def split_files(folder: Path) -> dict[str, list[Path]]:
    """A folder's files by split: `NAME.csv` or the shards `NAME-0-of-2.csv`, or else all that mention a usual split."""
    mentioned: dict[str, list[Path]] = {}
    named: dict[str, list[Path]] = {}
    for file in sorted(_all_files(folder), key=lambda file: _ENDINGS.index(ending(file))):
        if split := split_of(file, folder):
            mentioned.setdefault(split, []).append(file)
        if file.parent == folder and ending(file) not in _DOCUMENTS:
            shards = named.setdefault(re.sub(r"-\d+-of-\d+.*", "", _uncompressed(file).stem), [])
            if not shards or ending(file) == ending(shards[0]):
                shards.append(file)
    return mentioned | named


def split_of(file: Path, folder: Path) -> str | None:
    """As in `test/a.csv`, `reviews_test.csv` or `wiki.test.txt`; but `test_flight.txt` and `test.py` are just texts."""
    words = re.findall(r"[a-z]+", _uncompressed(file).stem.lower())
    words = [*file.parent.relative_to(folder).parts, *(words[-1:] if is_plain_text(file) else words)]
    splits = set(SPLITS).intersection(map(str.lower, words))
    return splits.pop() if len(splits) == 1 and ending(file) not in _DOCUMENTS else None


def visible_files(path: Path) -> list[Path]:
    """The file itself, or the files at any depth of a folder and the folders that it links to, without hidden ones."""
    if not path.exists():
        raise PruningError(f"There is no file or folder {str(path)!r}.")
    files, seen = [], set()
    for folder, subfolders, names in os.walk(path, followlinks=True):
        is_new = os.path.realpath(folder) not in seen
        seen.add(os.path.realpath(folder))
        subfolders[:] = sorted(name for name in subfolders if is_new and name[0] != ".")
        files += [Path(folder, name) for name in names if is_new and name[0] != "."]
    return sorted(files) if path.is_dir() else [path]


def _all_files(path: Path) -> list[Path]:
    """The files of text and the tables among them, without the likes of a README."""
    files = [file for file in visible_files(path) if is_data_file(file) and file.is_file()]
    if not files:
        raise PruningError(f"{str(path)!r} holds no file that ends in one of {', '.join(_ENDINGS)}.")
    return [file for file in files if not is_about_the_data(file)] or files
