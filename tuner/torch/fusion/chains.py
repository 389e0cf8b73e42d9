"""Finds in a graph what each convolution can take into its own kernel."""

from dataclasses import dataclass, field
from typing import Any

from tuner.torch.fused import Geometry, with_padding
from tuner.torch.fusion.graph import Node


@dataclass
class Chain:
    """activation(norm(steps(convolution(pad(x)))) + residual), where each step is arithmetic per channel."""

    convolution: Node
    nodes: list[Node]
    x: Node
    geometry: Geometry
    steps: list[tuple[str, Node]] = field(default_factory=list)
    norm: dict[str, Any] | None = None
    residual: Node | None = None
    residual_is_first: bool = False  # a sum has the strides of its first operand
    activation: str | None = None
    negative_slope: float = 0.01
    end: str = ""  # why it goes no further

    def operands(self) -> list[Node]:
        return _operands(self.nodes)

    @property
    def position(self) -> int:
        return _position(self.nodes)


def _operands(members: list[Node]) -> list[Node]:
    return [each for node in members for each in node.operands() if each not in members]


def _position(members: list[Node]) -> int:
    """The node after which they run. That is as early as can be, so that the input is freed as in PyTorch."""
    return max(members[0].index, *[each.index for each in _operands(members)])


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _other_operand(chain: Chain, node: Node) -> Any:
    """The tensor that the chain's value is combined with, if the result is of the chain's kind."""
    last, given = chain.nodes[-1], node.given or {}
    is_first = given["input"] is last
    other = given["other" if is_first else "input"]
    is_allowed = is_first or (node.name in ("add", "mul") and not node.in_place)
    is_alike = (node.shape, node.dtype) == (last.shape, last.dtype)
    return other if is_allowed and is_alike and type(other) is Node and other.dtype is last.dtype else None


def _take_step(chain: Chain, node: Node) -> bool:
    if node.name not in ("add", "sub", "mul", "div") or chain.norm or chain.residual:
        return False
    per_channel = (node.shape[1],) + (1,) * (len(node.shape) - 2) if len(node.shape) > 2 else ()
    other = _other_operand(chain, node)
    if other is None or other.shape not in (per_channel, (1, *per_channel)):
        return False
    # On one pixel of one image a residual has this shape too, and unlike a shift it grows with the batch.
    if other.shape == node.shape and node.name == "add" and [name for name, _ in chain.steps[-1:]] != ["mul"]:
        return False
    chain.steps.append((node.name, other))
    return True


def _take_norm(chain: Chain, node: Node) -> bool:
    if (
        node.name != "batch_norm"
        or chain.nodes[-1] is not chain.convolution
        or (node.given or {})["training"]
    ):
        return False
    chain.norm = node.given
    return True


def _take_residual(chain: Chain, node: Node, nodes: list[Node]) -> bool:
    if node.name != "add" or chain.residual or (other := _other_operand(chain, node)) is None:
        return False
    if other.shape != node.shape or _layout(node) != _layout(chain.nodes[-1]):
        return False
    # A shortcut's convolution may come first. A longer wait must not keep more memory than PyTorch would.
    awaited = sum(each.geometry is not None for each in nodes[chain.convolution.index + 1 : other.index + 1])
    if awaited > 1 and chain.x.shape.numel() > node.shape.numel():
        return False
    chain.residual, chain.residual_is_first = other, node.operands()[0] is other
    return True


def _layout(node: Node) -> list[int]:
    return [stride for size, stride in zip(node.shape, node.strides, strict=True) if size > 1]


def _take_activation(chain: Chain, node: Node) -> bool:
    given = node.given or {}
    if node.name in ("relu", "relu6", "silu", "hardswish"):
        chain.activation = node.name
    elif node.name == "gelu":
        chain.activation = "gelu_tanh" if given["approximate"] == "tanh" else "gelu"
    elif node.name == "hardtanh" and (given["min_val"], given["max_val"]) == (0, 6):
        chain.activation = "relu6"
    elif node.name == "leaky_relu" and _is_number(given["negative_slope"]):
        chain.activation, chain.negative_slope = "leaky_relu", float(given["negative_slope"])
    return chain.activation is not None


def _is_disturbed(members: list[Node], nodes: list[Node]) -> bool:
    """Whether running the members together would move a read past a change to the same memory."""
    position = _position(members)
    for member in members:
        read = frozenset().union(*[each.memory for each in member.operands() if each not in members])
        first, last = sorted((member.index, position))
        if any(
            each.in_place and each not in members and each.memory & read
            for each in nodes[first + 1 : last + 1]
        ):
            return True
    return False


def _obstacle(chain: Chain, nodes: list[Node], taken: set[Node]) -> str:
    """Why the chain's value must exist as a tensor, if it must."""
    last = chain.nodes[-1]
    if len(last.users) != 1 or last.has_layout_checks:
        return "the value is used more than once" if last.users else "the value is not used"
    (user,) = last.users
    if user.function is None:
        return "the module returns the value"
    if user in taken:
        return "it is another convolution's residual"
    if user.given is None or not any(user.given.get(name) is last for name in ("input", "other")):
        return f"{user.name} follows"
    return "an operand changes in between" if _is_disturbed([*chain.nodes, user], nodes) else ""


def _start(convolution: Node, nodes: list[Node]) -> Chain:
    """With the zero padding before it, if that serves nothing else."""
    x, own = (convolution.given or {})["input"], convolution.geometry
    assert own is not None
    pad = x.given if x.name == "pad" and len(x.users) == 1 and not x.checks else None
    if pad and pad["mode"] == "constant" and pad["value"] in (None, 0):
        joined = with_padding(own, pad["pad"])
        if joined and not _is_disturbed([x, convolution], nodes):
            return Chain(convolution, [x, convolution], pad["input"], joined)
    return Chain(convolution, [convolution], x, own)


def find_chains(nodes: list[Node]) -> list[Chain]:
    """One for each convolution, even where nothing joins it."""
    chains, taken = [], set[Node]()
    for convolution in [node for node in nodes if node.geometry is not None]:
        chain = _start(convolution, nodes)
        while not chain.activation and not chain.end:
            chain.end = _obstacle(chain, nodes, taken)
            if not chain.end:
                (node,) = chain.nodes[-1].users
                if (
                    _take_norm(chain, node)
                    or _take_step(chain, node)
                    or _take_residual(chain, node, nodes)
                    or _take_activation(chain, node)
                ):
                    chain.nodes.append(node)
                else:
                    chain.end = f"{node.name} follows"
        taken.update(chain.nodes)
        chains.append(chain)
    return chains
