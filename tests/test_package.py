"""What the package declares, and which way its imports point."""

import ast
import importlib.metadata
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
#: A part may import from those of its own line and of later ones.
LAYERS = [
    "cli",
    "__init__ integrations",
    "workflow",
    "export hub training",
    "evaluation",
    "api",
    "engine report",
    "methods models",
    "config",
    "calibration",
    "checkpoint layouts",
    "structures allocation",
    "record data",
    "runtime",
    "kernels offloading",
    "support",
]


def imports():
    """Each part of the package, and the dotted name of each thing that it imports."""
    for file in (ROOT / "hf_prune").rglob("*.py"):
        path = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path[1], alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = [*path[: -node.level or 0], *filter(None, (node.module or "").split("."))]
                yield from ((path[1], [*module, alias.name]) for alias in node.names)


def test_imports_point_one_way():
    depth = {part: index for index, line in enumerate(LAYERS) for part in line.split()} | {"__version__": 1}
    assert not {(part, name[1]) for part, name in imports() if name[0] == "hf_prune" and depth[name[1]] < depth[part]}


def test_every_imported_library_is_declared():
    requirements = [*PROJECT["project"]["dependencies"], *PROJECT["project"]["optional-dependencies"]["tasks"]]
    requirements += [line for extra in ("audio", "onnx") for line in PROJECT["project"]["optional-dependencies"][extra]]
    declared = {re.split("[<>=]", requirement)[0].replace("-", "_") for requirement in requirements}
    with_others = {"hf_prune", "llvmlite", "triton"}  # numba's, and that of torch's CUDA builds
    owners = importlib.metadata.packages_distributions()
    for module in {name[0] for _, name in imports()} - sys.stdlib_module_names - with_others:
        assert {owner.lower().replace("-", "_") for owner in owners[module]} & declared, module


def test_every_subpackage_goes_into_the_wheel():
    folders = {".".join(file.parent.relative_to(ROOT).parts) for file in (ROOT / "hf_prune").rglob("*.py")}
    assert set(PROJECT["tool"]["setuptools"]["packages"]) == folders | {"hf_prune.recipes"}


def test_only_structures_and_layouts_compare_their_names():
    names = {"structures": "weight|unit|expert", "layouts": "masked|portable|compact|child"}
    for file in (ROOT / "hf_prune").rglob("*.py"):
        comparisons = [
            node for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))) if isinstance(node, ast.Compare)
        ]
        for owner, words in names.items():
            found = [
                text
                for text in map(ast.unparse, comparisons)
                if re.search(f"(kind|structure|layout|routing).*'({words})'", text)
            ]
            assert file.parent.name == owner or not found, (file.name, found)
