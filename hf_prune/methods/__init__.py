"""The built-in methods. Importing one registers it."""

from .fisher import FisherConfig
from .heapr import HeaprConfig
from .magnitude import MagnitudeConfig
from .random import RandomConfig
from .sparsegpt import SparseGPTConfig
from .wanda import WandaConfig

__all__ = ["FisherConfig", "HeaprConfig", "MagnitudeConfig", "RandomConfig", "SparseGPTConfig", "WandaConfig"]
