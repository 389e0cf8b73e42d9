"""Fuses the patterns in Inductor's graphs, where that saves a pass over memory.

Inductor merges elementwise work into the next reduction or elementwise kernel at no cost. It needs a kernel
of its own only for a value that goes straight to a library call or out of the graph.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from tuner.torch.fusion import patterns, upsampling
from tuner.torch.fusion.graph import value_of
from tuner.torch.fusion.patterns import Chain
from tuner.torch.inductor import activations
from tuner.torch.inductor.operator import FUSED_CONVOLUTION, OPERANDS, describe

aten = torch.ops.aten

_CONVOLUTIONS = (aten.convolution.default, FUSED_CONVOLUTION)
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_VIEWS = (aten.permute.default, aten.reshape.default, aten.view.default, aten.constant_pad_nd.default)


def _needs_memory(node: fx.Node) -> bool:
    """Whether Inductor has to store the value in any case."""
    return any(
        _needs_memory(user)
        if user.target in _VIEWS or patterns.is_identity(user)
        else user.op == "output" or user.target in (*_CONVOLUTIONS, *_PRODUCTS)
        for user in node.users
    )


def _adds_stored(chain: Chain, node: fx.Node) -> bool:
    """A convolution's result counts, as it gets its bias and activation if another one adds it."""
    return all(
        operand.op in ("placeholder", "get_attr") or operand.target in _CONVOLUTIONS or _needs_memory(operand)
        for operand in node.all_input_nodes
        if operand not in chain.nodes
    )


def _take_stored_residual(chain: Chain, node: fx.Node) -> bool:
    return _adds_stored(chain, node) and patterns.take_residual(chain, node)


def _take_activation(chain: Chain) -> None:
    """With a residual before or after it, whatever comes next reads one tensor in place of two."""
    options, nodes = activations.after(chain.nodes[-1])
    if not nodes:
        return
    longer = Chain(chain.head, chain.nodes + nodes, dict(chain.operands), chain.options | options)
    if (
        (node := patterns.next_node(longer))
        and _adds_stored(longer, node)
        and patterns.take_late_residual(longer, node)
    ):
        longer.nodes.append(node)
    if "residual" in longer.operands or _needs_memory(nodes[-1]):
        chain.nodes, chain.operands, chain.options = longer.nodes, longer.operands, longer.options


def _take_stored_scale(chain: Chain, node: fx.Node) -> bool:
    return _needs_memory(node) and patterns.take_late_scale(chain, node)


_PATTERNS = (
    (patterns.start_convolution, (_take_stored_residual, patterns.take_identity, _take_stored_scale)),
)


def _write_call(chain: Chain) -> fx.Node:
    arguments = *map(chain.operands.get, OPERANDS), describe(**chain.options)
    return chain.head.graph.call_function(FUSED_CONVOLUTION, arguments)


def fuse_epilogues(graph: fx.Graph, is_served: Callable[[torch.device], bool]) -> None:
    """Each convolution that is replaced stays in the graph, unused, until Inductor's scheduler drops it.

    Inductor chooses one layout for all layers from the convolutions that it sees, and must choose as before.
    """
    for _ in range(2):  # a shortcut's bias pays only once its value is known to be a residual
        for chain in patterns.chains(graph, _PATTERNS):
            if not chain.head.users or not is_served(chain.head.meta["val"].device):
                continue
            _take_activation(chain)
            has_residual, is_padded = "residual" in chain.operands, chain.nodes[0] is not chain.head
            is_bias_stored = "bias" in chain.operands and _needs_memory(chain.nodes[-1])
            if has_residual or is_padded or is_bias_stored or "activation" in chain.options:
                node = patterns.replace(chain, partial(_write_call, chain), keep=1 + is_padded)
                node.meta.pop("eager_input_vals", None)


def fold_upsampling(graph: fx.Graph, is_served: Callable[[torch.device], bool]) -> None:
    """In Dynamo's graph, before autograd. What takes its place is PyTorch's own operations."""
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def add(function: Any, *arguments: Any) -> fx.Node:
        return function(
            *[fx.Proxy(value, tracer) if type(value) is fx.Node else value for value in arguments]
        ).node

    def is_wanted(chain: Chain) -> bool:
        """Nothing says what the nodes of this graph write to, so none may come in between."""
        is_unbroken = all(first.next is second for first, second in itertools.pairwise(chain.nodes))
        return is_unbroken and is_served(value_of(chain.head).device)

    upsampling.fold(graph, add, is_wanted)
