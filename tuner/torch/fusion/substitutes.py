"""What a recording runs in place of the built-in and library functions that it cannot look into."""

import abc
import inspect
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree

from tuner.torch.fusion.functions import Globals
from tuner.torch.fusion.graph import CONTAINERS
from tuner.torch.fusion.guards import MISSING, Unrecordable, class_member, is_constant
from tuner.torch.fusion.stand_ins import Method, StandIn, Super, real_of, target_of

# The comparisons are those of enums whose members are strings or numbers.
_PURE = (torch.finfo, str.__eq__, str.__ne__, int.__eq__, int.__ne__)
# Other metaclasses look at the instance, as those of `torch.FloatTensor`, `nn.Buffer` and protocols do.
_INSTANCE_CHECKS = [vars(kind)["__instancecheck__"] for kind in (type, abc.ABCMeta, type(nn.Parameter))]


class Substitutes:
    def __init__(self, sandbox: Any) -> None:
        self._sandbox = sandbox
        self._settings: list[tuple[Any, Any]] = []  # of context variables, which are yet to be reset
        self.tells_objects_apart = False

    def table(self) -> list[tuple[Any, Callable[..., Any]]]:
        sandbox = self._sandbox
        return [
            (isinstance, self._is_instance),
            (issubclass, lambda kind, classes: issubclass(real_of(kind), real_of(classes))),
            (type, sandbox.class_of),
            (super, self._super),
            (callable, lambda value: sandbox.member(sandbox.type_of(value), "__call__") is not MISSING),
            (object.__eq__, self._is_identical),
            (object.__ne__, object.__ne__),  # which asks the stand-in's `__eq__`
            (object.__hash__, self._hash),
            *[(function, partial(self.again, function)) for function in _PURE],
            (fx_pytree.tree_flatten_spec, partial(self._with_structure, fx_pytree.tree_flatten_spec)),
            (pytree.tree_unflatten, partial(self._with_structure, pytree.tree_unflatten)),
            (dict.get, self._get),
            (dict.__contains__, lambda table, key: self._get(table, key, MISSING) is not MISSING),
            (dict.__getitem__, self._item),
            (inspect.signature, self._signature),
            (nn.ModuleList.__getitem__, lambda modules, index: self._members(nn.ModuleList, modules, index)),
            (nn.Sequential.__getitem__, lambda modules, index: self._members(nn.Sequential, modules, index)),
            (ContextVar.get, self._variable),
            (ContextVar.set, self._set),
            (ContextVar.reset, self._reset),
            (torch._C._log_api_usage_once, lambda name: None),
            # A program runs under no mode, and on no subclass.
            (torch._C._has_torch_function, lambda *_: False),
            (torch._C._has_torch_function_unary, lambda *_: False),
            (torch._C._has_torch_function_variadic, lambda *_: False),
        ]

    def finish(self) -> None:
        if self._settings:
            raise Unrecordable("it sets a context variable")

    def _is_instance(self, value: Any, classes: Any) -> bool:
        if type(classes) is tuple:
            return any(self._is_instance(value, kind) for kind in classes)
        kind, real = real_of(classes), target_of(value).value if type(value) is StandIn else None
        check = isinstance(kind, type) and class_member(type(kind).__mro__, "__instancecheck__")
        if real.__class__ is not type(real) or (check and check not in _INSTANCE_CHECKS):
            raise Unrecordable(f"it asks whether something is a {kind.__name__}")
        return issubclass(self._sandbox.type_of(value), kind)

    def _hash(self, value: Any) -> int:
        """A set tells objects apart without comparing them, as in `nn.Module.children`."""
        self.tells_objects_apart = True
        return id(value)

    def _is_identical(self, value: Any, other: Any) -> Any:
        self.tells_objects_apart = True
        return value is other or NotImplemented

    def _super(self, *arguments: Any) -> StandIn:
        if not arguments:
            frame: Any = sys._getframe()
            while type(frame.f_globals) is not Globals:
                frame = frame.f_back
            arguments = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return self._sandbox.internal(Super(real_of(arguments[0]), arguments[1]))

    def again(self, function: Any, *arguments: Any) -> Any:
        """Calls a function that has no effect. The guards call it too."""
        name, values, texts = self._sandbox.guards.name, [], []
        for argument in arguments:
            is_outside = type(argument) is StandIn and target_of(argument).path
            if not (is_outside or argument is MISSING or is_constant(argument)):
                raise Unrecordable(f"it passes an object to {function.__name__}")
            values.append(target_of(argument).value if is_outside else argument)
            texts.append(is_outside or name(argument))
        return self._sandbox.wrap(function(*values), f"{name(function)}({', '.join(texts)})")

    def _with_structure(self, function: Any, values: Any, structure: StandIn) -> Any:
        """An exported module takes its arguments apart so, and puts its results together."""
        target, guards = target_of(structure), self._sandbox.guards
        guards.require(f"{target.path} is {guards.name(target.value)}")
        waiting = [target.value]
        while waiting:
            if (part := waiting.pop()).type not in (None, *CONTAINERS):
                raise Unrecordable(f"it takes or returns a {part.type.__name__}")
            waiting += map(part.child, range(part.num_children))
        return function(values, target.value)

    def _get(self, table: Any, key: Any, default: Any = None) -> Any:
        """For a subclass of `dict`. The code gets a copy of a plain one."""
        if not is_constant(key):
            raise Unrecordable("it looks an object up in a dictionary")
        return default if (found := self.again(dict.get, table, key, MISSING)) is MISSING else found

    def _item(self, table: Any, key: Any) -> Any:
        if (found := self._get(table, key, MISSING)) is MISSING:
            raise Unrecordable(f"it looks up the missing key {key!r}")
        return found

    def _members(self, kind: Any, modules: StandIn, index: Any) -> Any:
        """A slice is a new module. A subclass's constructor could do anything."""
        if type(index) is slice and type(target_of(modules).value) is kind:
            return self.again(kind.__getitem__, modules, index)
        return self._sandbox.functions.confined(kind.__getitem__)(modules, index)

    def _signature(self, callee: Any) -> Any:
        """Only the parameters' names, which is what models ask for to pass on the arguments that fit."""
        is_bound = type(method := target_of(callee).value) is Method
        function = method.function if is_bound else callee
        while hasattr(function, "__wrapped__") and not hasattr(function, "__signature__"):
            function = function.__wrapped__
        real, guards = target_of(function).value, self._sandbox.guards
        if type(real) is not types.FunctionType or hasattr(function, "__signature__"):
            raise Unrecordable("it asks for an unusual signature")
        guards.require(f"{guards.name(real)}.__code__ is {guards.name(real.__code__)}")
        names = list(inspect.signature(types.MethodType(real, self) if is_bound else real).parameters)
        return _Signature(dict.fromkeys(names, self._sandbox.internal(None)))

    def _variable(self, variable: StandIn, *default: Any) -> Any:
        values = [value for name, value in self._settings if name is variable]
        return values[-1] if values else self.again(ContextVar.get, variable, *default)

    def _set(self, variable: StandIn, value: Any) -> StandIn:
        self._settings.append((variable, value))
        return self._sandbox.internal(self._settings[-1])

    def _reset(self, variable: StandIn, token: StandIn) -> None:
        if self._settings.pop() is not target_of(token).value:
            raise Unrecordable("it resets context variables out of turn")


class _Signature:
    def __init__(self, parameters: dict[str, Any]) -> None:
        self.parameters = parameters

    def __getattr__(self, name: str) -> Any:
        raise Unrecordable(f"it reads a signature's {name}")

    def __repr__(self) -> str:
        raise Unrecordable("it turns a signature into text")
