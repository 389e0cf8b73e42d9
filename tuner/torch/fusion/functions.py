"""Makes a Python function safe to record: the same code, with stand-ins for all that it can reach."""

import builtins
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

from tuner.torch.fusion.guards import Unrecordable
from tuner.torch.fusion.harmless import inspect_code


class Globals(dict[str, Any]):
    def __init__(self, sandbox: Any, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={"__import__": self._import})
        self._sandbox, self._real = sandbox, real

    def _import(self, name: str, _globals: Any, _locals: Any, members: Any, level: int) -> Any:
        name = importlib.util.resolve_name("." * level + name, self._real.get("__package__"))
        if name not in sys.modules:  # loading it would run its code
            raise Unrecordable(f"it imports {name}")
        name = name if members else name.partition(".")[0]
        return self._sandbox.wrap(sys.modules[name], f"{self._sandbox.guards.name(sys.modules)}[{name!r}]")

    def __missing__(self, name: str) -> Any:
        guards, source = self._sandbox.guards, self._real
        if name not in source:
            guards.require(f"{name!r} not in {guards.name(source)}")
            source = vars(builtins)
        return self._sandbox.wrap(source[name], f"{guards.name(source)}[{name!r}]")


def _without_dynamos_patch(function: Any) -> Any:
    """An exported module's checks of its inputs are wrapped so, which matters only to the compiler."""
    if not function.__code__.co_qualname.startswith("wrap_dunder_call_ctx_manager."):
        return function
    wrapper = inspect.getclosurevars(function).nonlocals
    return wrapper["func"] if type(wrapper["self"]).__name__ == "DynamoConfigPatchProxy" else function


class Functions:
    def __init__(self, sandbox: Any) -> None:
        self._sandbox = sandbox
        self._confined: dict[Any, Callable[..., Any]] = {}
        self.compares_identities = False
        self.has_try = self.catches = False  # around a tensor operation

    def confined(self, function: Any) -> Callable[..., Any]:
        if function not in self._confined:
            self._confined[function] = self._confine(_without_dynamos_patch(function))
        return self._confined[function]

    def _confine(self, function: Any) -> Callable[..., Any]:
        guards, wrap, code = self._sandbox.guards, self._sandbox.wrap, function.__code__
        path, inspected = guards.name(function), inspect_code(code, code.co_freevars)
        guards.require(f"{path}.__code__ is {guards.name(code)}")
        if inspected.refusal:
            raise Unrecordable(inspected.refusal)
        # PyTorch's own code compares only types and sentinels so, which have guards of their own.
        is_pytorchs = function.__globals__.get("__name__", "").split(".")[0] == "torch"
        self.compares_identities |= inspected.compares_identities and not is_pytorchs
        closure = tuple(
            types.CellType(wrap(cell.cell_contents, f"{path}.__closure__[{index}].cell_contents"))
            for index, cell in enumerate(function.__closure__ or ())
        )
        defaults = wrap(function.__defaults__, f"{path}.__defaults__")
        # A handler could take a stand-in's failure for the model's own, so the code runs without any.
        code = code.replace(co_exceptiontable=b"") if inspected.has_try else code
        confined = types.FunctionType(
            code, Globals(self._sandbox, function.__globals__), None, defaults, closure
        )
        if code.co_kwonlyargcount:
            confined.__kwdefaults__ = wrap(function.__kwdefaults__, f"{path}.__kwdefaults__")
        return partial(self._without_raising, confined, inspected.catches) if inspected.has_try else confined

    def _without_raising(self, function: Any, catches: bool, /, *arguments: Any, **named: Any) -> Any:
        nodes = self._sandbox.tracer.graph.nodes
        count = len(nodes)
        try:
            result = function(*arguments, **named)
        except Exception as error:
            raise Unrecordable(f"{function.__qualname__} has a try block, and raises {error!r}") from None
        if len(nodes) > count:
            self.has_try, self.catches = True, self.catches or catches
        return result
