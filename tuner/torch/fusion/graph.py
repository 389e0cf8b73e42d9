"""Notes the tensor operations of one call in a `torch.fx` graph, as they run on the caller's tensors.

That has no effect outside, since what is to be changed in place is copied first. A node's `meta` holds:
  val         a meta tensor like its result, with "device" and "needs_gradient" beside it
  is_dynamic  whether its sizes may differ in a later call
  memory      where its result may lie: nodes, the storages of parameters and buffers, or None for the inputs
  writes      the memory that it changes
  module      a weak reference to the module that runs it
"""

import contextlib
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from tuner.torch.fusion import operators
from tuner.torch.fusion.guards import Guards, Unrecordable, is_constant
from tuner.torch.fusion.operators import Operator, tensors_in
from tuner.torch.fusion.sizes import Shape, Size

_C: Any = torch._C

CONTAINERS = (tuple, list, dict, OrderedDict)
# What a model may ask about a tensor. Each answer follows from what the guards check of the outside tensors.
_SHAPE_QUERIES = ("shape", "size", "numel", "nelement")
_SIZE_QUERIES = (*_SHAPE_QUERIES, "__len__", "stride", "is_contiguous")
_RANK_QUERIES = ("ndim", "dim", "ndimension")
_KIND_QUERIES = ("dtype", "device", "layout", "requires_grad", "is_cuda", "is_cpu", "is_nested")
QUERIES = (*_SIZE_QUERIES, *_RANK_QUERIES, *_KIND_QUERIES, "is_floating_point", "is_complex")
_FUSED_FOR_ONE_RANK = (*operators.CONVOLUTIONS, "normalize")
# fx prints these as they are.
_LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


class OperationFailed(BaseException):
    """PyTorch refused this call's arguments. The module's own code will raise the error."""


class NeedsSizes(Unrecordable):
    """Only a recording for every size was wanted, and this one would serve a single size."""


@dataclass
class _State:
    node: fx.Node
    example: Tensor
    read: Callable[..., Any]


class Symbol:
    """What the model's code holds in place of a tensor. An in-place operation moves it on to a new node."""

    __slots__ = ("state",)

    def __init__(self, state: _State) -> None:
        object.__setattr__(self, "state", state)

    def __getattribute__(self, name: str) -> Any:
        return state_of(self).read(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unrecordable(f"it sets a tensor's {name}")


def state_of(symbol: Symbol) -> _State:
    return object.__getattribute__(symbol, "state")


def _refuse(symbol: Symbol, *arguments: Any) -> None:
    raise Unrecordable("it looks at a tensor's values")


for _name in (*operators.SPECIAL_METHODS, "__len__"):
    setattr(Symbol, _name, lambda symbol, *others, name=_name: getattr(symbol, name)(*others))
for _name in ("bool", "int", "float", "index", "iter", "reversed", "contains", "hash", "repr", "format"):
    setattr(Symbol, f"__{_name}__", _refuse)


def as_target(function: Any, name: str) -> Any:
    """fx would look PyTorch's own functions up by name in every call, and find whatever has replaced them."""
    target: Any = functools.partial(function)
    target.__name__ = name
    return target


def add_call(graph: fx.Graph, function: Any, *arguments: Any, name: str = "", named: Any = None) -> fx.Node:
    target = as_target(function, name or function.__name__)
    node = graph.create_node("call_function", target, arguments, named, name="value")
    is_dynamic = any(operand.meta.get("is_dynamic") for operand in node.all_input_nodes)
    node.meta.update(is_dynamic=is_dynamic, memory={node})
    return node


def value_of(node: Any) -> Any:
    """A tensor with the sizes, strides and type of the node's result. Dynamo has another name for it."""
    meta = getattr(node, "meta", {})
    return meta.get("val", meta.get("example_value"))


def returned_memory(graph: fx.Graph) -> set[Any]:
    """Where the values lie that the module's caller gets."""
    ends = [node for node in graph.nodes if getattr(node.target, "__name__", node.op) in ("result", "output")]
    return {place for end in ends for node in end.all_input_nodes for place in node.meta.get("memory", ())}


class Tracer:
    def __init__(self, guards: Guards, read: Callable[..., Any], may_fix_sizes: bool) -> None:
        self.guards, self._read, self._may_fix_sizes = guards, read, may_fix_sizes
        self.graph = fx.Graph()
        self.tensors: dict[fx.Node, Tensor] = {}  # from outside
        self.sizes: dict[fx.Node, Any] = {}  # that operations take, with their values in this call
        self.conditions: list[str] = []  # on those sizes, which the code has branched on
        self.module: Any = None
        self.has_fixed_sizes = False  # the recording serves only the sizes that it saw
        self.has_effects = False  # the call cannot be made again once it has begun
        self.may_have_returned_argument = False
        self._ranks_depend_on_sizes = self._may_lose_an_axis = self._sizes_depend_on_values = False
        self._variables: dict[str, fx.Node] = {}
        self._modes = _C._len_torch_function_stack()

    def variable(self, name: str) -> fx.Node:
        """The node for one of the guards' variables."""
        if name not in self._variables:
            with self.graph.inserting_before():
                self._variables[name] = self.graph.placeholder(name)
        return self._variables[name]

    def outside(self, tensor: Tensor, variable: str, is_state: bool) -> Symbol:
        """Parameters and buffers are state, whose sizes are always guarded. All other tensors are inputs."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            self.guards.require(f"{variable}.layout is {self.guards.name(tensor.layout)}")
            raise Unrecordable("a tensor is sparse, nested or quantised")
        self.tensors[node := self.variable(variable)] = tensor
        node.meta.update(is_dynamic=not is_state, memory={_C._storage_id(tensor) if is_state else None})
        return self._symbol(node, tensor)

    def _symbol(self, node: fx.Node, example: Tensor) -> Symbol:
        value = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device="meta")
        needs_gradient = example.requires_grad and torch.is_grad_enabled()
        node.meta.update(val=value, device=example.device, needs_gradient=needs_gradient)
        return Symbol(_State(node, example, self._read))

    def fix_sizes(self) -> None:
        if not self._may_fix_sizes:
            raise NeedsSizes("it reads sizes")
        self.has_fixed_sizes = True

    def _depend_on_sizes(self, node: fx.Node) -> None:
        if self._sizes_depend_on_values and node.op != "placeholder":
            raise Unrecordable("it reads a size that may depend on a tensor's values")
        if node.meta["is_dynamic"]:
            self.fix_sizes()

    def query(self, symbol: Symbol, name: str, /, *arguments: Any, **named: Any) -> Any:
        """A property if `name` is one, and else a method call."""
        node, example = state_of(symbol).node, state_of(symbol).example
        if not is_constant(given := (*arguments, *named.values())):
            raise Unrecordable(f"it passes a tensor to {name}")
        is_input = node in self.tensors and node.meta["is_dynamic"]
        if name in _SHAPE_QUERIES and is_input and not self.has_fixed_sizes:
            shape = Shape(
                Size(self, f"{node.target}.shape[{axis}]", size) for axis, size in enumerate(example.shape)
            )
            return shape.numel() if name in ("numel", "nelement") else shape[given[0]] if given else shape
        if name in _SIZE_QUERIES or (name in _RANK_QUERIES and self._ranks_depend_on_sizes):
            self._depend_on_sizes(node)
        answer = getattr(example, name)
        return answer(*arguments, **named) if callable(answer) else answer

    def constant(self, value: Any) -> fx.Node:
        return add_call(self.graph, lambda: value, name="constant")

    def argument(self, value: Any) -> Any:
        """The value as a node takes it."""
        kind = type(value)
        if kind is Symbol:
            # A write by index or through another view may have given it a gradient since its node was made.
            node, example = state_of(value).node, state_of(value).example
            node.meta["needs_gradient"] |= example.requires_grad and torch.is_grad_enabled()
            return node
        if kind is Size:
            self.sizes[node := self.variable(value.variable)] = value.value
            node.meta["is_dynamic"] = True
            return node
        if kind is slice:
            return slice(*self.argument((value.start, value.stop, value.step)))
        if kind in (tuple, list, torch.Size, Shape):
            return (list if kind is list else tuple)(map(self.argument, value))
        if not is_constant(value):
            raise Unrecordable("it passes on an object that is neither a tensor nor a constant")
        return value if kind in _LITERALS else self.constant(value)

    def apply(self, function: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        described = operators.operator_named(function.__name__)
        if described is None or named.get("out") is not None or (described.in_place and not arguments):
            raise Unrecordable(f"it calls {function.__name__}")
        given = operators.by_name(described.name, arguments, named)
        if not (described.is_known or (given and described.name in operators.NORMS_WITH_STATE)):
            raise Unrecordable(f"{function.__name__} may change state")
        if _C._len_torch_function_stack() != self._modes:  # `torch.device` is the one that it can reach
            raise Unrecordable("it enters a mode")
        if operators.is_idle_dropout(described, given):
            return given["input"]
        keywords = {name: self.argument(value) for name, value in named.items()}
        node = add_call(self.graph, function, *self.argument(arguments), named=keywords)
        written = arguments[:1] if described.in_place else operators.moved_statistics(described, given)
        node.meta.update(
            module=self.module, writes={place for t in written for place in self._prepare_write(t)}
        )
        if described.name in operators.CONVOLUTIONS:  # the patterns need its geometry as numbers
            if given.get("padding") == "same":
                self._depend_on_sizes(state_of(given["weight"]).node)
            if not self.sizes.keys().isdisjoint(node.all_input_nodes):
                self.fix_sizes()
        examples = fx.node.map_aggregate((arguments, named), _example)
        result = self._run(function, operators.is_random(described, given), *examples)
        if result is NotImplemented:  # as from `tensor == None`
            self.graph.erase_node(node)
            return result
        self._sizes_depend_on_values |= operators.takes_sizes_from_values(described, *examples)
        if described.name == "squeeze":
            self._ranks_depend_on_sizes = True
            self._may_lose_an_axis |= (
                len(arguments) + len(named) == 1 or result.dim() == tensors_in(examples)[0].dim()
            )
        elif self._may_lose_an_axis and described.name in _FUSED_FOR_ONE_RANK and result.dim() > 2:
            self._depend_on_sizes(node)
        if described.in_place:
            if result is not None:
                node.meta["memory"] = node.meta["writes"]
                state_of(arguments[0]).node = state_of(self._symbol(node, result)).node
            return None if result is None else arguments[0]
        is_cast = described.name in operators.CASTS and "memory_format" not in named
        if arguments and result is examples[0][0] and (is_cast or self.has_fixed_sizes):
            # It returns its argument in every call that the guards admit.
            if is_cast:
                self.graph.erase_node(node)
            else:
                node.meta["memory"] = state_of(arguments[0]).node.meta["memory"]
                state_of(arguments[0]).node = state_of(self._symbol(node, result)).node
            return arguments[0]
        pairs = [(new, old) for new in tensors_in(result) for old in tensors_in(examples)]
        depends_on_sizes = described.name in operators.SOMETIMES_IDLE and not (
            is_cast or self.has_fixed_sizes
        )
        self.may_have_returned_argument |= depends_on_sizes or any(new is old for new, old in pairs)
        if described.may_alias or any(_C._is_alias_of(new, old) for new, old in pairs):
            node.meta["memory"].update(*[operand.meta.get("memory", ()) for operand in node.all_input_nodes])
        return (
            self._symbol(node, result) if isinstance(result, Tensor) else self._parts(node, described, result)
        )

    def _run(self, function: Any, is_random: bool, arguments: Any, named: Any) -> Any:
        self.has_effects |= is_random
        devices = range(torch.cuda.device_count() if is_random and torch.cuda.is_initialized() else 0)
        try:
            with torch.random.fork_rng(devices) if is_random else contextlib.nullcontext():
                return function(*arguments, **named)
        except Exception as error:
            raise OperationFailed from error

    def _parts(self, whole: fx.Node, described: Operator, results: Any) -> Any:
        if not (isinstance(results, tuple | list) and all(isinstance(part, Tensor) for part in results)):
            raise Unrecordable(f"it takes a Python value from {described.name}")
        if type(results) in CONTAINERS:  # as from `chunk`, so their number may depend on a size
            self._depend_on_sizes(whole)
        parts = [add_call(self.graph, operator.getitem, whole, index) for index in range(len(results))]
        for part in parts:
            part.meta["memory"] = whole.meta["memory"]
        return type(results)(list(map(self._symbol, parts, results)))

    def _prepare_write(self, target: Any) -> set[Any]:
        """Returns the memory that is written. For a tensor from outside, a copy is changed in its place."""
        if type(target) is not Symbol:
            raise Unrecordable("it changes a list of tensors in place")
        state, memory = state_of(target), state_of(target).node.meta["memory"]
        if all(type(place) is fx.Node for place in memory):
            return memory
        self.has_effects = True
        if state.example is self.tensors.get(state.node):
            # A view that was taken earlier would not see the change.
            if not any(memory <= user.meta["memory"] for user in state.node.users):
                state.example = state.example.clone()
                return memory
        elif not any(_C._is_alias_of(state.example, tensor) for tensor in self.tensors.values()):
            return memory
        raise Unrecordable("it changes an input, a parameter or a buffer through a view")


def _example(value: Any) -> Any:
    return state_of(value).example if type(value) is Symbol else value.value if type(value) is Size else value
