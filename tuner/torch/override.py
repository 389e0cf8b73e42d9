"""Puts our kernels in place of PyTorch's, below autograd and autocast, while they are needed."""

import contextlib
import ctypes
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from tuner.forks import fork_safe_lock
from tuner.torch import convolutions, kernels, native, scope
from tuner.torch.kernels import Operator

OPERATORS = convolutions.OPERATORS

_undo: dict[str, list[Callable[[], None]]] = {}  # by dispatch key
_needs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # a level for each owner
_lock = fork_safe_lock()


def _overload(operator: Operator) -> Any:
    return getattr(torch.ops.aten, operator.name).default


def _define_missed(operator: Operator) -> None:
    schema = _overload(operator)._schema
    name = native.operators.define(str(schema).replace("aten::", "missed_"))
    serve = partial(kernels.missed, operator, len(schema.returns))
    native.operators.impl(name, serve, "CompositeExplicitAutograd")


for _operator in OPERATORS:
    _define_missed(_operator)


def _register_python(operator: Operator, dispatch_key: str) -> Callable[[], None]:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(operator.name, partial(kernels.python_kernel, operator), dispatch_key)
    return library._destroy


def _register(operator: Operator, dispatch_key: str) -> Callable[[], None]:
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, dispatch_key))
    theirs = torch.library.get_kernel(_overload(operator), dispatch_key)
    kernels.replaced[operator.name, dispatch_key] = partial(theirs.call_boxed, keys)
    # From Python first in any case: that absorbs PyTorch's warning about overriding, which comes once.
    undo = _register_python(operator, dispatch_key)
    if not (library := native.linked()):
        return undo
    undo()
    return native.register(
        library,
        _overload(operator),
        dispatch_key,
        native.symbol(operator.pytorch_symbol.format(device=dispatch_key.lower())),
        missed=f"convtune::missed_{operator.name}".encode(),
        fallback=ctypes.cast(library.binary[f"convtune_{operator.name}"], ctypes.c_void_p),
        is_backward=operator.is_backward,
        x=operator.x,
        w=operator.w,
    )


def _dispatch_keys(level: int) -> list[str]:
    least_levels = {"CUDA": scope.ON, "CPU": scope.FORCED}
    return [key for key in native.DISPATCH_KEYS if level >= least_levels[key]]


def _register_for(level: int) -> None:
    with _lock:
        for key in _dispatch_keys(level):
            if key not in _undo:
                _undo[key] = [_register(operator, key) for operator in OPERATORS]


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
            for undo in _undo.pop(key):
                undo()


@contextlib.contextmanager
def at_least(level: int) -> Iterator[None]:
    """Raise this thread's level. The kernels stay registered, for a backward pass or another thread."""
    _register_for(level)
    with scope.at_least(level):
        yield
