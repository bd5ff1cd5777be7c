"""The four ways to say how much to prune."""

import re
from collections.abc import Mapping

from ..support.checks import check_number
from ..support.errors import PruningError
from ..support.trimmed import VOCABULARY

#: A config takes exactly one of these.
AMOUNTS = ("sparsity", "flops", "size", "speedup")
_BYTES = re.compile(r"(\d+\.?\d*|\.\d+) ?([kmgt]?)(i?)b", re.IGNORECASE)


def check_amount(name: str, value: object) -> float | str:
    """Check `flops`, `size` or `speedup`."""
    if name == "speedup":
        return check_number(name, value, 1)
    if name == "size" and isinstance(value, str) and size_in_bytes(value):
        return value
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
        or_bytes = ', or bytes with their unit, as in "300MB"' if name == "size" else ""
        raise PruningError(f"{name} must be the share to keep, in (0, 1], such as 0.5{or_bytes}, not {value!r}.")
    return float(value)


def size_in_bytes(size: str) -> float | None:
    """ "300MB" is 300 million bytes, and "1GiB" 2 ** 30."""
    match = _BYTES.fullmatch(size.strip())
    if match is None:
        return None
    return float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2].lower() or " ")


def describe_amount(config: Mapping[str, object]) -> str:
    """What a saved config asks for, in words."""
    forms = {"sparsity": "{:.1%} sparsity", "flops": "{:.1%} of the FLOPs", "size": "{:.1%} of the size"}
    for name in AMOUNTS:
        if isinstance(value := config.get(name), str):
            return f"a size of {value}"
        if value is not None:
            return forms.get(name, "{:g} times the speed").format(value)
    return "a vocabulary for the calibration text" if config.get("structure") == VOCABULARY else "no sparsity"
