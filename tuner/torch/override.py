"""Puts our kernels in place of PyTorch's, below autograd and autocast, while they are needed."""

import contextlib
import ctypes
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch

from solvers.cuda import native as replay
from tuner.forks import fork_safe_lock
from tuner.log import log
from tuner.torch import convolutions, kernels, native, norms, scope
from tuner.torch.kernels import Operator

OPERATORS = (*convolutions.OPERATORS, *norms.OPERATORS)

_undo: dict[str, dict[str, Callable[[], None]]] = {}  # by dispatch key and operator
_needs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # a level for each owner
_lock = fork_safe_lock()


def _overload(operator: Operator) -> Any:
    return getattr(torch.ops.aten, operator.name).default


@cache
def _missed(operator: Operator) -> bytes:
    """Defines the operator by which the C kernel hands a call to Python."""
    schema = _overload(operator)._schema
    name = native.operators.define(str(schema).replace("aten::", "missed_"))
    serve = partial(kernels.missed, operator), partial(kernels.carry_error, len(schema.returns))
    native.operators.impl(name, replay.library().catching(serve), "CompositeExplicitAutograd")
    return f"convtune::{name}".encode()


def _register_python(space: str, name: str, dispatch_key: str, kernel: Any) -> Callable[[], None]:
    """`torch.library` would refuse an operator that another library has overridden, and theirs after ours."""
    library: Any = torch._C._dispatch_library("IMPL", space, dispatch_key)
    library.impl(name, getattr(torch._C.DispatchKey, dispatch_key), kernel)
    return library.reset


@cache
def _absorb_warning() -> None:
    """PyTorch warns once in a process that a kernel is overridden, and C could not catch that."""
    native.operators.define("overridden(Tensor x) -> ()")
    with warnings.catch_warnings(action="ignore"):
        for undo in [_register_python("convtune", "overridden", "CPU", id) for _ in range(2)]:
            undo()


def _call_replaced(operator: Operator, dispatch_key: str, theirs: Any, *arguments: Any) -> Any:
    try:
        return theirs.call_boxed(
            torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, dispatch_key)), *arguments
        )
    except RuntimeError as error:
        if "has been invalidated" not in str(error):
            raise
    with _lock:  # it was another library's, which has since taken it away
        _undo[dispatch_key].pop(operator.name)()
        _undo[dispatch_key][operator.name] = _register(operator, dispatch_key)
    return kernels.replaced[operator.name, dispatch_key](*arguments)


def _register(operator: Operator, dispatch_key: str) -> Callable[[], None]:
    _absorb_warning()
    theirs = torch.library.get_kernel(_overload(operator), dispatch_key)
    kernels.replaced[operator.name, dispatch_key] = partial(_call_replaced, operator, dispatch_key, theirs)
    if not (library := native.linked()):
        return _register_python("aten", operator.name, dispatch_key, partial(kernels.python_kernel, operator))
    is_pytorchs = "/ATen/Register" in repr(theirs)  # which says where it was registered
    device = dispatch_key.lower()
    symbol = operator.pytorch_symbol.format(device=device, namespace=f"{len(device)}{device}")
    return native.register(
        library,
        _overload(operator),
        dispatch_key,
        native.symbol(symbol) if is_pytorchs else None,
        missed=_missed(operator),
        fallback=ctypes.cast(library.binary[f"convtune_{operator.name}"], ctypes.c_void_p),
        is_backward=operator.is_backward,
        is_shared=operator.is_shared,
        x=operator.x,
        w=operator.w,
    )


def _dispatch_keys(level: int) -> list[str]:
    least_levels = {"CUDA": scope.ON, "CPU": scope.FORCED}
    return [key for key in native.DISPATCH_KEYS if level >= least_levels[key]]


def _register_for(level: int) -> None:
    if level and torch.version.hip:
        log.warning("convtune runs on NVIDIA GPUs, and this PyTorch is built for ROCm: its own kernels run")
    with _lock:
        for key in _dispatch_keys(level):
            registered = _undo.setdefault(key, {})
            for operator in OPERATORS:
                if operator.name not in registered and (key == "CUDA" or "cudnn" not in operator.name):
                    registered[operator.name] = _register(operator, key)


def _is_alone() -> bool:
    """Whether no other thread can be inside an operator. Removing a kernel under one would crash it."""
    ours = sum(thread.name.startswith("convtune-") for thread in threading.enumerate())
    return len(sys._current_frames()) - ours <= 1


def need(owner: Any, level: int) -> None:
    """Keep the kernels for this level registered while the owner lives."""
    with _lock:
        _needs[owner] = level
    _register_for(level)


def set_process_level(level: int) -> None:
    """Kernels that nothing needs any more are removed where that is safe. Else they pass each call on."""
    _register_for(level)
    scope.set_process_level(level)
    scope.leave_if_interrupted()
    with _lock:
        needed = _dispatch_keys(max(level, scope.thread.level, *_needs.values()))
        for key in _undo.keys() - needed if _is_alone() else ():
            while _undo[key]:
                _undo[key].popitem()[1]()


@contextlib.contextmanager
def at_least(level: int) -> Iterator[None]:
    """Raise this thread's level. The kernels stay registered, for a backward pass or another thread."""
    _register_for(level)
    with scope.at_least(level):
        yield
