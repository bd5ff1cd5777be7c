"""How a pruned model holds what is left: masked, portable or compact. Only this package knows those names."""

from ..support.checks import check_choice
from .base import Layout
from .children import ChildRouted
from .compact import Compact
from .masked import Masked
from .portable import Portable

_LAYOUTS = {layout.name: layout for layout in (Compact(), Portable(), Masked())}


def layout_for(name: object, routing: str = "native") -> Layout:
    check_choice("layout", name, _LAYOUTS)
    check_choice("routing", routing, ("native", "child"))
    return ChildRouted(str(name)) if routing == "child" else _LAYOUTS[str(name)]


def default_layout(changes_shapes: bool) -> str:
    return Compact.name if changes_shapes else Masked.name
