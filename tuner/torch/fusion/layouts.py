"""Lets values that nobody else sees have another layout than PyTorch would give them.

A node whose "is_reordered" is set may have its axes in any order in memory. That passes on to the operations
that take any layout. All others, such as a view or the module's caller, get the recorded order back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from tuner.torch.fusion import operators
from tuner.torch.fusion.graph import add_call

FUSED = "another_fused_layer"  # the name of each chain's call
_TAKE_ANY_LAYOUT = {
    *operators.CONVOLUTIONS,
    *("batch_norm", "instance_norm", "group_norm", "pad", "cat", "concat", "interpolate", "clone", "mean"),
    *("relu", "relu6", "silu", "gelu", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu"),
    *(f"{kind}_pool{axes}d" for kind in ("max", "avg", "adaptive_avg") for axes in (2, 3)),
}


def axis_order(tensor: Tensor) -> list[int]:
    """From the outermost in memory to the innermost."""
    strides = tensor.stride()
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


def _in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    if axis_order(tensor) == order:
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _takes_any_layout(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", "")
    if name == FUSED or not (operator := operators.operator_named(name)) or "val" not in node.meta:
        return name == FUSED
    if operator.in_place:  # its result is its first operand, whose layout stays
        return False
    if name == "__getitem__":  # a view could show that its base was replaced by a copy
        return [getattr(user.target, "__name__", "") for user in node.users] == ["clone"]
    is_elementwise = (
        torch.Tag.pointwise in operator.tags and torch.Tag.nondeterministic_seeded not in operator.tags
    )
    return is_elementwise or operator.name in _TAKE_ANY_LAYOUT


def restore(graph: fx.Graph) -> None:
    written = {place for node in graph.nodes for place in node.meta.get("writes", ())}
    for node in list(graph.nodes):
        if not node.meta.get("is_reordered"):
            continue
        # A write must reach all who read the value later, so they share one tensor.
        is_shared = not written.isdisjoint(node.meta["memory"])
        strict = [user for user in node.users if is_shared or not _takes_any_layout(user)]
        for user in node.users.keys() - strict:
            user.meta["is_reordered"] = True
        if strict:
            with graph.inserting_before(min(strict)):
                restored = add_call(graph, _in_order, node, axis_order(node.meta["val"]))
            for user in strict:
                user.replace_input_with(node, restored)
