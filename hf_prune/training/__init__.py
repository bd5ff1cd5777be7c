"""Pruning during training."""

from .callback import PruningCallback
from .controls import control_ticket
from .gates import gate_penalty

__all__ = ["PruningCallback", "control_ticket", "gate_penalty"]
