"""The built-in methods. Importing one registers it."""

from .fisher import FisherConfig
from .gate import GateConfig
from .gradual import GradualConfig
from .heapr import HeaprConfig
from .imp import IMPConfig
from .magnitude import MagnitudeConfig
from .random import RandomConfig
from .reap import ReapConfig
from .sparsegpt import SparseGPTConfig
from .wanda import WandaConfig

__all__ = [
    "FisherConfig",
    "GateConfig",
    "GradualConfig",
    "HeaprConfig",
    "IMPConfig",
    "MagnitudeConfig",
    "RandomConfig",
    "ReapConfig",
    "SparseGPTConfig",
    "WandaConfig",
]
