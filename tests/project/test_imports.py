"""Which package may import which, and what stays unloaded."""

import ast
import subprocess
import sys

import pytest


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("solvers", {"tuner", "perfdb", "tests", "torch"}),
        ("perfdb", {"tuner", "solvers", "tests", "cuda", "cupy", "nvmath", "torch"}),
        ("tuner", {"tests", "scripts"}),
    ],
)
def test_imports_go_one_way(pytestconfig, package, forbidden):
    paths = list((pytestconfig.rootpath / package).rglob("*.py"))
    assert paths
    assert not [(path, name) for path in paths for name in imported_packages(path) if name in forbidden]


@pytest.mark.parametrize("code", ["import tuner", "from tuner.cli import main; main(['problems', 'demo'])"])
def test_heavy_libraries_load_only_when_needed(pytestconfig, code):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True).split())
    assert "tuner" in loaded
    assert not loaded & {"optuna", "cupy", "torch", "onnx", "matplotlib", "dask", "nvmath"}
