"""Lets values that nobody else sees have another layout than PyTorch would give them.

A reordered value may have its axes in any order in memory. That passes on to the operations that take any
layout. All others, such as a view or the module's caller, get the recorded order back.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, fx

from solvers.cuda.driver import probe_device
from tuner.select import records
from tuner.torch.fusion import operators
from tuner.torch.fusion.graph import add_call, as_target, returned_memory
from tuner.torch.fusion.patterns import ACTIVATIONS

FUSED = "another_fused_layer"  # the name of each chain's call
# Convolutions are faster channels last. But each then copies its filter, which only a large result pays for,
# and their results must be so many times larger than the copies into that layout and out of it.
_MIN_MEAN_ELEMENTS, _MIN_RESULTS_PER_COPY = 2**20, 4
_TRAINING_RANKS = (5,)  # only volumes gain more than the copies of the filters' gradients cost
_TAKE_ANY_LAYOUT = {
    *operators.CONVOLUTIONS,
    *("batch_norm", "instance_norm", "group_norm", "pad", "cat", "concat", "interpolate", "clone", "mean"),
    *(*ACTIVATIONS, "hardsigmoid"),
    *(f"{kind}_pool{axes}d" for kind in ("max", "avg", "adaptive_avg") for axes in (2, 3)),
}


def axis_order(tensor: Tensor) -> list[int]:
    """From the outermost in memory to the innermost. An axis of one has the stride of the next one out."""
    axes = [*zip(tensor.stride(), tensor.shape, strict=True)]
    return sorted(range(len(axes)), key=axes.__getitem__, reverse=True)


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    if axis_order(tensor) == order:
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _takes_any_layout(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", "")
    if name == FUSED or not (operator := operators.operator_named(name)) or "val" not in node.meta:
        return name == FUSED
    if name == "__getitem__":  # a view could show that its base was replaced by a copy
        return [getattr(user.target, "__name__", "") for user in node.users] == ["clone"]
    is_elementwise = (
        torch.Tag.pointwise in operator.tags and torch.Tag.nondeterministic_seeded not in operator.tags
    )
    return is_elementwise or operator.name in _TAKE_ANY_LAYOUT


def with_contiguous_gradient(tensor: Tensor) -> Tensor:
    """The backward pass of a view reshapes, so a contiguous tensor's gradient is so too, as in PyTorch."""
    return tensor.view(-1).view(tensor.shape) if tensor.requires_grad and tensor.is_contiguous() else tensor


def _channels_last(tensor: Tensor) -> Tensor:
    layout = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    return with_contiguous_gradient(tensor).contiguous(memory_format=layout)


def _is_faster_channels_last(device: torch.device, dtype: torch.dtype) -> bool:
    """As far as it has been measured. Elsewhere cuDNN may be the one to run the convolution."""
    is_half = dtype in (torch.float16, torch.bfloat16)
    return is_half and device.type == "cuda" and records.ships_records_for(probe_device(device.index))


def _is_convolution(node: fx.Node) -> bool:
    return node.meta.get("is_convolution") or operators.call_of(node)[0] in operators.CONVOLUTIONS


def _prefers_channels_last(node: fx.Node) -> bool:
    operands: Any = node.args[:2]
    if not _is_convolution(node) or len(operands) < 2:
        return False
    result, ranks = node.meta["val"], _TRAINING_RANKS if node.meta["needs_gradient"] else (4, 5)
    is_channels_first = operands[1].meta["val"].dim() == result.dim() in ranks and result.stride(1) != 1
    return is_channels_first and _is_faster_channels_last(node.meta["device"], result.dtype)


class _WithoutSearch:
    """A convolution that the module's own code would not run in this form. PyTorch's kernel serves it only
    until ours is compiled, so `cudnn.benchmark` must not spend seconds on it. cuDNN keeps its first plan."""

    def __init__(self, convolution: Any) -> None:
        self._convolution, self._is_first = convolution, True

    def __call__(self, *arguments: Any, **named: Any) -> Tensor:
        if not (self._is_first and torch._C._get_cudnn_benchmark()):
            return self._convolution(*arguments, **named)
        self._is_first, search = False, torch._C._set_cudnn_benchmark
        try:
            search(False)
            y = self._convolution(*arguments, **named)
        finally:
            search(True)
        if y.grad_fn:
            _differentiate_without_search(y.grad_fn)
        return y


def _differentiate_without_search(step: Any) -> None:
    """If the step raises, the switch is set back when autograd's graph is freed."""
    undo: list[Any] = []

    def before(*_: Any) -> None:
        undo.append(weakref.finalize(after, torch._C._set_cudnn_benchmark, torch._C._get_cudnn_benchmark()))
        torch._C._set_cudnn_benchmark(False)

    def after(*_: Any) -> None:
        while undo:
            undo.pop()()

    step.register_prehook(before)
    step.register_hook(after)


def _plan(graph: fx.Graph, convolutions: set[fx.Node]) -> tuple[list[fx.Node], dict[fx.Node, list[fx.Node]]]:
    """Which of these convolutions need their input converted, and which users need each value restored."""
    written = {place for node in graph.nodes for place in node.meta.get("writes", ())}
    returned, reordered, converted, restored = returned_memory(graph), set(), [], {}
    for node in graph.nodes:
        if node in convolutions and node.args[0] not in reordered:
            converted.append(node)
        if node in convolutions or node in reordered or node.meta.get("is_reordered"):
            # A write must reach all who read the value later, so they share one tensor.
            is_shared = not written.isdisjoint(node.meta["memory"])
            # So must their gradients reach a value that is returned, since the caller may ask for its own.
            is_shared |= node.meta["needs_gradient"] and not returned.isdisjoint(node.meta["memory"])
            if strict := [user for user in node.users if is_shared or not _takes_any_layout(user)]:
                restored[node] = strict
            if not is_shared:
                reordered.add(node)
            # What is written in place keeps the layout that it had.
            reordered.update(user for user in node.users if user not in strict and not _is_in_place(user))
    return converted, restored


def _is_in_place(node: fx.Node) -> bool:
    operator = operators.operator_named(getattr(node.target, "__name__", ""))
    return operator is not None and operator.in_place


def choose(graph: fx.Graph) -> None:
    """Nodes with "is_reordered" are so already. Convolutions join them if that pays as a whole."""
    convolutions = set(filter(_prefers_channels_last, graph.nodes))
    converted, restored = _plan(graph, convolutions)
    results = sum(node.meta["val"].numel() for node in convolutions)
    copied = (*restored, *(node.all_input_nodes[0] for node in converted))
    copies = sum(node.meta["val"].numel() for node in copied)
    if results < max(_MIN_RESULTS_PER_COPY * copies, _MIN_MEAN_ELEMENTS * len(convolutions)):
        convolutions = set()
        _, restored = _plan(graph, convolutions)
    for node, users in restored.items():
        with graph.inserting_before(min(users)):
            copy = add_call(graph, _in_order, node, axis_order(node.meta["val"]))
        for user in users:
            user.replace_input_with(node, copy)
    for node in sorted(convolutions):  # all of them, since a sum may have taken its other operand's layout
        with graph.inserting_before(node):
            node.update_arg(0, add_call(graph, _channels_last, node.args[0]))
            if node.meta["needs_gradient"]:
                node.update_arg(1, add_call(graph, with_contiguous_gradient, node.args[1]))
    for node in graph.nodes:
        if node in convolutions or (node.meta.get("is_reordered") and _is_convolution(node)):
            node.target = as_target(_WithoutSearch(node.target).__call__, FUSED)
