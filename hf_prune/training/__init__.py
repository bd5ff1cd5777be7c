"""Pruning during training, and healing after it."""

from .callback import PruningCallback
from .controls import control_ticket
from .gates import gate_penalty
from .heal_config import HealConfig
from .healing import heal
from .teacher import Teacher

__all__ = ["HealConfig", "PruningCallback", "Teacher", "control_ticket", "gate_penalty", "heal"]
