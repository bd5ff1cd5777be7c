"""Folders of images or audio, laid out as `datasets` describes: the split, class and text of each file."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from .columns import plain
from .files import SPLITS
from .formats import Row, decode
from .media import medium_of_file

#: The keys under which a row, or a part of a chat message, names its files.
_PATH_KEYS = {
    *("file_name", "file_names", "filename", "file", "path", "file_path", "filepath", "url", "image_url"),
    *("image", "images", "img", "image_path", "image_file_name", "audio", "audios", "audio_path", "audio_filepath"),
}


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


def file_rows(files: Sequence[Path], folder: Path, splits: dict[Path, str]) -> Iterator[Row]:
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
        if not _is_path(key, value) or "://" in str(value):
            return value
        return os.path.abspath(folder / os.path.expanduser(str(value).strip().replace("\\", "/")))

    return {name: resolved(cell, name) for name, cell in row.items()}


def names_media(value: object, key: str = "") -> bool:
    """Whether a row names a media file, at any depth."""
    if isinstance(value, dict):
        return any(names_media(part, name) for name, part in value.items())
    return any(names_media(part, key) for part in value) if isinstance(value, list) else _is_path(key, value)


def _is_path(key: str, value: object) -> bool:
    return plain(key).replace(" ", "_") in _PATH_KEYS and bool(medium_of_file(value))
