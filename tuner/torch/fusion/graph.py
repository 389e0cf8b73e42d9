"""Notes the tensor operations of one call in a `torch.fx` graph, as they run on the caller's tensors.

That has no effect outside, since what is to be changed in place is copied first. A node's `meta` holds:
  val         a meta tensor like its result
  is_dynamic  whether its sizes may differ in a later call
  memory      where its result may lie: nodes, the storages of parameters and buffers, or None for the inputs
  writes      the memory that it changes
"""

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from tuner.torch import scope
from tuner.torch.fused import padded_evenly
from tuner.torch.fusion import operators
from tuner.torch.fusion.guards import Guards, Unrecordable, is_constant
from tuner.torch.fusion.operators import tensors_in
from tuner.torch.fusion.patterns import geometry_of

_C: Any = torch._C

CONTAINERS = (tuple, list, dict, OrderedDict)
# What a model may ask about a tensor. Each answer follows from what the guards check of the outside tensors.
_SIZE_QUERIES = ("shape", "size", "numel", "nelement", "__len__", "stride", "is_contiguous")
_RANK_QUERIES = ("ndim", "dim", "ndimension")
_KIND_QUERIES = ("dtype", "device", "layout", "requires_grad", "is_cuda", "is_cpu", "is_nested")
QUERIES = (*_SIZE_QUERIES, *_RANK_QUERIES, *_KIND_QUERIES, "is_floating_point", "is_complex")
# fx prints these as they are.
_LITERALS = (
    bool,
    int,
    float,
    str,
    slice,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.memory_format,
)


class OperationFailed(BaseException):
    """PyTorch refused this call's arguments. The module's own code will raise the error."""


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


class Tracer:
    def __init__(self, guards: Guards, read: Callable[..., Any]) -> None:
        self._guards, self._read = guards, read
        self.graph = fx.Graph()
        self.outside: dict[fx.Node, Tensor] = {}
        self.module: Any = None  # a weak reference to the one whose code is running
        self.reads_sizes = self.may_have_returned_argument = False
        self._ranks_depend_on_sizes = self._sizes_depend_on_values = False
        self._modes = _C._len_torch_function_stack()

    def placeholder(self, tensor: Tensor, variable: str, is_state: bool) -> Symbol:
        """A tensor from outside. Parameters and buffers are state, whose sizes are always guarded."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            self._guards.require(f"{variable}.layout is {self._guards.name(tensor.layout)}")
            raise Unrecordable("a tensor is sparse, nested or quantised")
        with self.graph.inserting_before():
            node = self.graph.placeholder(variable)
        self.outside[node] = tensor
        node.meta.update(is_dynamic=not is_state, memory={_C._storage_id(tensor) if is_state else None})
        if tensor.requires_grad and torch.is_grad_enabled():
            raise Unrecordable("a gradient is needed")
        return self._symbol(node, tensor)

    def _symbol(self, node: fx.Node, example: Tensor) -> Symbol:
        node.meta["val"] = torch.empty_strided(
            example.shape, example.stride(), dtype=example.dtype, device="meta"
        )
        return Symbol(_State(node, example, self._read))

    def _depend_on_sizes(self, node: fx.Node) -> None:
        if self._sizes_depend_on_values and node.op != "placeholder":
            raise Unrecordable("it reads a size that may depend on a tensor's values")
        self.reads_sizes |= node.meta["is_dynamic"]

    def query(self, symbol: Symbol, name: str, /, *arguments: Any, **named: Any) -> Any:
        """A property if `name` is one, and else a method call."""
        if name in _SIZE_QUERIES or (name in _RANK_QUERIES and self._ranks_depend_on_sizes):
            self._depend_on_sizes(state_of(symbol).node)
        if not is_constant((*arguments, *named.values())):
            raise Unrecordable(f"it passes a tensor to {name}")
        answer = getattr(state_of(symbol).example, name)
        return answer(*arguments, **named) if callable(answer) else answer

    def add(self, function: Any, arguments: Any, named: Any, name: str = "") -> fx.Node:
        # fx would look PyTorch's own functions up by name in every call, and find whatever has replaced them.
        target: Any = functools.partial(function)
        target.__name__ = name or function.__name__
        node = self.graph.create_node("call_function", target, arguments, named, name="value")
        is_dynamic = any(operand.meta["is_dynamic"] for operand in node.all_input_nodes)
        node.meta.update(is_dynamic=is_dynamic, memory={node}, module=self.module)
        return node

    def constant(self, value: Any) -> fx.Node:
        return self.add(lambda: value, (), {}, "constant")

    def argument(self, value: Any) -> Any:
        """The value as a node takes it."""
        kind = type(value)
        if kind is Symbol:
            return state_of(value).node
        if kind in (tuple, list, torch.Size):
            return (list if kind is list else tuple)(map(self.argument, value))
        if not is_constant(value):
            raise Unrecordable("it passes on an object that is neither a tensor nor a constant")
        return value if kind in _LITERALS else self.constant(value)

    def apply(self, function: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        described = operators.operator_named(function.__name__)
        if described is None or named.get("out") is not None:
            raise Unrecordable(f"it calls {function.__name__}")
        if named.get("requires_grad"):
            raise Unrecordable("a gradient is needed")
        given = operators.by_name(described.name, arguments, named)
        if not operators.is_repeatable(described, given):
            raise Unrecordable(f"{function.__name__} draws random numbers or changes state")
        if _C._len_torch_function_stack() != self._modes:  # `torch.device` is the one that it can reach
            raise Unrecordable("it enters a mode")
        if operators.is_idle_dropout(described, given):
            return given["input"]
        node = self.add(function, self.argument(arguments), {k: self.argument(v) for k, v in named.items()})
        if described.in_place:
            node.meta["writes"] = self._prepare_write(arguments[0] if arguments else None)
        examples = fx.node.map_aggregate((arguments, named), _example)
        if described.name in operators.CONVOLUTIONS:
            function = self._convolution(given)
        try:
            result = function(*examples[0], **examples[1])
        except Exception as error:
            raise OperationFailed from error
        self._sizes_depend_on_values |= operators.takes_sizes_from_values(described, *examples)
        self._ranks_depend_on_sizes |= described.name == "squeeze"
        if described.in_place and result is not None:
            node.meta.update(memory=node.meta["writes"], val=state_of(arguments[0]).node.meta["val"])
            state_of(arguments[0]).node = node
        if described.in_place:
            return None if result is None else arguments[0]
        pairs = [(new, old) for new in tensors_in(result) for old in tensors_in(examples)]
        self.may_have_returned_argument |= described.name in operators.SOMETIMES_IDLE
        self.may_have_returned_argument |= any(new is old for new, old in pairs)
        if described.may_alias or any(_C._is_alias_of(new, old) for new, old in pairs):
            node.meta["memory"].update(*[operand.meta["memory"] for operand in node.all_input_nodes])
        return (
            self._symbol(node, result) if isinstance(result, Tensor) else self._parts(node, described, result)
        )

    def _parts(self, whole: fx.Node, described: operators.Operator, results: Any) -> Any:
        if not (isinstance(results, tuple | list) and all(isinstance(part, Tensor) for part in results)):
            raise Unrecordable(f"it takes a Python value from {described.name}")
        if type(results) in CONTAINERS:  # as from `chunk`, so their number may depend on a size
            self._depend_on_sizes(whole)
        parts = [self.add(operator.getitem, (whole, index), {}) for index in range(len(results))]
        for part in parts:
            part.meta["memory"] = whole.meta["memory"]
        return type(results)(list(map(self._symbol, parts, results)))

    def _prepare_write(self, target: Any) -> set[Any]:
        """Returns the memory that is written. For a tensor from outside, a copy is changed in its place."""
        if type(target) is not Symbol:
            raise Unrecordable("it changes a list in place")
        state = state_of(target)
        if any(_C._is_alias_of(state.example, tensor) for tensor in self.outside.values()):
            # A view that was taken earlier would not see the change.
            has_views = any(state.node.meta["memory"] <= user.meta["memory"] for user in state.node.users)
            if state.node not in self.outside or has_views:
                raise Unrecordable("it changes an input, a parameter or a buffer through a view")
            state.example = state.example.clone()
        return state.node.meta["memory"]

    def _convolution(self, given: dict[str, Any]) -> Callable[..., Tensor]:
        """What computes the example."""
        x, w, bias = (_example(given.get(name)) for name in ("input", "weight", "bias"))
        if not (isinstance(x, Tensor) and isinstance(w, Tensor)):
            raise OperationFailed
        if x.dim() != w.dim() or not (geometry := geometry_of(given, w.shape)):
            raise Unrecordable("a convolution's input is not batched, or its arguments are unusual")
        if given["padding"] == "same":
            self._depend_on_sizes(state_of(given["weight"]).node)
        x, geometry = padded_evenly(x, geometry)
        return lambda *_, **__: unlisted_convolution(x, w, bias, *geometry[:6])


def _example(value: Any) -> Any:
    return state_of(value).example if type(value) is Symbol else value


def unlisted_convolution(*arguments: Any) -> Tensor:
    """`torch.convolution`, which convtune neither serves nor lists, so that it compiles no kernel for it."""
    kind, tensors = arguments[0].device.type, arguments[:3]
    if kind not in ("cpu", "cuda"):
        raise Unrecordable("convtune does not take its convolutions here")
    if torch.is_autocast_enabled(kind) and tensors[0].dtype is not torch.float64:
        tensors = tuple(t if t is None else t.to(torch.get_autocast_dtype(kind)) for t in tensors)
    with scope.paused():
        return torch.convolution(*tensors, *arguments[3:])
