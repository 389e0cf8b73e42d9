"""Gives a module new behaviour by changing its class, so that it keeps its identity, state and hooks."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

Deriver = Callable[[type], type]


def _new(derive: Deriver, original: type) -> Any:
    return object.__new__(derive(original))


def derived_class(derive: Deriver, original: type, bases: tuple[type, ...], **members: Any) -> type:
    """A class that looks like `original`. Pickles name `derive(original)`, as it has no name of its own."""

    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        return _new, (derive, original), module.__getstate__()

    looks = {"__module__": original.__module__, "__doc__": original.__doc__, "__reduce_ex__": reduce}
    return type(original.__name__, bases, looks | members)


def change_class(module: nn.Module, derive: Deriver) -> None:
    cls = type(module)
    if parametrize.is_parametrized(module):
        # PyTorch keeps each parametrization in a class of the module's own, which must stay outermost.
        module.__class__ = type(cls.__name__, (derive(cls.__bases__[0]),), dict(vars(cls)))
    else:
        module.__class__ = derive(cls)
