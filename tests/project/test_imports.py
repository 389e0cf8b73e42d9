"""Which package may import which, and what stays unloaded."""

import ast
import collections
import graphlib
import itertools
import subprocess
import sys

import pytest

LAYERS = ("settings", "select", "tuning", "runtime", "torch", "cli")  # each may import those before it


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


def import_graph(root, *packages):
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for package in packages
        for path in (root / package).rglob("*.py")
    }
    return {
        module: {name if name in paths else name.rpartition(".")[0] for name in imported_names(path)}
        for module, path in paths.items()
    }


def between_siblings(graph):
    """The same imports, each between the two modules or folders at which its ends' paths part."""
    folded = collections.defaultdict(set)
    for module, imported in graph.items():
        for other in imported & graph.keys():
            ours, theirs = module.split("."), other.split(".")
            depth = 1 + sum(ours[:end] == theirs[:end] for end in range(1, len(ours) + 1))
            if depth <= min(
                len(ours), len(theirs)
            ):  # else one is the `__init__` of a folder around the other
                folded[".".join(ours[:depth])].add(".".join(theirs[:depth]))
    return folded


def in_order(graph):
    """Raises CycleError with the members of a circle."""
    return list(graphlib.TopologicalSorter(graph).static_order())


def test_no_modules_import_in_a_circle(pytestconfig):
    order = in_order(import_graph(pytestconfig.rootpath, "perfdb", "solvers", "tuner"))
    assert order.index("solvers.problem") < order.index("tuner")


def test_the_folders_of_tuner_import_one_way(pytestconfig):
    graph = between_siblings(import_graph(pytestconfig.rootpath, "tuner"))
    assert "tuner.tuning.measure" in graph["tuner.tuning.search"]
    for lower, higher in itertools.pairwise(LAYERS):
        graph[f"tuner.{higher}"].add(f"tuner.{lower}")
    in_order(graph)


def test_a_circle_is_found_inside_a_function_and_between_folders(tmp_path):
    sources = {"a/one": "from top.b import one", "b/one": "", "b/two": "def late():\n    import top.a.one"}
    for name, source in sources.items():
        (path := tmp_path / "top" / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    in_order(graph := import_graph(tmp_path, "top"))
    with pytest.raises(graphlib.CycleError):
        in_order(between_siblings(graph))
    (tmp_path / "top/b/one.py").write_text("from top.b.two import late")
    with pytest.raises(graphlib.CycleError):
        in_order(import_graph(tmp_path, "top"))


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
