"""Puts our two kernels in place of PyTorch's, below autograd and autocast, while they are needed."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from tuner.forks import fork_safe_lock
from tuner.runtime import torch_link
from tuner.torch import kernels, scope

_OPERATORS = {
    kernels.FORWARD_OPERATOR: "missed_convolution",
    kernels.BACKWARD_OPERATOR: "missed_convolution_backward",
}
for _name, _missed in _OPERATORS.items():
    _schema = str(getattr(torch.ops.aten, _name).default._schema)
    torch_link.operators.define(_missed + _schema[_schema.index("(") :])
    torch_link.operators.impl(_missed, partial(kernels.missed, _name), "CompositeExplicitAutograd")

_undo: dict[str, Callable[[], None]] = {}  # by dispatch key
_needs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # a level for each owner
_lock = fork_safe_lock()


def _register_python(dispatch_key: str) -> Callable[[], None]:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _OPERATORS:
            library.impl(name, partial(kernels.python_kernel, name), dispatch_key)
    return library._destroy


def _register(dispatch_key: str) -> Callable[[], None]:
    for name in _OPERATORS:
        kernels.pytorch_kernel(name, dispatch_key)
    # From Python first in any case: that absorbs PyTorch's warning about overriding, which comes once.
    undo = _register_python(dispatch_key)
    if not (library := torch_link.linked()):
        return undo
    undo()
    handle = library.register_convolutions(dispatch_key.encode())
    return partial(library.unregister, handle) if handle else _register_python(dispatch_key)


def _dispatch_keys(level: int) -> list[str]:
    least_levels = {"CUDA": scope.ON, "CPU": scope.FORCED}
    return [key for key in torch_link.DISPATCH_KEYS if level >= least_levels[key]]


def _register_for(level: int) -> None:
    with _lock:
        for key in _dispatch_keys(level):
            if key not in _undo:
                _undo[key] = _register(key)


def need(owner: Any, level: int) -> None:
    """Keep the kernels for this level registered while the owner lives."""
    with _lock:
        _needs[owner] = level
    _register_for(level)


def set_process_level(level: int) -> None:
    """Kernels that nothing needs any more are removed, which must not race with a convolution."""
    _register_for(level)
    scope.set_process_level(level)
    with _lock:
        for key in _undo.keys() - _dispatch_keys(max(level, scope.thread.level, *_needs.values())):
            _undo.pop(key)()


@contextlib.contextmanager
def at_least(level: int) -> Iterator[None]:
    """Raise this thread's level. The kernels stay registered, for a backward pass or another thread."""
    _register_for(level)
    with scope.at_least(level):
        yield
