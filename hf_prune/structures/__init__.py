"""What can be removed from a model, and how. Importing this registers the built-in structures."""

from . import heads, hidden_units, sublayers, vocabulary, weights, whole  # noqa: F401
from .base import Observation, Slot, Target
from .dense import DenseUnits
from .structure import Structure, register_structure
from .units import UnitTarget

__all__ = ["DenseUnits", "Observation", "Slot", "Structure", "Target", "UnitTarget", "register_structure"]
