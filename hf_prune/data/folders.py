"""Folders of images or audio, laid out as `datasets` describes: the split, class and text of each file."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .columns import CHAT_COLUMNS, plain
from .files import SPLITS
from .formats import Row, decode
from .media import is_media_path, medium_of_file


def file_splits(files: Sequence[Path], folder: Path) -> dict[Path, str]:
    """The split of each file that is in a split's subfolder. A lone `train` among other subfolders is a class."""
    parts = {file: file.parent.relative_to(folder).parts for file in files}
    for depth in range(max(map(len, parts.values()))):
        names = {file: plain(own[depth]) for file, own in parts.items() if len(own) > depth}
        subfolders = set(names.values())
        if subfolders <= set(SPLITS) or len(subfolders & set(SPLITS)) > 1:
            return {file: name for file, name in names.items() if name in SPLITS}
        if len(subfolders) > 1:
            break
    return {}


def file_rows(files: Sequence[Path], folder: Path, splits: Mapping[Path, str]) -> Iterator[Row]:
    """A row for each file. Its subfolder is its `label`, and a .txt file of the same name its `text`."""
    classes = {file: file.parent.name for file in files if file.parent != folder}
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
