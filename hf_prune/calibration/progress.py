"""Saving the sums of a long calibration now and then, so that it goes on from there after a kill."""

import functools
import time
import warnings
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ..checkpoint.fingerprints import model_key
from ..support.cache import digest
from ..support.files import default_folder, save_tensors

_SECONDS = 60.0
#: At most this share of the time goes into saving.
_SHARE = 0.02


class Progress:
    """`job` is what the sums depend on, apart from the model. The model's key is computed only when it is needed."""

    def __init__(self, model: nn.Module, job: object, sums: dict[str, dict[str, Tensor]]) -> None:
        self.model, self.sums = model, sums
        self.prefix = f"calibration-{digest(job)}-"
        self.due = time.monotonic() + _SECONDS

    @functools.cached_property
    def file(self) -> Path:
        return default_folder() / f"{self.prefix}{model_key(self.model)}.safetensors"

    def _flat(self) -> dict[str, Tensor]:
        return {f"{target}/{name}": total for target, sums in self.sums.items() for name, total in sums.items()}

    @torch.no_grad()
    def resume(self) -> int:
        """Restore the sums, and return how many batches they cover."""
        if not self._exists():
            return 0
        with safe_open(self.file, framework="pt") as saved:
            for key, total in self._flat().items():
                total.copy_(saved.get_tensor(key))
            return int(saved.metadata()["batches"])

    def _exists(self) -> bool:
        return any(default_folder().glob(f"{self.prefix}*")) and self.file.exists()

    def note(self, batches: int) -> None:
        if time.monotonic() < self.due:
            return
        file, start = self.file, time.monotonic()
        try:
            save_tensors(self._flat(), file, {"batches": str(batches)})
        except OSError as error:
            warnings.warn(f"This calibration goes on, but could not resume after a kill: {error}", stacklevel=2)
        self.due = time.monotonic() + max(_SECONDS, (time.monotonic() - start) / _SHARE)

    def finish(self) -> None:
        if self._exists():
            self.file.unlink(missing_ok=True)
