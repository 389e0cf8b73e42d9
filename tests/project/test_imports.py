"""Which package may import which, and what stays unloaded."""

import ast
import graphlib
import subprocess
import sys

import pytest


def imported_names(path):
    """Dotted names, also those imported inside functions or only for type checking."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_packages(path):
    return {name.split(".")[0] for name in imported_names(path)}


def sort_modules(root, *packages):
    """Raises CycleError with the modules of a circle."""
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for package in packages
        for path in (root / package).rglob("*.py")
    }
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imported_names(path)}
        for module, path in paths.items()
    }
    return list(graphlib.TopologicalSorter(graph).static_order())


def test_there_is_no_import_circle(pytestconfig):
    order = sort_modules(pytestconfig.rootpath, "perfdb", "solvers", "tuner")
    assert order.index("solvers.problem") < order.index("tuner")


def test_a_circle_is_found_inside_a_function_too(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "a.py").write_text("from package import b")
    (tmp_path / "package" / "b.py").write_text("def late():\n    from package.a import name")
    with pytest.raises(graphlib.CycleError):
        sort_modules(tmp_path, "package")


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
