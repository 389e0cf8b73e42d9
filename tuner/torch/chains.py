"""Finds convolution, batch norm, residual and activation in a traced graph, and makes them one call."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from tuner.runtime.call import Call
from tuner.torch import folding, layers, ops
from tuner.torch.tracing import has_hooks, in_place

_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((nn.ReLU, nn.functional.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    **dict.fromkeys((nn.ReLU6, nn.functional.relu6), "relu6"),
    **dict.fromkeys((nn.SiLU, nn.functional.silu), "silu"),
    **dict.fromkeys((nn.GELU, nn.functional.gelu), "gelu"),
}
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_HARMLESS = (*_NORMS, nn.Identity, nn.AvgPool2d, nn.MaxPool2d)  # they leave their input as it is


def _inference_call(
    conv: Any, kept: folding.Folded, x: Tensor, residual: Any, activation: str | None
) -> Call | None:
    """The call that is the whole chain, if there is one. It saves the host a third of a layer's time."""
    if not (circumstances := ops.inference_circumstances(conv, x, residual, activation)):
        return None
    seen, call = kept.latest
    if seen != circumstances:
        call = None
        padded, geometry = conv.padded(x, kept.weight)
        is_whole = padded is x and x.dtype == kept.weight.dtype and not geometry.transposed
        if is_whole and (residual is None or ops.takes_residual(x, kept.weight, geometry, residual)):
            arrays = x, kept.weight, kept.bias, residual
            found = ops.forward_route(conv, arrays, geometry, activation, None, conv.convtune_force)
            if not found.is_final:
                return found.call
            call = found.call
        kept.latest = circumstances, call
    return call


def fused_convolution(
    conv: Any, norm: Any, x: Any, residual: Any, adds_in_place: bool, activation: str | None
) -> Tensor:
    w = conv.weight
    if conv.takes(x, w) and x.dim() == w.dim():
        dtype = ops.autocast_dtype(x) or w.dtype
        if norm is None:
            bias = conv.bias
        elif (kept := folding.kept_fold(conv, norm, w, dtype)) is None:
            w, bias = folding.fold(conv, norm, w, dtype)
        elif call := _inference_call(conv, kept, x, residual, activation):
            return call((x, kept.weight, kept.bias, residual, None))
        else:
            w, bias = kept.weight, kept.bias
        x, geometry = conv.padded(x, w)
        if residual is None or ops.takes_residual(x, w, geometry, residual):
            return ops.convolution(conv, x, w, bias, geometry, conv.convtune_force, residual, activation)
        y = ops.convolution(conv, x, w, bias, geometry, conv.convtune_force)
    else:
        y = conv(x) if norm is None else norm(conv(x))
    if adds_in_place:
        y += residual
    return ops.finish(y, None if adds_in_place else residual, activation)


@dataclass
class _Chain:
    nodes: list[fx.Node]
    norm: str | None = None
    residual: fx.Node | None = None
    adds_in_place: bool = False
    activation: str | None = None


class Fuser:
    """Rewrites the graph of `root`, and lists the modules that it no longer calls."""

    def __init__(self, root: nn.Module, graph: fx.Graph, folds_norms: bool) -> None:
        self._root, self._graph, self._folds_norms = root, graph, folds_norms
        self.absorbed: list[nn.Module] = []
        for node in list(graph.nodes):
            if layers.is_plain(self._module(node)):
                self._replace(self._chain(node))

    def _module(self, node: fx.Node) -> Any:
        """The module that a node calls on one tensor, if nothing watches that call."""
        if node.op != "call_module" or len(node.args) != 1 or node.kwargs:
            return None
        module = self._root.get_submodule(str(node.target))
        return None if has_hooks(module) or "forward" in vars(module) else module

    def _follower(self, node: fx.Node) -> fx.Node | None:
        """The only user, if the convolution can wait until then: nothing between may change its input."""
        if len(node.users) != 1:
            return None
        (user,) = node.users
        between = node.next
        while between is not user:
            module = self._module(between)
            is_fused = between.op == "get_attr" or between.target is fused_convolution
            if not (is_fused or type(module) in _HARMLESS or layers.is_plain(module)):
                return None
            between = between.next
        return user

    def _take_norm(self, chain: _Chain, node: fx.Node) -> bool:
        module = self._module(node)
        if self._folds_norms and type(module) in _NORMS and module.running_mean is not None:
            chain.norm = str(node.target)
        return chain.norm is not None

    def _take_residual(self, chain: _Chain, node: fx.Node) -> bool:
        last, operands = chain.nodes[-1], list(node.args)
        adds_in_place = node.target is in_place and operands[:2] == ["iadd", last]
        is_sum = node.op != "call_module" and node.target in (operator.add, torch.add, "add")
        others = [operand for operand in operands[adds_in_place:] if operand is not last]
        if (
            (adds_in_place or is_sum)
            and not node.kwargs
            and len(others) == 1
            and isinstance(others[0], fx.Node)
        ):
            chain.residual, chain.adds_in_place = others[0], adds_in_place
        return chain.residual is not None

    def _take_activation(self, chain: _Chain, node: fx.Node) -> bool:
        module = self._module(node)
        approximation = node.kwargs.get("approximate", getattr(module, "approximate", "none"))
        if len(node.args) == 1 and approximation == "none":
            chain.activation = _ACTIVATIONS.get(type(module) if node.op == "call_module" else node.target)
        return chain.activation is not None

    def _chain(self, conv: fx.Node) -> _Chain:
        chain = _Chain([conv])
        for take in (self._take_norm, self._take_residual, self._take_activation):
            node = self._follower(chain.nodes[-1])
            while node and type(self._module(node)) is nn.Identity:
                chain.nodes.append(node)
                node = self._follower(node)
            if node and take(chain, node):
                chain.nodes.append(node)
        return chain

    def _replace(self, chain: _Chain) -> None:
        if not (chain.norm or chain.residual or chain.activation):
            return
        graph, first, last = self._graph, chain.nodes[0], chain.nodes[-1]
        self.absorbed += [module for module in map(self._module, chain.nodes) if module is not None]
        with graph.inserting_before(last):
            conv, norm = (name and graph.create_node("get_attr", name) for name in (first.target, chain.norm))
            arguments = (conv, norm, first.args[0], chain.residual, chain.adds_in_place, chain.activation)
            last.replace_all_uses_with(graph.call_function(fused_convolution, arguments))
        for node in reversed(chain.nodes):
            graph.erase_node(node)
