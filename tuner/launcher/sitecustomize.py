"""Python imports this at start-up under `convtune run`. It enables convtune once the program imports PyTorch,
and no sooner: programs set variables that PyTorch reads while it loads."""

from __future__ import annotations  # the program may start an older Python

import atexit
import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parent.parent
_PACKAGES = ("tuner", "solvers", "perfdb")
_summarisers: list[Any] = []


def _say(text: str) -> None:
    rank = os.environ.get("RANK")
    print(f"convtune{f' (rank {rank})' if rank else ''}: {text}", file=sys.stderr, flush=True)


def _name_clash() -> str | None:
    """Where the program has a module with the name of one of our packages, imported or not."""
    for name in _PACKAGES:
        specs = importlib.util.find_spec(name), importlib.machinery.PathFinder.find_spec(name)
        # A folder with no __init__.py would lose to our package, so it is looked for by hand.
        files = (
            *Path(sys.path[0], name).glob("*.py"),
            *(spec.origin for spec in specs if spec and spec.origin),
        )
        for file in files:
            if not Path(file).resolve().is_relative_to(_ROOT / name):
                return f"{name!r} ({file})"
    return None


def _enable_or_go_on(setting: str) -> None:
    path = sys.path[:]
    try:
        _enable(setting)
    except ValueError:  # a wrong setting, which the user must mend
        raise
    except Exception as error:  # this may be another environment's Python
        sys.path[:] = path
        _say(f"{sys.executable} runs without convtune, which it cannot load: {type(error).__name__}: {error}")


def _enable(setting: str) -> None:
    _summarisers.append(None)
    if clash := _name_clash():
        _say(f"the program has its own module {clash}, and convtune has a package of that name.")
        _say("The program runs without convtune. Rename the module to use it.")
        return
    if not importlib.util.find_spec("tuner"):  # a checkout that is not installed
        sys.path.append(str(_ROOT))
    import tuner.torch
    from tuner.torch.summary import summary

    tuner.torch.enable(force=setting.endswith(",force"))
    _summarisers[0] = summary


class _Watcher:
    """Finds nothing itself, but adds to the loading of PyTorch."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in ("torch", "tuner.torch") or self not in sys.meta_path:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_enable(module: Any) -> None:
                spec.loader.exec_module = load
                is_outermost = self in sys.meta_path
                if is_outermost:
                    sys.meta_path.remove(self)
                load(module)
                if is_outermost and (setting := os.environ.get("CONVTUNE_RUN")):
                    _enable_or_go_on(setting)

            spec.loader.exec_module = load_and_enable
        return spec


def _sum_up() -> None:
    is_the_program = os.environ.get("CONVTUNE_RUN", "").partition(",")[0] == str(os.getpid())
    if not _summarisers and is_the_program:
        _say("this process never imported PyTorch")
    elif _summarisers and _summarisers[0]:
        idle = ["this process ran no convolution on a GPU"] if is_the_program else []
        for line in _summarisers[0]() or idle:
            _say(line)
        if clash := _name_clash():
            _say(f"convtune's package of that name has hidden the module {clash}. Rename the module.")


def _run_next_sitecustomize() -> None:
    """An environment may have a sitecustomize of its own."""
    sys.path[:] = [path for path in sys.path if Path(path).resolve() != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        with contextlib.suppress(ImportError):
            spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _Watcher())
atexit.register(_sum_up)
_run_next_sitecustomize()
