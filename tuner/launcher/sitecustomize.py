"""Python imports this at start-up under `convtune run`. It enables convtune once the program imports PyTorch,
and no sooner: programs set variables that PyTorch reads while it loads."""

from __future__ import annotations  # the program may start an older Python

import atexit
import contextlib
import importlib.util
import os
import sys
from functools import partial
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parent.parent
_PACKAGES = ("tuner", "solvers", "perfdb")
_exec_module = SourceFileLoader.exec_module
_has_met_torch = False
_summary: Any = None  # a function, once convtune is enabled
_reported_pid = None


def _say(*lines: str) -> None:
    """In one write, so that ranks do not mix their lines, and past sys.stderr, whose lock may be held."""
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK")
    text = "".join(f"convtune{f' (rank {rank})' if rank else ''}: {line}\n" for line in lines)
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(text))


def _request() -> list[str]:
    """The id of the process that `convtune run` became, and then its options. Empty in our own workers."""
    return os.environ.get("CONVTUNE_RUN", "").split()


def _name_clash() -> str | None:
    """Where the program has a module with the name of one of our packages, imported or not."""
    for name in _PACKAGES:
        # A folder with no __init__.py would lose to our package, so it is looked for by hand.
        files = [*Path(sys.path[0], name).glob("*.py")]
        specs = importlib.util.find_spec(name), PathFinder.find_spec(name)
        for file in files + [Path(spec.origin) for spec in specs if spec and spec.origin]:
            if not file.resolve().is_relative_to(_ROOT / name):
                return f"{name!r} ({file})"
    return None


def _enable(options: list[str]) -> None:
    global _summary
    path = sys.path[:]
    try:
        if clash := _name_clash():
            return _say(f"the program runs without convtune until you rename its own module {clash}")
        if not importlib.util.find_spec("tuner"):  # a checkout that is not installed
            sys.path.append(str(_ROOT))
        import tuner.torch
        from tuner.launcher import endings, summary

        tuner.torch.enable(**dict.fromkeys(options, True))
        endings.call_before_sudden_end(_report)
        _summary = summary.summary
    except ValueError:  # a wrong setting, which the user must mend
        raise
    except Exception as error:  # this may be another environment's Python
        sys.path[:] = path
        _say(f"{sys.executable} runs without convtune, which it cannot load: {type(error).__name__}: {error}")


def _load_and_enable(loader: Any, module: Any) -> None:
    global _has_met_torch
    is_outermost, _has_met_torch = not _has_met_torch, True  # tuner.torch imports torch
    _exec_module(loader, module)
    if is_outermost and _request():
        _enable(_request()[1:])


class _WatchedExecModule:
    """Takes the place of the standard loader's method, which every import hook ends up calling. A finder of
    our own could be passed over by another, or call it in a circle."""

    def __get__(self, loader: Any, owner: Any = None) -> Any:
        is_torch = getattr(loader, "name", None) in ("torch", "tuner.torch")
        return partial(_load_and_enable, loader) if is_torch else _exec_module.__get__(loader, owner)


@atexit.register
def _report() -> None:
    global _reported_pid
    if _reported_pid == os.getpid():
        return
    _reported_pid, is_the_program = os.getpid(), _request()[:1] == [str(os.getpid())]
    if _summary:
        if lines := _summary():
            _say(*lines)
        elif is_the_program:
            _say("this process itself ran no convolution or norm on a GPU")
        if clash := _name_clash():
            _say(f"convtune's package of that name has hidden the module {clash}. Rename the module.")
    elif is_the_program and not _has_met_torch:
        _say("this process itself never imported PyTorch")


SourceFileLoader.exec_module = _WatchedExecModule()  # type: ignore[assignment, method-assign]
# The environment's own sitecustomize takes this one's place. Where there is none, Python ignores the error.
sys.path[:] = [path for path in sys.path if Path(path).resolve() != _HERE]
del sys.modules[__name__]
importlib.import_module("sitecustomize")
