"""Finding and running llama.cpp's programs and its converter."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from ...support.errors import PruningError

CONVERTER = "convert_hf_to_gguf.py"
QUANTIZE, IMATRIX, PERPLEXITY, COMPLETION = "llama-quantize", "llama-imatrix", "llama-perplexity", "llama-completion"
_INSTALL = (
    "To install it: git clone https://github.com/ggml-org/llama.cpp && cd llama.cpp && cmake -B build && "
    "cmake --build build -j && export PATH=$PWD/build/bin:$PATH"
)
_LINES_SHOWN = 6


class LlamaCpp:
    """The programs on the PATH. The converter is on it too, or in the source folder that they were built in."""

    def __init__(self) -> None:
        self._commands = {name: [str(_find(name))] for name in (QUANTIZE, IMATRIX, PERPLEXITY, COMPLETION)}
        beside = [str(folder / CONVERTER) for folder in _find(QUANTIZE).resolve().parents[:3]]
        converter = next((file for file in beside if Path(file).is_file()), None) or str(_find(CONVERTER))
        self._commands[CONVERTER] = [sys.executable, converter]

    def run(self, name: str, folder: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
        """Run it in the folder. Files there go by their names alone, for llama.cpp writes them into its results."""
        result = self._call(name, folder, *arguments)
        if result.returncode:
            lines = (result.stderr or result.stdout).strip().splitlines()
            raise PruningError("\n".join([f"llama.cpp's {name} failed. Its last lines:", *lines[-_LINES_SHOWN:]]))
        return result

    def run_model(self, name: str, file: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
        """A program that loads the model in `file`, on as many threads as torch uses. Backslashes in text stay."""
        return self.run(name, file.parent, "-m", file.name, "-t", torch.get_num_threads(), "--no-escape", *arguments)

    @functools.cached_property
    def quantize_help(self) -> str:
        """It lists the options and the types of this build."""
        return self._call(QUANTIZE, Path(), "--help").stdout

    def _call(self, name: str, folder: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [*self._commands[name], *map(str, arguments)]
        return subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
        )


def _find(name: str) -> Path:
    if (path := shutil.which(name)) is None:
        raise PruningError(f"GGUF needs llama.cpp, and its {name} is not on the PATH. {_INSTALL}")
    return Path(path).absolute()
