"""The patterns that are fused, for a recorded call and for Inductor alike.

A chain starts at a convolution or a norm, and is offered the steps of its pattern in turn. Each step may
take the one node that uses the chain's value. graph.py describes what a node's `meta` holds. In Inductor's
graphs it has only the result.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from tuner.torch.fused import Geometry
from tuner.torch.fusion.aliasing import is_disturbed, is_written_after, may_change, position_of
from tuner.torch.fusion.graph import value_of
from tuner.torch.fusion.operators import CASTS, CONVOLUTIONS, call_of

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
ACTIVATIONS = ("relu", "relu6", "silu", "hardswish", "gelu", "hardtanh", "leaky_relu")
_POOLINGS = ("mean", "adaptive_avg_pool", "adaptive_max_pool", "avg_pool")


@dataclass
class Chain:
    """Nodes that become one call. Its operands and options have the names that the fused calls take."""

    head: fx.Node
    nodes: list[fx.Node]
    operands: dict[str, fx.Node] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def take(self, given: Mapping[str, Any], **names: str) -> None:
        self.operands |= {ours: given[theirs] for ours, theirs in names.items() if given[theirs] is not None}


Step = Callable[[Chain, fx.Node], bool]
Pattern = tuple[Callable[[fx.Node], Chain | None], Sequence[Step]]


def like(node: fx.Node, other: fx.Node, value: Tensor) -> fx.Node:
    """Describes a new node that is computed from `other`."""
    node.meta.update({name: other.meta[name] for name in ("device", "needs_gradient") if name in other.meta})
    node.meta["val" if "val" in other.meta else "example_value"] = value
    return node


def _per_axis(value: Any, axes: int) -> Any:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    values *= axes if len(values) == 1 else 1
    return values if len(values) == axes and all(type(size) is int for size in values) else None


def _geometry(given: Mapping[str, Any], filter_shape: Sequence[int]) -> Geometry | None:
    """From a convolution's arguments by name. None stands for what is left to PyTorch."""
    axes, padding, groups = len(filter_shape) - 2, given["padding"], given["groups"]
    stride, dilation = _per_axis(given["stride"], axes), _per_axis(given["dilation"], axes)
    output_padding = _per_axis(given.get("output_padding", 0), axes)
    transposed = given.get("transposed", "output_padding" in given)
    before = after = _per_axis(0 if padding == "valid" and not transposed else padding, axes)
    if padding == "same" and not transposed and dilation and stride == (1,) * axes:
        totals = [step * (taps - 1) for step, taps in zip(dilation, filter_shape[2:], strict=True)]
        before, after = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    if not (stride and dilation and output_padding and before and type(groups) is int):
        return None
    return Geometry(
        stride, before, dilation, transposed, output_padding, groups, None if after == before else after
    )


def _take_padding(chain: Chain) -> None:
    """Zeros on the spatial axes, if they serve nothing else. `F.pad` lists the last axis first."""
    pad, geometry = chain.operands["x"], chain.options["geometry"]
    (name, given), count = call_of(pad), 2 * len(geometry.padding)
    is_constant = name in ("pad", "constant_pad_nd") and given.get("mode", "constant") == "constant"
    if not is_constant or given["value"]:
        return
    widths = given["pad"]
    is_private = len(pad.users) == 1 and pad is not chain.operands["w"]
    fits = all(type(width) is int and width >= 0 for width in widths) and not any(widths[count:])
    if is_private and fits and not geometry.transposed and not is_disturbed([pad, chain.head]):
        widths = (*widths, *(0,) * count)[:count]
        before = tuple(map(sum, zip(geometry.padding, widths[-2::-2], strict=True)))
        after = tuple(map(sum, zip(geometry.padding_after or geometry.padding, widths[::-2], strict=True)))
        chain.options["geometry"] = geometry._replace(
            padding=before, padding_after=None if after == before else after
        )
        chain.take(given, x="input")
        chain.nodes.insert(0, pad)


def start_convolution(head: fx.Node) -> Chain | None:
    name, given = call_of(head)
    if name not in CONVOLUTIONS:
        return None
    x, w = value_of(given["input"]), value_of(given["weight"])
    is_batched = x is not None and w is not None and x.dim() == w.dim()
    if not (is_batched and value_of(head).dtype in DTYPES and (geometry := _geometry(given, w.shape))):
        return None
    chain = Chain(head, [head], options={"geometry": geometry})
    chain.take(given, x="input", w="weight", bias="bias")
    _take_padding(chain)
    return chain


def is_cast(node: fx.Node) -> bool:
    """Between floating-point types, with no change of device or layout."""
    if getattr(node.target, "__name__", node.target) not in CASTS or "memory_format" in node.kwargs:
        return False
    before, after = node.all_input_nodes[0], node
    devices = {side.meta.get("device", value_of(side).device) for side in (before, after)}
    return len(devices) == 1 and value_of(before).dtype in DTYPES and value_of(after).dtype in DTYPES


def _start_norm(head: fx.Node, given: Mapping[str, Any], **options: Any) -> Chain | None:
    """With a cast to fp32 before it, since the kernel computes in fp32 anyway."""
    x, dtype = given["input"], value_of(head).dtype
    numbers = [given["eps"], *(options[name] for name in ("momentum", "groups") if name in options)]
    is_known = all(type(number) in (int, float) for number in numbers)
    if not (value_of(x).dim() > 2 and dtype in DTYPES and is_known and given["eps"] > 0):
        return None
    chain = Chain(head, [head], {"x": x}, {"epsilon": given["eps"], "dtype": dtype, **options})
    is_widened = is_cast(x) and value_of(x).dtype is torch.float32
    if is_widened and len(x.users) == 1 and not is_disturbed([x, head]):
        chain.operands["x"] = x.all_input_nodes[0]
        chain.nodes.insert(0, x)
    # The backward pass reads x itself, where PyTorch's may read a copy.
    return None if head.meta["needs_gradient"] and is_written_after(head, chain.operands["x"]) else chain


def _take_image_shift(chain: Chain) -> None:
    """A value for each image and channel that is added to x, as a diffusion model's time embedding is."""
    name, given = call_of(total := chain.operands["x"])
    if name != "add" or len(total.users) > 1 or total.meta["writes"] or is_disturbed([total, *chain.nodes]):
        return
    result, x, shift = map(value_of, (total, given["input"], given["other"]))
    is_alike = (
        x is not None and shift is not None and x.dtype is shift.dtype and x.stride() == result.stride()
    )
    if is_alike and (x.shape, shift.shape) == (result.shape, (*x.shape[:2], *[1] * (x.dim() - 2))):
        chain.take(given, x="input", shift="other")
        chain.nodes.insert(0, total)


def start_norm(head: fx.Node) -> Chain | None:
    name, given = call_of(head)
    if name == "batch_norm" and type(given["training"]) is bool:
        chain = _start_norm(head, given, kind="batch", training=given["training"], momentum=given["momentum"])
    elif name == "group_norm":
        chain = _start_norm(head, given, kind="group", groups=given["num_groups"])
    elif name == "instance_norm" and given["use_input_stats"] is True and given["running_mean"] is None:
        chain = _start_norm(head, given, kind="instance")
    else:
        return None
    if chain:
        chain.take(given, weight="weight", bias="bias")
    if chain and name == "group_norm" and not head.meta["needs_gradient"]:
        _take_image_shift(chain)
    if chain and name == "batch_norm":
        chain.take(given, running_mean="running_mean", running_variance="running_var")
    return chain


def start_pixel_norm(head: fx.Node) -> Chain | None:
    """Each pixel's channels are divided by their length, as in video decoders. It has no backward pass."""
    name, given = call_of(head)
    is_match = (
        name == "normalize" and (given["p"], given["dim"]) == (2, 1) and not head.meta["needs_gradient"]
    )
    return _start_norm(head, given, kind="pixel") if is_match else None


def _same(one: Any, other: Any) -> bool:
    """Comparing Inductor's symbolic sizes with `==` would add guards to the compiled graph."""
    return repr(one) == repr(other)


def _other_operand(chain: Chain, node: fx.Node, names: Sequence[str]) -> Any:
    """The tensor that this arithmetic combines with the chain's value, into a value of the same kind."""
    (name, given), last = call_of(node), chain.nodes[-1]
    if name not in names or given["input"] is given["other"]:
        return None
    if given["input"] is not last and (name in ("sub", "div") or node.meta.get("writes")):
        return None
    other = given["other" if given["input"] is last else "input"]
    before, after, value = last.meta["val"], node.meta["val"], value_of(other)
    is_alike = isinstance(value, Tensor) and before.dtype is after.dtype is value.dtype
    has_backward = "kind" in chain.options and chain.head.meta["needs_gradient"]  # only norms have one
    is_alike &= has_backward or not node.meta.get("needs_gradient")
    return other if is_alike and _same(before.shape, after.shape) else None


def _per_channel_operand(chain: Chain, node: fx.Node, names: Sequence[str]) -> fx.Node | None:
    shape, other = chain.head.meta["val"].shape, _other_operand(chain, node, names)
    per_channel = (shape[1],) + (1,) * (len(shape) - 2)
    fits = (
        other and not other.meta["is_dynamic"] and other.meta["val"].shape in (per_channel, (1, *per_channel))
    )
    return other if fits else None


def take_norm(chain: Chain, node: fx.Node) -> bool:
    name, given = call_of(node)
    is_inference = name == "batch_norm" and not given["training"] and not node.meta["needs_gradient"]
    if not is_inference or given["input"] is not chain.head:
        return False
    if type(given["eps"]) is not float or given["eps"] <= 0:  # or else the scale could be infinite
        return False
    chain.take(given, mean="running_mean", variance="running_var", norm_weight="weight", norm_bias="bias")
    chain.options["epsilon"] = given["eps"]
    return True


def take_scale(chain: Chain, node: fx.Node) -> bool:
    """Not after a bias: the kernel would scale the two terms apart, and infinities could cancel to NaN."""
    if len(chain.operands) == 2 and (other := _per_channel_operand(chain, node, ("mul", "div"))):
        chain.operands["scale"], chain.options["divides"] = other, call_of(node)[0] == "div"
        return True
    return False


def take_number(chain: Chain, node: fx.Node) -> bool:
    """Such as the 0.2 on a super-resolution block's branch. A larger one could overflow the bias."""
    name, given = call_of(node)
    is_free = not chain.operands.keys() & {"mean", "scale"}
    if is_free and name == "mul" and type(given["other"]) in (int, float) and 0 < abs(given["other"]) < 1:
        chain.options["number"] = given["other"]
    return "number" in chain.options


def take_shift(chain: Chain, node: fx.Node) -> bool:
    if "mean" not in chain.operands and (other := _per_channel_operand(chain, node, ("add", "sub"))):
        chain.operands["shift"], chain.options["subtracts"] = other, call_of(node)[0] == "sub"
        return True
    return False


def _layout(value: Tensor) -> list[Any]:
    return [stride for size, stride in zip(value.shape, value.stride(), strict=True) if not _same(size, 1)]


def take_residual(chain: Chain, node: fx.Node) -> bool:
    if not (other := _other_operand(chain, node, ("add",))):
        return False
    value, before = node.meta["val"], chain.nodes[-1].meta["val"]
    if not (_same(other.meta["val"].shape, value.shape) and _same(_layout(value), _layout(before))):
        return False
    # A new sum of two layouts gives an axis of one a stride that no kernel's result has.
    is_mixed = _same(before.stride(1), 1) != _same(other.meta["val"].stride(1), 1)
    if is_mixed and node.meta.get("writes") == set():
        return False
    # A shortcut's convolution may come first. A longer wait must not keep more memory than PyTorch would.
    between, awaited = chain.head, 0
    while between < other:
        between = between.next
        awaited += call_of(between)[0] in CONVOLUTIONS
    sizes = chain.operands["x"].meta["val"].numel(), value.numel()
    if awaited > 1 and all(type(size) is int for size in sizes) and sizes[0] > sizes[1]:
        return False
    chain.operands["residual"] = other
    return True


def is_identity(node: fx.Node) -> bool:
    """Such as the division by an output scale of one that ends a diffusion model's block."""
    name, given = call_of(node)
    return name in ("mul", "div") and type(given["other"]) in (int, float) and given["other"] == 1


def take_identity(chain: Chain, node: fx.Node) -> bool:
    return is_identity(node)


def take_activation(chain: Chain, node: fx.Node) -> bool:
    name, given = call_of(node)
    if name == "gelu" and given["approximate"] == "tanh":
        name = "gelu_tanh"
    elif name == "hardtanh" and (given["min_val"], given["max_val"]) == (0, 6):
        name = "relu6"
    elif name == "leaky_relu" and type(given["negative_slope"]) in (int, float):
        chain.options["negative_slope"] = float(given["negative_slope"])
    elif name in ("hardtanh", "leaky_relu") or name not in ACTIVATIONS:
        return False
    chain.options["activation"] = name
    return True


def _may_be_library_gemm(chain: Chain) -> bool:
    """cuBLASLt may be the fastest for the chain so far, and a late step would rule it out."""
    geometry, activation = chain.options["geometry"], chain.options.get("activation")
    is_scaled = chain.operands.keys() & {"scale", "mean"} or "number" in chain.options
    return (
        geometry.groups == 1 and not any(geometry.padding) and not is_scaled and activation in (None, "relu")
    )


def take_late_residual(chain: Chain, node: fx.Node) -> bool:
    """After the activation, as in YOLO's bottleneck."""
    is_open = "activation" in chain.options and "residual" not in chain.operands
    # An operand that comes later may end a chain of its own, which can take the sum and an activation too.
    is_ready = all(operand < chain.head or operand in chain.nodes for operand in node.all_input_nodes)
    if is_open and is_ready and not _may_be_library_gemm(chain) and take_residual(chain, node):
        chain.options["late_residual"] = True
    return "late_residual" in chain.options


def take_late_scale(chain: Chain, node: fx.Node) -> bool:
    """Such as the division by the root of two that keeps a sum's variance. fp32 must hold the factor."""
    name, given = call_of(node)
    is_open = "residual" in chain.operands and "activation" not in chain.options
    is_number = name in ("mul", "div") and type(given["other"]) in (int, float)
    if is_open and is_number and 1e-30 < abs(given["other"]) < 1e30 and not _may_be_library_gemm(chain):
        chain.options["gain"] = float(given["other"]) if name == "mul" else 1 / given["other"]
    return "gain" in chain.options


def take_differentiable_activation(chain: Chain, node: fx.Node) -> bool:
    if (residual := chain.operands.get("residual")) and node.meta.get("needs_gradient"):
        # The backward kernel holds one tensor more than PyTorch's two steps do. That raises the peak of
        # memory where the backward pass begins, in the block whose result is only pooled.
        is_last = all(getattr(user.target, "__name__", "").startswith(_POOLINGS) for user in node.users)
        # For all but ReLU it reads the residual, which PyTorch lets the model change meanwhile.
        if is_last or (call_of(node)[0] != "relu" and may_change(chain.head, residual)):
            return False
    # Nor may it depend on running statistics, which a call in training mode may move meanwhile.
    if node.meta.get("needs_gradient") and not chain.options.get("training", True):
        return call_of(node)[0] == "relu" and take_activation(chain, node)
    return take_activation(chain, node)


def take_cast(chain: Chain, node: fx.Node) -> bool:
    """Back to the type of x. A residual must have the result's type, so it can only follow."""
    dtype = value_of(chain.operands["x"]).dtype
    is_operand = is_cast(node) and node.all_input_nodes[0] is chain.nodes[-1]
    # In eval mode the backward pass reads a ReLU's result, and the model may change a cast of it.
    is_saved = "activation" in chain.options and not chain.options.get("training", True)
    is_free = "residual" not in chain.operands and not (is_saved and node.meta.get("needs_gradient"))
    return is_operand and is_free and value_of(node).dtype is dtype


def take_gain(chain: Chain, node: fx.Node) -> bool:
    name, given = call_of(node)
    if name == "mul" and type(given["other"]) in (int, float):
        chain.options["gain"] = float(given["other"])
    return "gain" in chain.options


def take_weight(chain: Chain, node: fx.Node) -> bool:
    if other := _per_channel_operand(chain, node, ("mul",)):
        chain.operands["weight"] = other
    return bool(other)


def take_bias(chain: Chain, node: fx.Node) -> bool:
    if other := _per_channel_operand(chain, node, ("add",)):
        chain.operands["bias"] = other
    name, given = call_of(node)
    return bool(other) or (name == "add" and type(given["other"]) in (int, float) and given["other"] == 0)


def _start_epilogue(head: fx.Node) -> Chain | None:
    return None if head.meta.get("needs_gradient") else start_convolution(head)


PATTERNS: tuple[Pattern, ...] = (
    (
        _start_epilogue,
        (
            *(take_norm, take_scale, take_number, take_shift, take_residual, take_identity, take_activation),
            *(take_late_residual, take_identity, take_late_scale),
        ),
    ),
    (start_norm, (take_cast, take_residual, take_identity, take_differentiable_activation, take_cast)),
    (start_pixel_norm, (take_cast, take_gain, take_weight, take_bias, take_activation)),
)


def next_node(chain: Chain) -> fx.Node | None:
    """What could join the chain, since nothing else needs the chain's value as a tensor."""
    users = list(chain.nodes[-1].users)
    return users[0] if len(users) == 1 and not is_disturbed([*chain.nodes, *users]) else None


def chains(graph: fx.Graph, patterns: Sequence[Pattern]) -> Iterator[Chain]:
    """Also those that nothing has joined. Replace each before taking the next."""
    for head in list(graph.nodes):
        for start, steps in patterns:
            if not head._erased and (chain := start(head)):
                for step in steps:
                    if (node := next_node(chain)) and step(chain, node):
                        chain.nodes.append(node)
                yield chain


def replace(chain: Chain, write: Callable[[], fx.Node], keep: int = 0) -> fx.Node:
    """Puts the nodes that `write` adds in the chain's place, and removes all but its first `keep` nodes."""
    with chain.head.graph.inserting_before(position_of(chain.nodes).next):
        node = write()
    node.meta.update(chain.nodes[-1].meta)
    if "writes" in node.meta:  # only running statistics, since all else that the chain changed was its own
        node.meta["writes"] = chain.head.meta["writes"]
    chain.nodes[-1].replace_all_uses_with(node)
    for member in reversed(chain.nodes[keep:]):
        node.graph.erase_node(member)
    return node
