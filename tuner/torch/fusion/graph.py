"""The tensor operations of one call, in order. They are noted as they run, on copies of the inputs."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tuner.torch import kernels, routes, scope
from tuner.torch.fused import Geometry, padded_evenly
from tuner.torch.fusion import geometry, operators
from tuner.torch.fusion.guards import Guards, Unrecordable, is_constant

_C: Any = torch._C

CONTAINERS = (tuple, list, dict, OrderedDict)
# What a model may ask about a tensor. Each answer becomes a guard.
_SIZE_QUERIES = ("shape", "size", "numel", "nelement", "__len__")
_RANK_QUERIES = ("ndim", "dim", "ndimension")
_TYPE_QUERIES = (
    "dtype",
    "device",
    "is_cuda",
    "is_cpu",
    "is_floating_point",
    "is_complex",
    "is_nested",
    "layout",
)
_OTHER_QUERIES = ("is_contiguous", "stride", "requires_grad")
QUERIES = (*_SIZE_QUERIES, *_RANK_QUERIES, *_TYPE_QUERIES, *_OTHER_QUERIES)
_RANK_KEEPERS = {*operators.PARAMETERS} - {"add", "sub", "mul", "div", "scaled_dot_product_attention"}


@dataclass(eq=False)
class Node:
    """A tensor from outside if `function` is None, and else an operation and its result."""

    variable: str
    function: Any = None
    arguments: tuple[Any, ...] = ()
    named: dict[str, Any] = field(default_factory=dict)
    name: str = ""  # the operator's
    given: dict[str, Any] | None = None  # the arguments by name, for operators that can be fused
    in_place: bool = False
    index: int = -1
    comes_from_input: bool = False
    # As they were in the recorded call.
    shape: Any = None
    strides: Any = None
    dtype: Any = None
    users: list["Node"] = field(default_factory=list)
    memory: frozenset[Any] = frozenset(
        [None]
    )  # the nodes whose memory it may share. None is all from outside
    checks: dict[str, Any] = field(default_factory=dict)  # source text to put after it, and the answer
    has_layout_checks: bool = False
    # A convolution's.
    geometry: Geometry | None = None
    level: int = scope.OFF
    layer: str = "module"  # the guards' variable for the module that calls it
    is_autocast: bool = False

    def operands(self) -> list["Node"]:
        return list(nodes_in((self.arguments, self.named)))

    @property
    def changes_outside(self) -> bool:
        return self.in_place and None in self.memory


def nodes_in(value: Any) -> Iterator[Node]:
    if type(value) is Node:
        yield value
    elif type(value) in CONTAINERS:
        for each in value.values() if isinstance(value, dict) else value:
            yield from nodes_in(each)


class Symbol:
    """What the model's code holds in place of a tensor. An in-place operation moves it on to a new node."""

    __slots__ = ("state",)

    def __init__(self, node: Node, example: Tensor, read: Callable[..., Any]) -> None:
        object.__setattr__(self, "state", _State(node, example, read))

    def __getattribute__(self, name: str) -> Any:
        return state_of(self).read(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unrecordable(f"it sets a tensor's {name}")

    def __len__(self) -> int:
        return self.__len__()


@dataclass
class _State:
    node: Node
    example: Tensor
    read: Callable[..., Any]


def state_of(symbol: Symbol) -> _State:
    return object.__getattribute__(symbol, "state")


def _add_special_methods() -> None:
    def forwarding(name: str) -> Callable[..., Any]:
        return lambda self, *arguments: getattr(self, name)(*arguments)

    def refuse(self: Symbol, *arguments: Any) -> None:
        raise Unrecordable("it looks at a tensor's values")

    for name in operators.SPECIAL_METHODS:
        setattr(Symbol, name, forwarding(name))
    for name in ("bool", "int", "float", "index", "iter", "reversed", "contains", "hash", "repr", "format"):
        setattr(Symbol, f"__{name}__", refuse)


_add_special_methods()


class OperationFailed(BaseException):
    """PyTorch refused this call's arguments. The module's own code will raise the error."""


class Graph:
    def __init__(self, guards: Guards, read: Callable[..., Any]) -> None:
        self._guards, self._read = guards, read
        self.nodes: list[Node] = []
        self.depends_on_sizes = False
        self.may_have_returned_argument = False
        self.level, self.layer = scope.OFF, "module"  # of the module that is being recorded
        self._state: list[Tensor] = []
        self._modes = _C._len_torch_function_stack()

    def outside(self, tensor: Tensor, variable: str, is_input: bool) -> Symbol:
        """An input, a parameter or a buffer."""
        if torch.is_grad_enabled():
            self._guards.require_constant(f"{variable}.requires_grad", tensor.requires_grad)
            if tensor.requires_grad:
                raise Unrecordable("a gradient is needed")
        if is_input:
            for name in ("dtype", "device", "layout", "is_nested", "ndim"):
                self._guards.require(f"{variable}.{name} == {self._guards.name(getattr(tensor, name))}")
        if tensor.layout is not torch.strided or tensor.is_nested:
            self._guards.require(
                f"{variable}.layout is not {self._guards.name(torch.strided)} or {variable}.is_nested"
            )
            raise Unrecordable("a tensor is sparse or nested")
        if not is_input:
            self._state.append(tensor)
        return self._symbol(
            Node(variable, comes_from_input=is_input), _copy_of(tensor) if is_input else tensor
        )

    def _symbol(self, node: Node, example: Tensor) -> Symbol:
        _describe(node, example)
        return Symbol(node, example, self._read)

    def query(self, symbol: Symbol, name: str, /, *arguments: Any, **named: Any) -> Any:
        """A property if `name` is one, and else a method call."""
        node, answer, text = state_of(symbol).node, getattr(state_of(symbol).example, name), f".{name}"
        if callable(answer):
            if not is_constant((*arguments, *named.values())):
                raise Unrecordable(f"it passes a tensor to {name}")
            answer = answer(*arguments, **named)
            text += self.call_text(arguments, named)
        self.depends_on_sizes |= (
            node.comes_from_input and node.function is not None and name in (*_SIZE_QUERIES, "stride")
        )
        while name in _RANK_QUERIES and node.name in _RANK_KEEPERS and node.given:
            node = node.given["input"]
        node.has_layout_checks |= name in _OTHER_QUERIES
        self._check(node, text, answer)
        return answer

    def _check(self, node: Node, text: str, answer: Any) -> None:
        if node.function is None:
            self._guards.require(f"{node.variable}{text} == {self._guards.name(answer)}")
        else:
            node.checks[text] = answer

    def text(self, value: Any) -> str:
        """Source text for an argument or a result."""
        if type(value) is Node:
            return value.variable
        if type(value) is list:
            return f"[{', '.join(map(self.text, value))}]"
        if type(value) is OrderedDict:
            return f"{self._guards.name(OrderedDict)}({self.text(dict(value))})"
        if type(value) is dict:
            return "{" + ", ".join(": ".join(map(self.text, item)) for item in value.items()) + "}"
        if is_constant(value):
            return self._guards.name(value)
        return f"({''.join(self.text(each) + ', ' for each in value)})"

    def call_text(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> str:
        texts = [*map(self.text, arguments), *([f"**{self.text(named)}"] if named else [])]
        return f"({', '.join(texts)})"

    def apply(self, function: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        operator = operators.operator_named(function.__name__)
        index = len(self.nodes)
        node = Node(f"t{index}", function, unwrap(arguments, "node"), unwrap(named, "node"), index=index)
        if operator is None or named.get("out") is not None:
            raise Unrecordable(f"it calls {function.__name__}")
        if named.get("requires_grad"):
            raise Unrecordable("a gradient is needed")
        node.name, node.in_place = operator.name, operator.in_place
        node.given = operators.by_name(operator, node.arguments, node.named)
        if not operators.is_repeatable(operator, node.given):
            raise Unrecordable(f"{function.__name__} draws random numbers or changes state")
        if node.in_place:
            self._admit_change(arguments[0] if arguments else None)
        if _C._len_torch_function_stack() != self._modes:  # `torch.device` is the one that it can reach
            raise Unrecordable("it enters a mode")
        examples = unwrap((arguments, named), "example")
        result = self._run(node, *examples)
        if operators.is_idle_dropout(operator, node.given):
            return arguments[0] if arguments else named["input"]
        operands = node.operands()
        for each in operands:
            each.users.append(node)
        node.comes_from_input = any(each.comes_from_input for each in operands)
        self.nodes.append(node)
        if node.in_place:
            node.memory = operands[0].memory
            state_of(arguments[0]).node = node
            _describe(node, state_of(arguments[0]).example)
            return None if result is None else arguments[0]
        pairs = [(a, b) for a in _tensors_in(result) for b in _tensors_in(examples)]
        self.may_have_returned_argument |= node.name in operators.SOMETIMES_IDLE
        self.may_have_returned_argument |= any(a is b for a, b in pairs)
        may_alias = operator.may_alias or any(_C._is_alias_of(a, b) for a, b in pairs)
        shared = [each.memory for each in operands] if may_alias else []
        node.memory = frozenset([node]).union(*shared)
        if isinstance(result, Tensor):
            return self._symbol(node, result)
        if not (isinstance(result, tuple | list) and all(isinstance(each, Tensor) for each in result)):
            raise Unrecordable(f"it takes a Python value from {function.__name__}")
        self._check(node, ".__len__()", len(result))
        self.depends_on_sizes |= operator.name in ("unbind", "split")
        return type(result)([self._element(node, position, each) for position, each in enumerate(result)])

    def _element(self, whole: Node, position: int, example: Tensor) -> Symbol:
        index = len(self.nodes)
        node = Node(f"t{index}", _element_of, (whole, position), index=index, memory=whole.memory)
        node.comes_from_input = whole.comes_from_input
        whole.users.append(node)
        self.nodes.append(node)
        return self._symbol(node, example)

    def _admit_change(self, target: Any) -> None:
        """Recording must leave no trace, and only the inputs were copied."""
        if type(target) is not Symbol:
            raise Unrecordable("it changes a list in place")
        state = state_of(target)
        if None in state.node.memory and any(_C._is_alias_of(state.example, each) for each in self._state):
            raise Unrecordable("it changes a parameter or a buffer")

    def _run(self, node: Node, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        function = node.function
        if node.name in operators.CONVOLUTIONS:
            function = self._convolution(node, arguments, named)
        try:
            return function(*arguments, **named)
        except Exception as error:
            raise OperationFailed from error

    def _convolution(
        self, node: Node, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> Callable[..., Tensor]:
        """Notes the geometry. Returns what computes the example."""
        given = operators.by_name(operators.operator_named(node.name), arguments, named)  # type: ignore[arg-type]
        if not given or not node.given or not isinstance(x := given["input"], Tensor):
            raise OperationFailed
        w, rank = given["weight"], int(node.name[-2]) + 2
        if self.level == scope.OFF or not (x.is_cuda or (x.is_cpu and self.level >= scope.FORCED)):
            raise Unrecordable("convtune does not take its convolutions here")
        if not isinstance(w, Tensor) or w.dim() != rank:
            raise OperationFailed
        if x.dim() != rank:
            raise Unrecordable("its input is not batched")
        if (found := geometry.of_convolution(given, w.shape)) is None:
            raise Unrecordable("a convolution has unusual arguments")
        if given["padding"] == "same":
            self._check(node.given["weight"], ".shape", w.shape)
        node.geometry, node.level, node.layer = found, self.level, self.layer
        node.is_autocast = torch.is_autocast_enabled(x.device.type)
        return lambda *_, **__: by_pytorch(x, w, given["bias"], found)


def _describe(node: Node, example: Tensor) -> None:
    node.shape, node.strides, node.dtype = example.shape, example.stride(), example.dtype


def _tensors_in(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def _element_of(results: Any, position: int) -> Tensor:
    return results[position]


def _copy_of(tensor: Tensor) -> Tensor:
    """With the same strides, and free to be changed in place."""
    try:
        strided = tensor.new_empty_strided(tensor.shape, tensor.stride())
        copy = strided.copy_(tensor) if all(tensor.stride()) else tensor.clone()
    except RuntimeError as error:
        raise OperationFailed from error
    return nn.Parameter(copy, tensor.requires_grad) if type(tensor) is nn.Parameter else copy


def by_pytorch(x: Tensor, w: Tensor, bias: Tensor | None, found: Geometry) -> Tensor:
    """A convolution that convtune neither serves nor lists, so that it compiles no kernel for it."""
    kind = x.device.type
    if torch.is_autocast_enabled(kind):
        x, w, bias = (_autocast(each, torch.get_autocast_dtype(kind)) for each in (x, w, bias))
    x, found = padded_evenly(x, found)
    kernel = kernels.pytorch_kernel(kernels.FORWARD_OPERATOR, kind.upper())
    tf32, deterministic = routes.switches()
    return kernel(x, w, bias, *found[:6], False, deterministic, torch.backends.cudnn.enabled, tf32)


def _autocast(tensor: Any, dtype: torch.dtype) -> Any:
    is_cast = tensor is not None and tensor.is_floating_point() and tensor.dtype is not torch.float64
    return tensor.to(dtype) if is_cast else tensor


def unwrap(value: Any, part: str) -> Any:
    """The same arguments, with each symbol's `node` or `example` in its place."""
    kind = type(value)
    if kind is Symbol:
        return getattr(state_of(value), part)
    if kind in (tuple, list):
        return kind([unwrap(each, part) for each in value])
    if kind in CONTAINERS and is_constant(tuple(value)):
        return kind({key: unwrap(each, part) for key, each in value.items()})
    if is_constant(value):
        return value
    raise Unrecordable("it passes on an object that is neither a tensor nor a constant")
