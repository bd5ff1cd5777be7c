"""Writing an output folder whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..support.errors import PruningError


@contextlib.contextmanager
def output_folder(path: str | os.PathLike[str], overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty folder beside `path`, which takes its place if the block ends without an error.

    Enter it before long work: it refuses at once a path that is taken or cannot be written.
    """
    final = Path(path).expanduser().resolve()
    _check_free(final, overwrite)
    final.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=final.parent, prefix=f".{final.name}.partial-") as work:
        new, old = Path(work, "new"), Path(work, "old")
        new.mkdir()
        yield new
        _check_free(final, overwrite)
        try:
            if final.exists():
                final.rename(old)
            new.rename(final)
        except BaseException:
            if old.exists() and not final.exists():
                old.rename(final)
            raise


def _check_free(path: Path, overwrite: bool) -> None:
    if path.exists() and not path.is_dir():
        raise PruningError(f"{path} is a file. The output must be a folder.")
    if os.path.ismount(path):
        raise PruningError(f"{path} is a mount point, which cannot be replaced. Name a folder inside it.")
    if Path.cwd().is_relative_to(path):
        raise PruningError(f"{path} is or holds the working directory. Name a folder of its own for the output.")
    if path.exists() and any(path.iterdir()):
        if not overwrite:
            raise PruningError(f"{path} exists and is not empty. Choose another folder, or pass --overwrite.")
        if not any((path / name).exists() for name in ("config.json", "results.json")):
            raise PruningError(f"{path} holds neither a model nor results, so --overwrite will not delete it.")
