"""The sizes of a module's inputs as values of its program, so that one recording serves every size.

Arithmetic on them becomes an expression that the program evaluates, and a comparison becomes a guard. Any
other use needs the number itself, and ties the recording to the sizes that it saw.
"""

import math
import operator
from typing import Any

import torch

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OTHER_USES = ("index", "int", "float", "hash", "repr", "format", "round", "trunc", "abs", "pos", "invert")
_OTHER_ARITHMETIC = ("pow", "divmod", "and", "or", "xor", "lshift", "rshift")


class Size:
    """A number that follows from the inputs' sizes."""

    __slots__ = ("tracer", "value", "variable")

    def __init__(self, tracer: Any, expression: str, value: Any) -> None:
        self.tracer, self.variable, self.value = tracer, tracer.guards.bind(expression), value

    def fixed(self) -> Any:
        self.tracer.fix_sizes()
        return self.value

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.value, name):
            raise AttributeError(name)
        return getattr(self.fixed(), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __ceil__(self) -> "Size":
        return Size(self.tracer, f"{self.variable}.__ceil__()", math.ceil(self.value))

    def __floor__(self) -> "Size":
        return Size(self.tracer, f"{self.variable}.__floor__()", math.floor(self.value))


def _binary(name: str, symbol: str, is_reflected: bool = False) -> Any:
    def method(size: Size, other: Any) -> Any:
        if not issubclass(type(other), Size | int | float):
            return NotImplemented
        guards, step = size.tracer.guards, -1 if is_reflected else 1
        text, number = (other.variable, other.value) if type(other) is Size else (guards.name(other), other)
        value = getattr(operator, f"__{name}__")(*(size.value, number)[::step])
        expression = f" {symbol} ".join((size.variable, text)[::step])
        if name in _ARITHMETIC:
            return Size(size.tracer, expression, value)
        size.tracer.conditions.append(expression if value else f"not {expression}")
        return value

    return method


def _on_the_number(name: str) -> Any:
    def method(*operands: Any) -> Any:
        first, *others = (operand.fixed() if type(operand) is Size else operand for operand in operands)
        answer = getattr(first, name)(*others)
        # An integer leaves arithmetic with a float to the float.
        return getattr(float(first), name)(*others) if answer is NotImplemented and "pow" in name else answer

    return method


for _name, _symbol in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Size, f"__{_name}__", _binary(_name, _symbol))
for _name, _symbol in _ARITHMETIC.items():
    setattr(Size, f"__r{_name}__", _binary(_name, _symbol, is_reflected=True))
for _name in (*_OTHER_USES, *_OTHER_ARITHMETIC, *(f"r{name}" for name in _OTHER_ARITHMETIC)):
    setattr(Size, f"__{_name}__", _on_the_number(f"__{_name}__"))


class Shape(tuple[Any, ...]):
    """`torch.Size`, which holds only integers."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if type(index) is slice else found

    def __add__(self, other: Any) -> Any:
        return Shape(super().__add__(other))

    def __repr__(self) -> str:
        return repr(torch.Size([size.fixed() if type(size) is Size else size for size in self]))

    def numel(self) -> Any:
        return math.prod(self)
