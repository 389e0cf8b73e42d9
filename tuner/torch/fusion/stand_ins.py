"""What a module's code holds, while it is recorded, in place of the objects from outside."""

from dataclasses import dataclass
from typing import Any

from tuner.torch.fusion.guards import MISSING, Unrecordable


class StandIn:
    """Python's special methods go to the sandbox, like all attributes. Those that are missing raise."""

    __slots__ = ("target",)

    def __init__(self, target: "Target") -> None:
        object.__setattr__(self, "target", target)

    def __getattribute__(self, name: str) -> Any:
        return target_of(self).sandbox.read(self, name)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return target_of(self).sandbox.call(self, arguments, named)

    def __setattr__(self, name: str, value: Any = None) -> None:
        raise Unrecordable(f"it sets the attribute {name}")

    __delattr__ = __setattr__

    def __bool__(self) -> bool:
        for name in ("__bool__", "__len__"):
            if (method := target_of(self).sandbox.special(self, name)) is not MISSING:
                return bool(method())
        return True

    def __reversed__(self) -> Any:
        if (method := target_of(self).sandbox.special(self, "__reversed__")) is not MISSING:
            return method()
        return map(required(self, "__getitem__"), reversed(range(required(self, "__len__")())))

    def __repr__(self) -> str:
        target = target_of(self)
        if isinstance(target.value, type) and type(target.value).__repr__ is type.__repr__:
            return target.sandbox.wrap(repr(target.value), f"repr({target.path})")
        raise Unrecordable("it turns an object into text")


@dataclass
class Target:
    sandbox: Any  # which answers for it
    value: Any
    path: str  # the guards' variable for it


@dataclass
class Method:
    function: Any
    owner: Any


@dataclass
class Super:
    after: type
    owner: StandIn


@dataclass
class Made:
    """An instance of a dataclass or a named tuple, or a tensor in one, which the code may only return."""

    kind: type | None
    node: Any
    tensors: tuple[str | int, ...] = ()  # the fields that were given one, and 0 if the first was


def target_of(stand_in: Any) -> Target:
    return object.__getattribute__(stand_in, "target")


def real_of(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(real_of, value))
    return target_of(value).value if type(value) is StandIn else value


def required(stand_in: StandIn, name: str) -> Any:
    if (method := target_of(stand_in).sandbox.special(stand_in, name)) is MISSING:
        raise Unrecordable(f"it needs {name} of a {type(target_of(stand_in).value).__name__}")
    return method


for _name in ("__eq__", "__ne__", "__hash__", "__len__", "__iter__", "__getitem__", "__contains__"):
    setattr(StandIn, _name, lambda stand_in, *others, name=_name: required(stand_in, name)(*others))
