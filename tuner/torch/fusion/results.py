"""What a recorded call leaves behind: the value that it returns, and the lists that it has written to."""

import dataclasses
import operator
from collections import OrderedDict
from typing import Any

import torch

from tuner.torch.fusion.graph import CONTAINERS, Symbol, Tracer, add_call
from tuner.torch.fusion.guards import Unrecordable, is_constant
from tuner.torch.fusion.sizes import Shape
from tuner.torch.fusion.stand_ins import Made, StandIn, target_of


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _has_changed(container: Any, contents: list[Any]) -> bool:
    now = _contents(container)
    has_attributes = bool(getattr(container, "__dict__", None))
    return has_attributes or len(now) != len(contents) or any(map(operator.is_not, now, contents))


class Results:
    """The code holds copies of the containers from outside, so its writes are found by comparing."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._lists: list[tuple[list[Any], list[Any], str, bool]] = []
        self._unchanging: list[tuple[Any, list[Any]]] = []
        self._nodes: dict[int, Any] = {}  # by the id of a container. None for a copy that nothing may hold
        self.written: set[str] = set()  # the variables of lists
        self.has_made = False

    def watch(self, copy: Any, variable: str, is_argument: bool) -> None:
        if type(copy) is list:
            self._lists.append((copy, list(copy), variable, is_argument))
            self._nodes[id(copy)] = variable
        elif type(copy) is not tuple:
            self._unchanging.append((copy, _contents(copy)))
            self._nodes[id(copy)] = None

    def note_writes(self) -> None:
        """In their turn, so that a cache's old tensors are freed as early as by the module's own code."""
        for copy, contents, variable, is_argument in self._lists:
            if _has_changed(copy, contents):
                if len(copy) == len(contents):
                    writes = [(index, item) for index, item in enumerate(copy) if item is not contents[index]]
                elif is_argument:
                    writes = [(slice(None), list(copy))]  # type: ignore[list-item]
                else:  # most likely a log, which would need a new recording for each call
                    raise Unrecordable("it changes the length of a list that it keeps")
                for index, item in writes:
                    self._add(operator.setitem, self._tracer.variable(variable), index, self._node(item))
                contents[:] = copy
                self._tracer.has_effects = True
                self.written.add(variable)

    def _add(self, function: Any, *arguments: Any, named: Any = None) -> Any:
        return add_call(self._tracer.graph, function, *arguments, name="result", named=named)

    def _node(self, value: Any) -> Any:
        """What makes the value again. A container that appears twice is made once."""
        kind = type(value)
        if kind is StandIn and type(made := target_of(value).value) is Made:
            return made.node
        if is_constant(value):
            return self._tracer.constant(value)
        if kind not in (*CONTAINERS, Shape):
            return self._tracer.argument(value)
        if id(value) not in self._nodes:
            items = [*value.items()] if kind in (dict, OrderedDict) else value
            self._nodes[id(value)] = self._add(
                torch.Size if kind is Shape else kind, [*map(self._node, items)]
            )
            self._unchanging.append((value, _contents(value)))
        if (found := self._nodes[id(value)]) is None:
            raise Unrecordable("it passes on a dictionary that it did not make")
        return self._tracer.variable(found) if type(found) is str else found

    def make(self, kind: type, arguments: tuple[Any, ...], named: dict[str, Any]) -> Made:
        """The program calls the class itself. Its code is not recorded, so no operation may come after it."""
        self.note_writes()
        self.has_made = True
        keywords = {name: self._node(value) for name, value in named.items()}
        names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
        given = dict(zip(names, arguments, strict=False)) | named
        tensors = [name for name in names if type(given.get(name)) is Symbol]
        node = self._add(kind, *map(self._node, arguments), named=keywords)
        return Made(kind, node, (*tensors, *[0 for name in names[:1] if name in tensors]))

    def read(self, made: Made, function: Any, key: Any) -> Made:
        """A field, by `getattr` or `operator.getitem`. The program reads it from the real object."""
        if type(key) not in (str, int) or key not in made.tensors:
            raise Unrecordable(f"it reads {key} of an object that it has made")
        return Made(None, self._add(function, made.node, key))

    def finish(self, returned: Any) -> None:
        self.note_writes()
        self._tracer.graph.output(self._node(returned))
        if any(_has_changed(*pair) for pair in self._unchanging):
            raise Unrecordable("it changes a dictionary, or a container that it has stored")
