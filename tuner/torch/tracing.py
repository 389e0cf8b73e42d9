"""Traces one module's own `forward` with torch.fx, where a trace is sure to mean the same as the code."""

import dis
import inspect
import operator
import re
from collections.abc import Callable, Iterator
from functools import partialmethod
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import fx, nn

# A trace would freeze what these ask or draw, or lose what they do.
_UNTRACEABLE_NAMES = re.compile(
    r"isinstance|type|hasattr|setattr|is_\w+|\w*rand\w*|choice|uniform|append|extend|update|print|next"
)
_UNTRACEABLE_OPERATIONS = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "DELETE_ATTR", "DELETE_SUBSCR"}


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_inlined(module: nn.Module) -> bool:
    """Only plain sequences are traced into. Every other child runs its own code."""
    return (
        inspect.unwrap(type(module).forward) is nn.Sequential.forward
        and "forward" not in vars(module)
        and not has_hooks(module)
    )


def _code_behind(function: Any, module: nn.Module, seen: set[CodeType]) -> Iterator[CodeType]:
    """A function's code, and that of the methods and global functions that it names, PyTorch's aside."""
    function = getattr(function, "__func__", None) or getattr(function, "fget", function)
    if not isinstance(function, FunctionType) or (function.__module__ or "").startswith("torch."):
        return
    pending = [function.__code__, inspect.unwrap(function).__code__]
    while pending:
        if (code := pending.pop()) not in seen:
            seen.add(code)
            yield code
            pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            for name in code.co_names:
                for scope in (
                    inspect.unwrap(function).__globals__,
                    vars(module),
                    *map(vars, type(module).__mro__),
                ):
                    yield from _code_behind(scope.get(name), module, seen)


def _is_traceable(module: nn.Module, forward: Callable[..., Any]) -> bool:
    parameters = inspect.signature(forward).parameters.values()
    return all(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters) and not any(
        code.co_exceptiontable  # a `with` or a `try`
        or any(map(_UNTRACEABLE_NAMES.fullmatch, code.co_names))
        or any(instruction.opname in _UNTRACEABLE_OPERATIONS for instruction in dis.get_instructions(code))
        for code in _code_behind(forward, module, set())
    )


def in_place(name: str, left: Any, right: Any) -> Any:
    return getattr(operator, name)(left, right)


class _Proxy(fx.Proxy):
    """fx would record `a += b` as `a + b`, which leaves other names for `a` unchanged."""

    def _in_place(self, name: str, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", in_place, (name, self, other), {})


for _name in (
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "imod",
    "ipow",
    "imatmul",
    "iand",
    "ior",
    "ixor",
):
    setattr(_Proxy, f"__{_name}__", partialmethod(_Proxy._in_place, _name))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not is_inlined(module)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            raise fx.proxy.TraceError("a tensor that is neither a parameter nor a buffer would be frozen")
        return super().create_arg(value)


def trace(module: nn.Module, forward: Callable[..., Any], training: bool) -> fx.Graph | None:
    """What `forward` does with tensors for all its arguments, or None if that cannot be said."""
    if "forward" in vars(module) or not _is_traceable(module, forward):
        return None
    was_training, vars(module)["training"] = module.training, training
    try:
        return _Tracer().trace(module)
    except Exception:  # the user's code may raise anything when it meets a proxy
        return None
    finally:
        vars(module)["training"] = was_training
