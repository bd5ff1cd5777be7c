"""Values as people type them on a command line or in a recipe."""

import argparse
import re
from collections.abc import Callable
from importlib.resources.abc import Traversable
from typing import Any

import yaml

from ..data.formats import decode
from ..support.errors import PruningError

_MOST_BYTES = 100_000
#: Aliases of aliases can make a short file stand for an endless one.
_MOST_ALIASES = 30
_NUMBER = r"(\d+\.?\d*|\.\d+)"
#: YAML 1.1 reads `2:4` as 124, `010` as 8, and `1e-4` and `25%` as text.
_SCALARS: dict[str, tuple[str, Callable[[str], object]]] = {
    "!pattern": (r"\d+:\d+", str),
    "!decimal": (r"0\d+", int),
    "!scientific": (rf"-?{_NUMBER}[eE][-+]?\d+", float),
    "!percent": (rf"{_NUMBER} ?%", lambda text: float(f"{text[:-1].strip()}e-2")),
}


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            for tag, (pattern, _) in _SCALARS.items():
                if re.fullmatch(pattern, value):
                    return tag
        return super().resolve(kind, value, implicit)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would let the last of two equal keys win."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


for _tag in _SCALARS:
    _Loader.add_constructor(_tag, lambda loader, node: _SCALARS[node.tag][1](node.value))


def _unshared(value: object) -> object:
    """A copy in which an override of one alias cannot reach the others."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return list(map(_unshared, value)) if isinstance(value, list) else value


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parse plain data. Nothing in it can run code."""
    if len(text) > _MOST_BYTES:
        raise PruningError(f"{origin} is over the limit of {_MOST_BYTES:,} bytes.")
    text = decode(text) if isinstance(text, bytes) else text
    try:
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > _MOST_ALIASES:
            raise yaml.YAMLError(f"it has over {_MOST_ALIASES} aliases")
        return _unshared(yaml.load(text, _Loader))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise PruningError(f"{origin} is not valid YAML: {error}") from error


def read_yaml(file: Traversable) -> object:
    with file.open("rb") as stream:
        return parse_yaml(stream.read(_MOST_BYTES + 1), str(file))


def value(text: str) -> object:
    """An argparse type for one value."""
    try:
        return parse_yaml(text, repr(text))
    except PruningError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def setting(text: str) -> tuple[str, object]:
    """An argparse type for KEY=VALUE."""
    key, equals, rest = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key, value(rest)
