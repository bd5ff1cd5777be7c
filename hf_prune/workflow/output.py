"""Writing an output folder whole or not at all, and replacing in it only what hf_prune or transformers wrote."""

import contextlib
import filecmp
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..checkpoint.companions import MODULES_NAME, PROCESSOR_FILES, files_in
from ..checkpoint.saving import is_weights
from ..config import CONFIG_NAME
from ..evaluation.results import RESULTS_NAME
from ..hub.card import CARD_NAME, PLOTS, authors_text, read_card
from ..support.errors import PruningError
from ..support.files import move_files
from .inputs import paths_in

#: Lists the files of an output, with their digests.
_LIST_NAME = ".hf_prune_files.json"
#: Beside a model's config, these belong to that model, listed or not: `save_pretrained` and `eval --card` write them.
_MODEL_FILES = ("config.json", "generation_config.json", CONFIG_NAME, RESULTS_NAME, *PLOTS, *PROCESSOR_FILES)
#: Left beside a new model, these would change what is loaded.
_LOADED_TOO = (MODULES_NAME, "adapter_config.json")


@contextlib.contextmanager
def output_folder(path: str | Path, overwrite: bool = False, inputs: Iterable[object] = ()) -> Iterator[Path]:
    """Yield an empty folder beside `path`, whose files move there if the block ends without an error.

    Enter it before long work: it refuses at once a path that is taken or cannot be written.

    Args:
        overwrite: Delete the earlier output in `path`. Other files there stay.
        inputs: What the work reads. Its files must not be part of that output.
    """
    final = Path(path).expanduser().resolve()
    _check_place(final)
    if final.exists() and any(final.iterdir()):
        if not overwrite:
            raise PruningError(f"{final} exists and is not empty. Choose another folder, or pass --overwrite.")
        _check_replaceable(final, inputs)
    final.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=final.parent, prefix=f".{final.name}.partial-") as work:
        new = Path(work, "new")
        new.mkdir()
        yield new
        try:
            _move_in(new, final, _earlier_output(final) if overwrite else set())
        except PruningError as error:
            raise PruningError(f"{error} The new output is in {set_aside(new, final)}.") from error


def set_aside(new: Path, path: Path) -> Path:
    """Keep the folder that `output_folder(path)` yielded, beside `path`. Return where it is now."""
    return new.rename(Path(tempfile.mkdtemp(prefix=f"{path.name}-unfinished-", dir=new.parent.parent), "results"))


def _check_place(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise PruningError(f"{path} is a file. The output must be a folder.")
    if os.path.ismount(path):
        raise PruningError(f"{path} is a mount point, which cannot be replaced. Name a folder inside it.")
    if Path.cwd().is_relative_to(path):
        raise PruningError(f"{path} is or holds the working directory. Name a folder of its own for the output.")


def _check_replaceable(folder: Path, inputs: Iterable[object]) -> None:
    if not (earlier := _earlier_output(folder)):
        raise PruningError(
            f"{folder} holds neither a model nor an output that {_LIST_NAME} lists, so --overwrite will not delete "
            "anything in it. Choose another folder."
        )
    for name in paths_in(*inputs):
        path = Path(name).expanduser().resolve()
        read = [path, *(file.resolve() for file in files_in(path, ["*"]).values())]  # links may lead into the folder
        if any(file.is_relative_to(part) for part in read if part.is_relative_to(folder) for file in earlier):
            raise PruningError(f"This run reads {name}, which --overwrite would replace. Choose another folder.")
    for name in (*_read_object(folder / _LIST_NAME), *_LOADED_TOO):
        if (file := folder / name).exists() and file not in earlier and file.name != CARD_NAME:
            raise PruningError(f"{file} is not as hf_prune wrote it, and would not match the new output. Move it away.")


def _earlier_output(folder: Path) -> set[Path]:
    """The files that may be deleted: those that are as we listed them, and those that make up a saved model."""
    listed = {folder / name: digest for name, digest in _read_object(folder / _LIST_NAME).items()}
    files = {file for file, digest in listed.items() if file.is_file() and _digest(file) == digest}
    for place in filter(_holds_model, {folder, *(file.parent for file in listed)}):
        files |= {*files_in(place, _MODEL_FILES).values(), place / CARD_NAME}
        files |= {file for file in place.iterdir() if is_weights(file.name)}
    cards = {file for file in files if file.name == CARD_NAME and authors_text(read_card(file))}
    return {file for file in {*files, folder / _LIST_NAME} - cards if _is_inside(file, folder) and file.is_file()}


def _move_in(new: Path, final: Path, earlier: set[Path]) -> None:
    moves = {}
    for name, file in files_in(new, ["**/*"]).items():
        place = final / name
        if any(parent.is_file() for parent in place.parents):
            raise PruningError(f"A file is where the folder {place.parent} should go.")
        if place in earlier or not os.path.lexists(place) or _continues_card(file, place):
            moves[file] = place
        elif not filecmp.cmp(file, place, shallow=False):  # if they are the same, the user's stays theirs
            raise PruningError(f"{place} is in the way, and hf_prune did not write it.")
    digests = {file.relative_to(new).as_posix(): _digest(file) for file in sorted(moves)}
    (new / _LIST_NAME).write_text(json.dumps(digests, indent=1) + "\n", encoding="utf-8")
    if not final.exists():
        new.rename(final)
        return
    move_files({**moves, new / _LIST_NAME: final / _LIST_NAME}, earlier)
    subfolders = {parent for file in earlier for parent in file.parents if final in parent.parents}
    for folder in sorted(subfolders, reverse=True):  # each before its parent
        if not any(folder.iterdir()):
            folder.rmdir()


def _continues_card(new: Path, old: Path) -> bool:
    return new.name == CARD_NAME and authors_text(read_card(old)) == authors_text(read_card(new))


def _holds_model(folder: Path) -> bool:
    return "model_type" in _read_object(folder / "config.json") and any(is_weights(f.name) for f in folder.iterdir())


def _is_inside(file: Path, folder: Path) -> bool:
    """Whether the file is reached from the folder with no `..` and through no linked folder."""
    return file.parent.resolve() == file.parent and file.is_relative_to(folder)


def _read_object(file: Path) -> dict[str, object]:
    try:
        values = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return values if isinstance(values, dict) else {}


def _digest(file: Path) -> str:
    """Weights are known by their name, and are too large to read again."""
    if is_weights(file.name):
        return ""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
