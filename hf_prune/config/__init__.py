"""Configs, the registry of methods, and the request that the engine reads a config into."""

from .base import CONFIG_NAME, METHODS, Method, PruningConfig, method_of, register_method
from .request import Goal, Request

__all__ = ["CONFIG_NAME", "METHODS", "Goal", "Method", "PruningConfig", "Request", "method_of", "register_method"]
