"""Folders of images or audio, laid out as `datasets` describes: the split, class and text of each file."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .columns import CHAT_COLUMNS, plain
from .files import SPLITS
from .formats import Row, decode
from .media import is_media_path, medium_of_file


def file_splits(files: Sequence[Path], folder: Path, wanted: str | None) -> dict[Path, str]:
    """The split of each file that is in a split's subfolder. A lone `train` among other subfolders is a class.

    The `wanted` split may have any name.
    """
    parts, known = {file: file.parent.relative_to(folder).parts for file in files}, {*SPLITS, wanted}
    for depth in range(max(map(len, parts.values()))):
        names = {file: own[depth] for file, own in parts.items() if len(own) > depth}
        subfolders = set(names.values())
        splits = {name: name if name == wanted else plain(name) for name in subfolders}
        mentioned = {name: name if name == wanted else _split_in(name) for name in subfolders}
        if len(set(mentioned.values()) & known) == len(subfolders) > 1:
            splits = mentioned
        if set(splits.values()) <= known or len(set(splits.values()) & known) > 1:
            return {file: splits[name] for file, name in names.items() if splits[name] in known}
        if len(subfolders) > 1:
            break
    return {}


def _split_in(name: str) -> str:
    """As in `seg_train` or `Testing`. Empty if the name mentions no split."""
    words = (re.sub("(ing|uation)$", "", word) for word in re.findall("[a-z]+", name.lower()))
    return next((word for word in words if word in SPLITS), "")


def file_rows(files: Sequence[Path], folder: Path, splits: Mapping[Path, str]) -> Iterator[Row]:
    """A row for each file. Its subfolder is its `label`, and a .txt file of the same name its `text`."""
    classes = {file: file.parent.name for file in files if file.parent != folder}
    if all(splits.get(file) in (name, _split_in(name)) for file, name in classes.items()):
        classes = {}  # the files lie in their splits' own folders
    classes = {file: name for file, name in classes.items() if plain(name) != splits.get(file)}
    has_classes = len(set(classes.values())) > 1
    for file in files:
        row: Row = {str(medium_of_file(file)): os.path.abspath(file)}
        if has_classes:
            row["label"] = classes.get(file)
        if file.with_suffix(".txt").is_file():
            row["text"] = decode(file.with_suffix(".txt").read_bytes()).strip()
        if file in splits:
            row["split"] = splits[file]
        yield row


def with_full_paths(row: Row, folder: Path) -> Row:
    """A row in which the names of media files, which are relative to its table's `folder`, are whole paths."""

    def resolved(value: object, key: str) -> object:
        if isinstance(value, dict):
            return {name: resolved(part, name) for name, part in value.items()}
        if isinstance(value, list):
            return [resolved(part, key) for part in value]
        if not medium_of_file(value) or "://" in str(value):
            return value
        path = os.path.abspath(folder / os.path.expanduser(str(value).strip().replace("\\", "/")))
        return path if is_media_path(path, key) else value

    return {name: resolved(cell, name) for name, cell in row.items()}


def with_found_files(rows: Sequence[Row], files: Sequence[Path]) -> Iterator[Row]:
    """A table may give bare names for files in a subfolder, as Common Voice does. Such a name must be unique."""
    uses = Counter(file.name for file in files)
    by_name = {file.name: os.path.abspath(file) for file in files if uses[file.name] == 1}
    for row in rows:
        missing = {
            key: str(cell) for key, cell in row.items() if is_media_path(cell, key) and not os.path.exists(str(cell))
        }
        yield row | {key: by_name.get(os.path.basename(path), path) for key, path in missing.items()}


def names_media(value: object, key: str = "") -> bool:
    """Whether a row names a media file, in a column or in a conversation."""
    if isinstance(value, dict):
        return any(names_media(part, name) for name, part in value.items())
    if isinstance(value, list):
        may_be_chat = plain(key) in (*CHAT_COLUMNS, "content", "text")
        return any(names_media(part, key) for part in value if may_be_chat or not isinstance(part, dict))
    return is_media_path(value, key)
