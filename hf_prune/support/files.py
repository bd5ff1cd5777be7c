"""Where hf_prune keeps files of its own, and writing files whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from .interrupts import uninterrupted


def default_folder() -> Path:
    """In the Hugging Face cache. It may not exist yet."""
    return Path(constants.HF_ASSETS_CACHE, "hf_prune").expanduser()


@contextlib.contextmanager
def staged(folder: str | os.PathLike[str], outdated: list[Path] | None = None) -> Iterator[Path]:
    """Yield an empty folder. If the block ends without an error, its files replace those of their names in `folder`.

    Then the files that are in `outdated` by that time, and were not replaced, are deleted.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as staging:
        try:
            yield Path(staging)
        except SafetensorError as error:  # how a full disk shows there
            raise OSError(f"Cannot write to {folder}: {error}") from error
        new = {file: folder / file.relative_to(staging) for file in Path(staging).rglob("*") if file.is_file()}
        move_files(new, outdated or ())


def move_files(places: Mapping[Path, Path], outdated: Iterable[Path]) -> None:
    """Move each file to its place, then delete the outdated files that were not replaced. Ctrl-C waits for the end."""
    with uninterrupted():
        for place in places.values():
            place.parent.mkdir(parents=True, exist_ok=True)
        for file, place in places.items():
            file.replace(place)
        for file in set(outdated) - set(places.values()):
            file.unlink(missing_ok=True)


def save_tensors(tensors: Mapping[str, Tensor], file: Path, metadata: dict[str, str] | None = None) -> None:
    with staged(file.parent) as staging:
        save_file({name: t.cpu().contiguous() for name, t in tensors.items()}, staging / file.name, metadata)
