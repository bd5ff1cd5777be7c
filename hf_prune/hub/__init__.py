"""Model cards, and publishing on the Hub."""

from .card import write_card
from .upload import push

__all__ = ["push", "write_card"]
