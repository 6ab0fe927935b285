"""Imports point one way, and `import quantemu` stays light."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest
from support.child_python import child_output

import quantemu

PACKAGE = Path(quantemu.__file__).parent
LAYERS = [
    {"errors", "formats", "jobs", "chips", "evidence"},
    {"_kernels", "reference"},
    {"layouts", "tensor", "io"},
    {"ops"},
    {"aclnn", "api", "__init__"},
    {"torch", "capi"},
    {"cases", "study"},
    {"diagnosis"},
    {"cli"},
    {"__main__"},
]
TOOLS = set().union(*LAYERS[5:])  # those in one layer know nothing of each other
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            package, part, *_ = [*name.split("."), ""]
            if package == "quantemu":
                yield part if part in LEVEL else "__init__"


@pytest.mark.parametrize("part", sorted({path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}))
def test_a_part_imports_only_from_its_own_layer_or_below(part):
    paths = [PACKAGE / part] if part.endswith(".py") else (PACKAGE / part).rglob("*.py")
    part = part.removesuffix(".py")
    for path in paths:
        imported = set(imported_parts(path))
        assert {name for name in imported if LEVEL[name] > LEVEL[part]} == set(), path
        assert part not in TOOLS or {name for name in imported if LEVEL[name] == LEVEL[part]} <= {part}, path
        assert part != "reference" or "_kernels" not in imported, path


def test_importing_the_package_loads_nothing_heavy():
    loaded = child_output("import sys, quantemu; print(*sys.modules)").split()
    assert {"torch", "matplotlib", "rich", "typer", "transformers", "dask", "en_dtypes", "pydantic"}.isdisjoint(loaded)


def test_a_class_name_is_used_once():
    sources = [path.read_text(encoding="utf-8") for kind in ("*.py", "*.pyx") for path in PACKAGE.rglob(kind)]
    counts = Counter(name for text in sources for name in re.findall(r"^(?:cdef )?class (\w+)", text, re.MULTILINE))
    assert [name for name, count in counts.items() if count > 1] == []
