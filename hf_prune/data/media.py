"""The cells of a table that hold an image or a clip of audio, and how to get at their bytes.

A cell stays a path or bytes until its row is drawn, so that a fault can be reported with the name of its file.
"""

import enum
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import PIL.Image

from ..support.errors import PruningError
from .columns import CAPTION_COLUMNS, TEXT_COLUMNS, plain

AnyTable = TypeVar("AnyTable")


class Medium(enum.StrEnum):
    IMAGE = "image"
    AUDIO = "audio"


#: Some of these cannot be decoded. They are listed so that such a file is refused, and not passed over.
_ENDINGS = {
    Medium.IMAGE: ".jpg .jpeg .jfif .png .webp .avif .bmp .gif .tif .tiff .ppm .pgm .pbm .jp2 .heic .heif",
    Medium.AUDIO: ".wav .flac .ogg .oga .opus .mp3 .aif .aiff .au .caf .sph .m4a .aac .wma",
}
_BY_ENDING = {ending: medium for medium, endings in _ENDINGS.items() for ending in endings.split()}
_COLUMNS = {
    **dict.fromkeys(("image", "images", "img"), Medium.IMAGE),
    **dict.fromkeys(("audio", "audios"), Medium.AUDIO),
}
#: The keys under which a row, or a part of a chat message, names its files.
_PATH_KEYS = {
    *("file_name", "file_names", "filename", "file", "path", "file_path", "filepath", "url", "image_url"),
    *("image", "images", "img", "image_path", "image_file_name", "audio", "audios", "audio_path", "audio_filepath"),
}


def medium_of_file(name: object) -> Medium | None:
    """By the ending of a path. None for anything else."""
    is_path = isinstance(name, str | os.PathLike)
    return _BY_ENDING.get(os.path.splitext(str(name).strip())[1].lower()) if is_path else None


def is_media_path(cell: object, column: str) -> bool:
    """A text may end in ".png" too. So it takes a column with a usual name for paths, or else a file that exists."""
    if not medium_of_file(cell) or (name := plain(column).replace(" ", "_")) in (*TEXT_COLUMNS, *CAPTION_COLUMNS):
        return False
    return name in _PATH_KEYS or isinstance(cell, os.PathLike) or os.path.isfile(os.path.expanduser(str(cell)))


def medium_of(cell: object) -> Medium | None:
    """What a cell holds, if the cell itself shows that."""
    if isinstance(cell, PIL.Image.Image):
        return Medium.IMAGE
    if isinstance(cell, Mapping):
        return Medium.AUDIO if "sampling_rate" in cell and "array" in cell else medium_of_file(cell.get("path"))
    return medium_of_file(cell)


def _is_stored(cell: object) -> bool:
    """Whether it is a file's content, as `datasets` stores that."""
    return isinstance(cell, bytes) or (isinstance(cell, Mapping) and isinstance(cell.get("bytes"), bytes))


def media_in(row: Mapping[str, object], medium: Medium) -> list[object]:
    """A row's images or clips: those of the column with the usual name, or else of the first that holds any."""
    columns = sorted(row, key=lambda column: (_COLUMNS.get(plain(column)) is not medium, plain(column) != medium))
    for column in columns:
        value, named = row[column], _COLUMNS.get(plain(column))
        cells = [cell for cell in (value if isinstance(value, list) else [value]) if not _is_empty(cell)]
        if not cells or (isinstance(cells[0], str) and not (named or is_media_path(cells[0], column))):
            continue
        if (medium_of(cells[0]) or named or (medium if _is_stored(cells[0]) else None)) is medium:
            return cells
    return []


def _is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def name_of(cell: object) -> str:
    """The path of a cell's file, for a message."""
    path = cell.get("path") if isinstance(cell, Mapping) else getattr(cell, "filename", cell)
    return f" {os.fspath(path)!r:.300}" if path and isinstance(path, str | os.PathLike) else ""


def content_of(cell: object) -> bytes:
    """The bytes of a cell's file. No address is fetched, but for the files of a data set that streams from the Hub."""
    if isinstance(cell, Mapping):
        cell = cell.get("path") if cell.get("bytes") is None else cell["bytes"]
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str | os.PathLike):
        raise PruningError(f"it is neither a path nor a file's bytes, but {cell!r:.80}")
    if "://" not in (path := os.fspath(cell)):
        return Path(path).expanduser().read_bytes()
    *archives, origin = path.split("::")
    if not (origin.startswith("hf://") and all(part.startswith(("zip://", "tar://")) for part in archives)):
        raise PruningError("addresses are not fetched. Download it, and give its path")
    from datasets.utils.file_utils import xopen

    with xopen(path, "rb") as file:
        return file.read()


def undecoded(table: AnyTable) -> AnyTable:
    """A `datasets` data set whose images and clips come as paths or bytes. Its own decoder of audio needs FFmpeg."""
    if not type(table).__module__.startswith("datasets."):
        return table
    import datasets

    if isinstance(table, datasets.IterableDataset) and any(_decoding_features(table.features)):
        return table.decode(False)
    if isinstance(table, datasets.Dataset) and table.format["type"] is None and any(_decoding_features(table.features)):
        table = (copy := table.with_format(None, table.format["columns"]))
        for feature in _decoding_features(copy.info.features):
            vars(feature)["decode"] = False
    return table


def _decoding_features(feature: object) -> Iterator[object]:
    if isinstance(feature, Mapping):
        for part in feature.values():
            yield from _decoding_features(part)
    elif hasattr(feature, "feature"):
        yield from _decoding_features(feature.feature)
    elif getattr(feature, "decode", False):
        yield feature
