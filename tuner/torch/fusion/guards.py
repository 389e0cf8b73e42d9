"""The facts that a recording relied on, as Python source that checks them again."""

import enum
import types
from collections.abc import Callable
from typing import Any

import torch

MISSING: Any = object()

_CONSTANTS = (
    *(bool, int, float, complex, str, bytes, range, types.NoneType, types.EllipsisType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)


class Unrecordable(BaseException):
    """The module does something that a program cannot repeat. No `except Exception` may hide that."""


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    if issubclass(kind, enum.Enum):
        return _is_only_a_name(value)
    return kind in _CONSTANTS or (kind is tuple and all(map(is_constant, value)))


def _is_only_a_name(member: enum.Enum) -> bool:
    """Otherwise its methods would run, and its state be read, with no guard."""
    own_classes = [each for each in type(member).__mro__ if each.__module__ not in ("enum", "builtins")]
    has_methods = any(
        hasattr(each, "__get__") and not name.endswith("_") and name not in type(member).__members__
        for kind in own_classes
        for name, each in vars(kind).items()
    )
    state = [each for name, each in vars(member).items() if not name.startswith("_")]
    return not has_methods and not callable(member) and is_constant((member.value, *state))


def is_same(value: Any, constant: Any) -> bool:
    """Stricter than `==`: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    return type(value) is type(constant) and is_constant(value) and repr(value) == repr(constant)


def class_member(classes: tuple[type, ...], name: str) -> Any:
    """What attribute lookup finds in these classes, before any descriptor runs."""
    return next((vars(each)[name] for each in classes if name in vars(each)), MISSING)


class Guards:
    """Every expression starts from the call's own arguments or from a function's globals.

    So a program holds no module and no tensor, and follows whatever is put in their place.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {
            "MISSING": MISSING,
            "is_same": is_same,
            "class_member": class_member,
        }
        self._names: dict[int, str] = {}
        self._variables: dict[str, str] = {}
        self._conditions: set[str] = set()

    def name(self, value: Any) -> str:
        """Source text for this very object."""
        if value is None or type(value) is bool:
            return repr(value)
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.namespace[name] = value
        return name

    def bind(self, expression: str) -> str:
        """A variable that holds the expression's value from here on."""
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            self._variables[expression] = f"v{len(self._variables)}"
            self.lines.append(f"{self._variables[expression]} = {expression}")
        return self._variables[expression]

    def require(self, condition: str) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.lines.append(f"if not ({condition}): return MISSING")

    def require_constant(self, expression: str, value: Any) -> None:
        name = self.name(value)
        if value is None or type(value) is bool:
            self.require(f"{expression} is {name}")
        else:
            self.require(f"(found := {expression}) is {name} or is_same(found, {name})")

    def function(self, title: str, body: list[str]) -> Callable[..., Any]:
        """Checks the guards and then runs `body`. It returns MISSING if one of them fails."""
        lines = [
            "def program(module, arguments, named):",
            "    try:",
            *[f"        {line}" for line in self.lines],
            "    except (LookupError, AttributeError, ValueError): return MISSING",
            *[f"    {line}" for line in body],
        ]
        exec(compile("\n".join(lines), f"<convtune: {title}>", "exec"), self.namespace)
        return self.namespace.pop("program")
