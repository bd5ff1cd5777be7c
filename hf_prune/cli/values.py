"""Values as people type them on a command line or in a recipe."""

import argparse
import re
from typing import Any

import yaml

from ..errors import PruningError


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads `1e-4` and `25%` as text, and `2:4` as the number 124."""


_Loader.yaml_implicit_resolvers = {key: list(value) for key, value in yaml.SafeLoader.yaml_implicit_resolvers.items()}
for _digit in "0123456789":
    _Loader.yaml_implicit_resolvers[_digit].insert(0, ("tag:yaml.org,2002:str", re.compile(r"^\d+:\d+$")))
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^-?\d+\.?\d*[eE][-+]?\d+$"), list("-0123456789"))
_Loader.add_implicit_resolver("!percent", re.compile(r"^\d+\.?\d*%$"), list("0123456789"))
_Loader.add_constructor("!percent", lambda loader, node: float(node.value[:-1]) / 100)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parse plain data. Nothing in it can run code."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise PruningError(f"{origin} is not valid YAML: {error}") from error


def value(text: str) -> Any:
    """An argparse type for one value."""
    try:
        return parse_yaml(text, repr(text))
    except PruningError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def setting(text: str) -> tuple[str, Any]:
    """An argparse type for KEY=VALUE."""
    key, equals, rest = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key, value(rest)
