"""Writing a model for another runtime, and checking it there."""

from pathlib import Path
from typing import Protocol

from . import gguf, onnx


class Exporter(Protocol):
    def __call__(self, name: str, folder: Path, quantize: str | None, check_data: object, calibration: object) -> str:
        """Write the model of this folder or Hub id into the empty `folder`. Return what the checks found."""


#: A format imports its own libraries when it is called.
FORMATS: dict[str, Exporter] = {"onnx": onnx.export, "gguf": gguf.export}
