"""Adds convtune's pass to Inductor. Importing Inductor takes seconds, so that is left to `torch.compile`."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from tuner.torch.inductor import operator as operator

_COMPILER = "torch._inductor.compile_fx"


class _AfterImport:
    """An entry of `sys.meta_path` that adds the pass as soon as Inductor's compiler has been imported."""

    is_wanted = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _COMPILER or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_install(module: Any) -> None:
            execute(module)
            if self.is_wanted:
                install()

        loader.exec_module = execute_and_install
        return spec


_after_import = _AfterImport()


def install() -> None:
    _after_import.is_wanted = True
    if _COMPILER in sys.modules:
        from tuner.torch.inductor import graph_pass

        graph_pass.add()
    elif _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)


def uninstall() -> None:
    _after_import.is_wanted = False
    if _after_import in sys.meta_path:
        sys.meta_path.remove(_after_import)
    if graph_pass := sys.modules.get(f"{__name__}.graph_pass"):
        graph_pass.remove()
