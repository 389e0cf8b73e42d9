"""Runs a module's own Python code so that it can touch nothing outside but through stand-ins.

Its functions get globals, closures and arguments that are stand-ins. Every read through one adds a guard,
and every write or unknown call ends the recording before it has any effect. So the guards are complete:
while they hold, the code would take the same path and ask for the same tensor operations.
"""

import dataclasses
import functools
import inspect
import operator
import types
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from tuner.torch.fusion import graph, operators
from tuner.torch.fusion.functions import Functions
from tuner.torch.fusion.graph import CONTAINERS, Symbol, Tracer, state_of
from tuner.torch.fusion.guards import MISSING, Guards, Unrecordable, class_member, is_constant, is_plain_enum
from tuner.torch.fusion.harmless import HARMLESS_FUNCTIONS, HARMLESS_TYPES, is_setting_getter
from tuner.torch.fusion.results import Results
from tuner.torch.fusion.sizes import Shape, Size
from tuner.torch.fusion.stand_ins import Made, Method, StandIn, Super, Target, real_of, required, target_of
from tuner.torch.fusion.substitutes import Substitutes

MAX_ITEMS = 1024  # of a list or a dictionary, each of which gets a guard

_IDENTIFIED = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, torch._ops.OpOverload)
_SLOT_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_PLAIN_DESCRIPTORS = (types.FunctionType, property, *_SLOT_METHODS)  # which a class gives as they are
# Their attributes are found as `object`'s are. Those of a `threading.local` or a weak proxy are not.
_USUAL_LOOKUPS = {
    *HARMLESS_TYPES,
    *(object, defaultdict, types.SimpleNamespace, functools.partial, types.CodeType, ContextVar, torch.finfo),
}
_signature = functools.cache(inspect.signature)


def pytorchs_own(name: str) -> Any:
    """This method of `nn.Module`, or MISSING if someone has replaced it."""
    method = vars(nn.Module)[name]
    return method if getattr(method, "__globals__", None) is vars(nn.modules.module) else MISSING


class Sandbox:
    def __init__(self, call_module: Callable[..., Any], may_fix_sizes: bool) -> None:
        self.guards = Guards()
        self.tracer = Tracer(self.guards, self._read_tensor, may_fix_sizes)
        self.results, self._substitutes = Results(self.tracer), Substitutes(self)
        self.is_wrapping_arguments = False
        self.functions = Functions(self)
        self._by_expression: dict[str, Any] = {}
        self._by_identity: dict[int, tuple[Any, Any, str]] = {}
        self._targets: list[Target] = []
        self._models: dict[int, Any] = {
            id(real): model
            for real, model in [
                (pytorchs_own("_wrapped_call_impl"), call_module),
                (pytorchs_own("__getattr__"), self._module_attribute),
                *self._substitutes.table(),
            ]
        }

    # Values.

    def wrap(self, value: Any, expression: str, is_state: bool = False) -> Any:
        """What the code gets for a value from outside, which `expression` finds again."""
        if expression not in self._by_expression:
            self._by_expression[expression] = self._wrap(value, expression, is_state)
        return self._by_expression[expression]

    def close(self) -> None:
        """Stand-ins refer back to the sandbox, so only the garbage collector would free the tensors."""
        for target in self._targets:
            target.value = None
        vars(self.tracer).clear()
        vars(self).clear()

    def _stand_in(self, value: Any, path: str) -> StandIn:
        self._targets.append(Target(self, value, path))
        return StandIn(self._targets[-1])

    def _wrap(self, value: Any, expression: str, is_state: bool) -> Any:
        guards, kind = self.guards, type(value)
        if is_constant(value):
            guards.require_constant(expression, value)
            return value
        if value is MISSING or issubclass(kind, _IDENTIFIED + _SLOT_METHODS):
            guards.require(f"{expression} is {guards.name(value)}")
            return value if value is MISSING else self._fixed(value)
        path = guards.bind(expression)
        if id(value) in self._by_identity:
            _, wrapped, first_path = self._by_identity[id(value)]
            guards.require(f"{path} is {first_path}")
            return wrapped
        if kind not in (Tensor, nn.Parameter):  # tensors have a guard of their own
            guards.require(f"type({path}) is {guards.name(kind)}")
        if kind is types.MethodType:
            parts = [self.wrap(getattr(value, name), f"{path}.{name}") for name in ("__func__", "__self__")]
            return self.internal(Method(*parts))
        if kind in (Tensor, nn.Parameter):
            wrapped = self.tracer.outside(value, path, is_state)
        elif issubclass(kind, Tensor):
            raise Unrecordable(f"it uses a {kind.__name__}")
        elif kind in CONTAINERS:
            wrapped = self._copy(value, path)
        else:
            wrapped = self._stand_in(value, path)
        self._by_identity[id(value)] = value, wrapped, path
        return wrapped

    def _fixed(self, value: Any) -> Any:
        """A class, function or Python module, which the guards know by its identity."""
        if (type(value) is type and value in HARMLESS_TYPES) or is_plain_enum(value):
            return value
        name = self.guards.name(value)
        if name not in self._by_expression:
            self._by_expression[name] = self._stand_in(value, name)
        return self._by_expression[name]

    def internal(self, value: Any) -> StandIn:
        return self._stand_in(value, "")

    def _copy(self, container: Any, path: str) -> Any:
        if len(container) > MAX_ITEMS:
            self.guards.require(f"len({path}) > {MAX_ITEMS}")
            raise Unrecordable(f"it reads a collection of more than {MAX_ITEMS} items")
        if isinstance(container, dict):
            if not is_constant(tuple(container)):
                raise Unrecordable("it reads a dictionary whose keys are objects")
            if all(type(key) is str for key in container):
                self.guards.require(f"[*{path}] == {self.guards.name(list(container))}")
            else:  # 1 and 1.0 are equal
                self.guards.require_constant(f"(*{path},)", tuple(container))
            if getattr(container, "__dict__", None):
                raise Unrecordable("it reads a dictionary that has attributes")
            items: Any = {
                key: self.wrap(item, f"{path}[{self.guards.name(key)}]") for key, item in container.items()
            }
        else:
            self.guards.require(f"len({path}) == {len(container)}")
            items = [self.wrap(item, f"{path}[{index}]") for index, item in enumerate(container)]
        copy = type(container)(items)
        self.results.watch(copy, path, self.is_wrapping_arguments)
        return copy

    def finish(self, result: Any) -> None:
        """Ends the graph, and checks what could not be seen at the time."""
        self.results.finish(result)
        self._substitutes.finish()
        if self.functions.catches and self.tracer.has_effects:
            raise Unrecordable("it catches errors, and changes state that a second attempt would change too")
        if self.functions.compares_identities and self.tracer.may_have_returned_argument:
            raise Unrecordable("it may compare tensors by identity")
        if (
            self.functions.compares_identities
            or self._substitutes.tells_objects_apart
            or self.results.written
        ):
            paths = [path for _, wrapped, path in self._by_identity.values() if type(wrapped) is not Symbol]
            self.guards.require(f"len({{*map(id, [{', '.join(paths)}])}}) == {len(paths)}")

    # Attributes.

    def member(self, kind: type, name: str, after: type | None = None) -> Any:
        """The class's attribute as it is stored, with a guard."""
        guards = self.guards
        classes = kind.__mro__ if after is None else kind.__mro__[kind.__mro__.index(after) + 1 :]
        found = class_member(classes, name)
        is_plain = not hasattr(type(found), "__get__") or type(found) in _PLAIN_DESCRIPTORS
        if after is None and is_plain and getattr(kind, name, MISSING) is found:  # the same, and faster
            guards.require(f"getattr({guards.name(kind)}, {name!r}, MISSING) is {guards.name(found)}")
        else:
            guards.require(f"{guards.name(kind)}.__mro__ == {guards.name(kind.__mro__)}")
            guards.require(f"class_member({guards.name(classes)}, {name!r}) is {guards.name(found)}")
        return found

    def _described(self, found: Any, owner: Any, name: str) -> Any:
        """What a class's attribute gives on an instance."""
        kind, text = type(found), self.guards.name(found)
        if kind is types.FunctionType or kind in _SLOT_METHODS:
            return self.internal(Method(self._fixed(found), owner))
        if kind is staticmethod:
            return self.wrap(found.__func__, f"{text}.__func__")
        if kind is classmethod:
            return self.internal(Method(self.wrap(found.__func__, f"{text}.__func__"), self.class_of(owner)))
        if kind is property:
            return self.wrap(found.fget, f"{text}.fget")(owner)
        if kind in (types.MemberDescriptorType, types.GetSetDescriptorType) and type(owner) is StandIn:
            return self._live(target_of(owner), name)
        if hasattr(kind, "__get__"):
            raise Unrecordable(f"{name} is a {kind.__name__}")
        return self.wrap(found, text)

    def _live(self, target: Target, name: str) -> Any:
        found = self.wrap(getattr(target.value, name, MISSING), f"getattr({target.path}, {name!r}, MISSING)")
        if found is MISSING:
            raise AttributeError(name)
        return found

    def special(self, stand_in: StandIn, name: str) -> Any:
        """A method that Python looks up in the class alone."""
        if type(made := target_of(stand_in).value) is Made:
            if name != "__getitem__":
                self.read(stand_in, name)
            return lambda key: self.internal(self.results.read(made, operator.getitem, key))
        found = self.member(self.type_of(stand_in), name)
        return found if found is MISSING else self._described(found, stand_in, name)

    def read(self, stand_in: StandIn, name: str) -> Any:
        target = target_of(stand_in)
        value = target.value
        if type(value) is Made:
            return self.internal(self.results.read(value, getattr, name))
        if type(value) is Super:
            found = self.member(self.type_of(value.owner), name, value.after)
            if found is MISSING:
                raise AttributeError(name)
            return self._described(found, value.owner, name)
        if issubclass(type(value), _IDENTIFIED):
            return self._live(target, name)
        try:
            return self.special(stand_in, "__getattribute__")(name)
        except AttributeError:
            if (fallback := self.special(stand_in, "__getattr__")) is MISSING:
                raise
            return fallback(name)

    def instance_dictionary(self, stand_in: StandIn) -> tuple[dict[str, Any], str]:
        target = target_of(stand_in)
        if not type(target.value).__dictoffset__:
            return {}, "()"
        getter = f"{self.guards.name(object.__getattribute__)}({target.path}, '__dict__')"
        is_usual = type(type(target.value).__getattribute__) is types.WrapperDescriptorType
        path = self.guards.bind(f"{target.path}.__dict__" if is_usual else getter)
        return object.__getattribute__(target.value, "__dict__"), path

    def _object_attribute(self, stand_in: StandIn, name: str) -> Any:
        """`object.__getattribute__`."""
        found = self.member(self.type_of(stand_in), name)
        if not hasattr(type(found), "__set__"):
            attributes, path = self.instance_dictionary(stand_in)
            if name in attributes:
                return self.wrap(attributes[name], f"{path}[{name!r}]")
            self.guards.require(f"{name!r} not in {path}")
        if found is MISSING:
            raise AttributeError(name)
        return self._described(found, stand_in, name)

    def _module_attribute(self, stand_in: StandIn, name: str) -> Any:
        """`nn.Module.__getattr__`, whose own code would put a guard on every attribute of the module."""
        attributes, path = self.instance_dictionary(stand_in)
        for table in ("_parameters", "_buffers", "_modules"):
            table_path = self.guards.bind(f"{path}[{table!r}]")
            if name in attributes[table]:
                return self.wrap(attributes[table][name], f"{table_path}[{name!r}]", is_state=True)
            self.guards.require(f"{name!r} not in {table_path}")
        raise AttributeError(name)

    def _read_tensor(self, symbol: Symbol, name: str) -> Any:
        found = self.member(self.type_of(symbol), name)
        if name in graph.QUERIES and type(found) is types.GetSetDescriptorType:
            return self.tracer.query(symbol, name)
        if name in graph.QUERIES and (name == "__len__" or operators.is_tensor_operation(found)):
            return self.internal(Method(functools.partial(self.tracer.query, symbol), name))
        if name == "__class__":
            return self.class_of(symbol)
        if type(found) is types.FunctionType or type(found) in _SLOT_METHODS:
            return self._described(found, symbol, name)
        raise Unrecordable(f"it reads a tensor's {name}")

    # Types.

    def type_of(self, value: Any) -> type:
        if type(value) is Symbol:
            return type(state_of(value).example)
        if type(value) in (Shape, Size):
            return value.__class__
        if type(value) is not StandIn:
            return type(value)
        if type(made := target_of(value).value) is Made and made.kind:
            return made.kind
        if not target_of(value).path:
            raise Unrecordable("it inspects a method, or a field of an object that it has made")
        return type(target_of(value).value)

    def class_of(self, value: Any) -> Any:
        """As the code gets it."""
        return self._fixed(self.type_of(value))

    # Calls.

    def call(self, callee: StandIn, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        target = target_of(callee)
        value, kind = target.value, type(target.value)
        if kind is Method:
            return value.function(value.owner, *arguments, **named)
        if id(value) in self._models:
            return self._models[id(value)](*arguments, **named)
        is_lookup = kind is types.WrapperDescriptorType and value.__name__ == "__getattribute__"
        if is_lookup and value.__objclass__ in _USUAL_LOOKUPS:
            return self._object_attribute(*arguments)
        if kind is functools.partial:
            return callee.func(*callee.args, *arguments, **(callee.keywords | named))
        if not issubclass(kind, _IDENTIFIED + _SLOT_METHODS):
            return required(callee, "__call__")(*arguments, **named)
        if any(value is function for function in HARMLESS_FUNCTIONS):
            return value(*arguments, **named)
        if is_setting_getter(value) and is_constant(arguments) and not named:
            return self._substitutes.again(value, *arguments)
        if operators.is_tensor_operation(value):
            return self._operation(value, arguments, named)
        if kind is types.FunctionType:
            return self.functions.confined(value)(*arguments, **named)
        if isinstance(value, type) and (dataclasses.is_dataclass(value) or hasattr(value, "_fields")):
            return self.internal(self.results.make(value, arguments, named))
        raise Unrecordable(f"it calls {getattr(value, '__qualname__', value.__name__)}")

    def _operation(self, function: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        name = function.__name__
        if name in operators.WHOLE_FUNCTIONALS and type(function) is types.FunctionType:
            inner = hasattr(torch, name) and real_of(getattr(self._fixed(torch), name))
            if inner and not operators.is_tensor_operation(inner):
                return self.functions.confined(function)(*arguments, **named)
            # By name, since the functional and the operator under it order their arguments differently.
            (bound := _signature(function).bind(*arguments, **named)).apply_defaults()
            arguments, named = (), bound.arguments
        if self.results.has_made:
            raise Unrecordable("it goes on after making an object")
        self.results.note_writes()
        return self.tracer.apply(function, arguments, named)
