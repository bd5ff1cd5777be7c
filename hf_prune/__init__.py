"""Prune Hugging Face models. Importing this also lets `from_pretrained` load pruned checkpoints."""

from typing import TYPE_CHECKING

from .api import apply_pruning, calibrate, finalize_pruning, quantize, restore_shapes
from .calibration.statistics import Statistics
from .checkpoint.pretrained import load_on_disk
from .config import PruningConfig, register_method
from .data.sources import TextSource
from .integrations import plugin  # noqa: F401
from .methods import (
    FisherConfig,
    GateConfig,
    GradualConfig,
    HeaprConfig,
    IMPConfig,
    MagnitudeConfig,
    RandomConfig,
    ReapConfig,
    SparseGPTConfig,
    WandaConfig,
)
from .models import LeNetConfig, LeNetForImageClassification, MLPConfig, MLPForImageClassification
from .report import PruningReport, pruning_report
from .runtime.semi_structured import to_semi_structured
from .structures import Structure, register_structure
from .support.errors import CoverageWarning, PruningError

if TYPE_CHECKING:
    from .training import HealConfig, PruningCallback, Teacher, control_ticket, gate_penalty, heal

__version__ = "0.1.0"
__all__ = [
    "CoverageWarning",
    "FisherConfig",
    "GateConfig",
    "GradualConfig",
    "HealConfig",
    "HeaprConfig",
    "IMPConfig",
    "LeNetConfig",
    "LeNetForImageClassification",
    "MLPConfig",
    "MLPForImageClassification",
    "MagnitudeConfig",
    "PruningCallback",
    "PruningConfig",
    "PruningError",
    "PruningReport",
    "RandomConfig",
    "ReapConfig",
    "SparseGPTConfig",
    "Statistics",
    "Structure",
    "Teacher",
    "TextSource",
    "WandaConfig",
    "apply_pruning",
    "calibrate",
    "control_ticket",
    "finalize_pruning",
    "gate_penalty",
    "heal",
    "load_on_disk",
    "pruning_report",
    "quantize",
    "register_method",
    "register_structure",
    "restore_shapes",
    "to_semi_structured",
]


def __getattr__(name: str) -> object:
    """The names of `training` are imported on first use, because Trainer is slow to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import training

    return getattr(training, name)
