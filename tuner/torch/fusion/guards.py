"""The facts that a recording relied on, as Python source that checks them again."""

import enum
import re
import types
import weakref
from typing import Any

import torch

MISSING: Any = object()

CONSTANT_TYPES = (
    *(bool, int, float, complex, str, bytes, range, types.NoneType, types.EllipsisType),
    types.NotImplementedType,
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)


class Unrecordable(BaseException):
    """The module does something that a program cannot repeat. No `except Exception` may hide that."""


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    return kind in CONSTANT_TYPES or is_plain_enum(kind) or (kind is tuple and all(map(is_constant, value)))


def is_plain_enum(kind: Any) -> bool:
    """Its members are only names for constants. Other enums' code would run, and be read, with no guard."""
    if type(kind) is not enum.EnumType:
        return False
    members: Any = kind.__members__
    own = [vars(base) for base in kind.__mro__ if base.__module__ not in ("enum", "builtins")]
    return all(is_constant(member.value) for member in members.values()) and all(
        name in members
        or (name[0] == "_" and getattr(value, "__module__", None) in (None, "enum", "builtins"))
        for table in (*own, *map(vars, members.values()))
        for name, value in table.items()
        if value is not kind
    )


def is_same(value: Any, constant: Any) -> bool:
    """Stricter than `==`: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    return type(value) is type(constant) and is_constant(value) and repr(value) == repr(constant)


def class_member(classes: tuple[type, ...], name: str) -> Any:
    """What attribute lookup finds in these classes, before any descriptor runs."""
    return next((vars(kind)[name] for kind in classes if name in vars(kind)), MISSING)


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
        self._names: dict[int, tuple[str, Any]] = {}  # which keeps the object, so that its id stays its own
        self._variables: dict[str, str] = {}
        self._conditions: set[str] = set()

    def name(self, value: Any) -> str:
        """Source text for this very object."""
        if value is None or type(value) is bool:
            return repr(value)
        if id(value) not in self._names:
            name = f"c{len(self._names)}"
            self.namespace[name] = value
            if isinstance(value, types.FunctionType | types.BuiltinFunctionType | type):
                # A closure, a bound method or a local class may hold the caller's tensors.
                self.namespace[name] = weakref.ref(value)
                name = self.bind(f"{name}()")
                self.require(f"{name} is not None")
            self._names[id(value)] = name, value
        return self._names[id(value)][0]

    def bind(self, expression: str) -> str:
        """A variable that holds the expression's value from here on."""
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            self._variables[expression] = f"v{len(self._variables)}"
            self.lines.append(f"{self._variables[expression]} = {expression}")
        return self._variables[expression]

    def container_of(self, variable: str) -> str:
        """What the variable was taken from, if it is an item."""
        return next(text for text, name in self._variables.items() if name == variable).partition("[")[0]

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

    def keep_ends(self, count: int) -> None:
        """Drops all but so many lines at either end, and the variables that those use."""
        kept, needed = [], set[str]()
        for number, line in reversed(list(enumerate(self.lines))):
            if not count <= number < len(self.lines) - count or line.partition(" = ")[0] in needed:
                kept.append(line)
                needed.update(re.findall(r"\bv\d+\b", line))
        self.lines = kept[::-1]
