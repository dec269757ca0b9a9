"""Imports run one way, and the public names are those that the manual lists."""

import ast
import importlib.util
from pathlib import Path

from problems import run_python

import torchonline as to

PACKAGE = Path(to.__file__).parent
# A module may import its own package and any earlier layer. Those of one layer stay apart.
LAYERS = [
    {"_support"},
    {"models", "rules"},
    {"dynamics"},
    {"compiler", "results"},
    {"engines", "theory"},
    {"training"},
    {"sweeps"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVELS = {name: level for level, layer in enumerate(LAYERS) for name in layer}


def imported_parts(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("torchonline."))


def test_imports_run_one_way():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for other in imported_parts(path):
            assert other == own or LEVELS[other] < LEVELS[own], f"{path} imports {other}"


def test_heavy_libraries_load_only_when_used():
    loaded = run_python("import sys, torchonline; print(*sys.modules)").split()
    assert {"numba", "matplotlib", "tensorboard", "scipy.integrate", "distributed"}.isdisjoint(
        loaded
    )


def test_every_public_name_is_in_the_reference():
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    assert not [name for name in to.__all__ if name not in reference]
