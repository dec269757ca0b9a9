"""Imports run one way, each class name has one meaning, and the manual lists the public names."""

import ast
import importlib.util
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from problems import run_python

import torchonline as to

PACKAGE = Path(to.__file__).parent
# A module may import its own package and any earlier layer. Those of one layer stay apart.
LAYERS = [
    {"_support"},
    {"models", "rules", "compiler"},
    {"dynamics"},
    {"results"},
    {"engines", "theory"},
    {"training"},
    {"sweeps"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVELS = {name: level for level, layer in enumerate(LAYERS) for name in layer}


@cache
def statements(path):
    """The file's imports and classes, also those inside others."""
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef)]


def imported_parts(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in statements(path):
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


def test_no_two_classes_share_a_name():
    """A leading underscore makes no new name. The papers' public classes have their module's."""
    files = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for name in (node.name for node in statements(path) if isinstance(node, ast.ClassDef)):
            if path.parent.name != "papers" or name.startswith("_"):
                files[name.lstrip("_")].append(path.relative_to(PACKAGE).as_posix())
    assert not {name: paths for name, paths in files.items() if len(paths) > 1}


def test_heavy_libraries_load_only_when_used():
    loaded = run_python("import sys, torchonline; print(*sys.modules)").split()
    assert {"llvmlite", "matplotlib", "tensorboard", "scipy.integrate", "dask"}.isdisjoint(loaded)


def test_one_module_has_all_of_torchs_private_names():
    users = [
        path.name
        for path in PACKAGE.rglob("*.py")
        if re.search(
            r"\btorch(\.\w+)*\._[a-zA-Z]",
            path.read_text(encoding="utf-8").replace('"torch._tensor"', ""),
        )
    ]
    assert users == ["torch_internals.py"]


def test_one_module_has_all_undocumented_attributes_of_scipys_solvers():
    names = "h_abs|max_step|newton_tol|jac|lu|solve_lu|I|J"
    # TensorBoard's series have a public max_step.
    pattern = rf"(?<!series)\.({names})\b|solver\.(f|rtol|atol)\b|scipy[.\w]*\._"
    users = [x.name for x in PACKAGE.rglob("*.py") if re.search(pattern, x.read_text("utf-8"))]
    # `RungeKutta` defines attributes of those names itself, so that one function sets them on both.
    assert sorted(users) == ["runge_kutta.py", "scipy_internals.py"]


def test_engines_know_nothing_of_teachers_readouts_or_kinds_of_rule():
    for path in (PACKAGE / "engines").rglob("*.py"):
        assert not {"models", "rules"} & set(imported_parts(path))
        assert ".task" not in path.read_text(encoding="utf-8")


def test_every_public_name_is_in_the_reference():
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^\.\. auto\w+:: torchonline\.([\w.]+)", reference, re.MULTILINE))
    public = {*to.__all__, *(f"theory.{name}" for name in to.theory.__all__)}
    assert public - {name.replace(".papers", "") for name in listed} == {"__version__", "theory"}
