"""Calibration statistics: saved, loaded, and tied to the model that they were taken from."""

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeGuard

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..checkpoint.fingerprints import fingerprint, matches
from ..record.migrations import completed_statistics
from ..support.errors import PruningError
from ..support.files import save_tensors
from ..support.formats import FORMAT_VERSION, check_format_version
from .batches import Batch
from .collect import Sums, Wanted

STATISTICS_NAME = "statistics.safetensors"


@dataclass(repr=False)
class Statistics:
    """What `calibrate` measured: `statistics[target_name][statistic_name]` is a sum over tokens."""

    sums: Sums
    #: The fingerprint of the model.
    model: str
    #: The names of the data's `sources`, and its numbers of `samples` and `tokens`, for the model card.
    data: dict[str, Any] = field(default_factory=dict)
    #: The data itself, for the refit towards the unpruned model. It is never saved.
    batches: Sequence[Batch] = ()

    def __getitem__(self, target_name: str) -> dict[str, Tensor]:
        return self.sums[target_name]

    def __repr__(self) -> str:
        names = sorted({name for sums in self.sums.values() for name in sums})
        return f"Statistics({len(self.sums)} targets: {', '.join(names)})"

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Write a .safetensors file of this name, or statistics.safetensors in a folder of this name."""
        tensors = {f"{target}/{name}": value for target, sums in self.sums.items() for name, value in sums.items()}
        metadata = {"format_version": str(FORMAT_VERSION), "hf_prune_model": self.model, "data": json.dumps(self.data)}
        save_tensors(tensors, _file_of(path), metadata)

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str]) -> Self:
        file = _file_of(path)
        sums: Sums = {}
        try:
            with safe_open(file, framework="pt") as saved:
                metadata = saved.metadata() or {}
                if "hf_prune_model" not in metadata:
                    raise PruningError(f"{file} holds no hf_prune statistics.")
                check_format_version(metadata, str(file))
                for key in saved.offset_keys():
                    target, _, name = key.rpartition("/")
                    sums.setdefault(target, {})[name] = saved.get_tensor(key).clone()
        except (SafetensorError, OSError) as error:
            raise PruningError(f"Cannot read statistics from {file}: {error}") from error
        return cls(sums, metadata["hf_prune_model"], json.loads(metadata.get("data", "{}")))

    def with_estimates(self, wanted: Wanted) -> tuple[Self, bool]:
        """Estimate what statistics of an earlier release lack, and say whether any had to be."""
        sums = dict(self.sums)
        for target, names in wanted.items():
            if target.name in sums:
                sums[target.name] = completed_statistics(sums[target.name], names, target.energy_harm)
        is_estimated = any(sums[name].keys() != old.keys() for name, old in self.sums.items())
        return dataclasses.replace(self, sums=sums), is_estimated

    def check(self, model: nn.Module, wanted: Wanted) -> None:
        """Refuse statistics that are of another model, or lack what is wanted."""
        if not matches(self.model, fingerprint(model)):
            raise PruningError(
                "These statistics were taken from another model, or from this one with other weights, buffers or "
                "config. Calibrate again."
            )
        for target, names in wanted.items():
            for name, shape in target.statistic_shapes(names).items():
                value = self.sums.get(target.name, {}).get(name)
                if value is None or value.shape != shape:
                    raise PruningError(
                        f"The statistics lack {name!r} for {target.name}. Call calibrate() with this config."
                    )
                if not value.isfinite().all():
                    raise PruningError(f"The statistic {name!r} of {target.name} holds NaN or infinite values.")


def _file_of(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return path if path.suffix == ".safetensors" else path / STATISTICS_NAME


def names_statistics(calibration: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(calibration, str | os.PathLike) and (
        os.fspath(calibration).endswith(".safetensors") or os.path.isfile(_file_of(calibration))
    )


def as_statistics(calibration: object) -> Statistics | None:
    """Return the statistics that `calibration` is or names, or None if it is data."""
    if names_statistics(calibration):
        return Statistics.from_pretrained(calibration)
    return calibration if isinstance(calibration, Statistics) else None
