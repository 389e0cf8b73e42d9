"""Replaces convolutions and their epilogues in an inference graph, where that saves a pass over memory.

Inductor merges elementwise work into the next reduction or elementwise kernel at no cost. It needs a kernel
of its own only for a value that goes straight to a library call or out of the graph.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from tuner.torch import fused
from tuner.torch.inductor import activations
from tuner.torch.inductor.operator import FUSED_CONVOLUTION

aten = torch.ops.aten

_CONVOLUTIONS = (aten.convolution.default, FUSED_CONVOLUTION)
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_VIEWS = (aten.permute.default, aten.reshape.default, aten.view.default)
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass
class _Chain:
    nodes: list[fx.Node]
    x: Any
    geometry: fused.Geometry
    bias: Any
    residual: fx.Node | None = None
    activation: activations.Activation | None = None


def _is_identity(node: Any) -> bool:
    """Such as the division by an output scale of one that diffusion models end their blocks with."""
    is_scaling = node.target in (aten.div.Tensor, aten.mul.Tensor) and not node.kwargs
    return is_scaling and type(node.args[1]) in (int, float) and node.args[1] == 1


def _padded_geometry(node: fx.Node, geometry: fused.Geometry) -> fused.Geometry | None:
    """The geometry with this node as part of it, if it is a zero padding that serves only the convolution."""
    if node.target is not aten.constant_pad_nd.default or len(node.users) != 1 or node.kwargs:
        return None
    _, widths, *value = node.args
    return fused.with_padding(geometry, widths) if value in ([], [0]) else None  # type: ignore[arg-type]


def _needs_memory(node: fx.Node) -> bool:
    """Whether Inductor has to store the value in any case."""

    def reads_memory(user: fx.Node) -> bool:
        if user.target in (*_VIEWS, aten.constant_pad_nd.default) or _is_identity(user):
            return _needs_memory(user)
        return user.op == "output" or user.target in (*_CONVOLUTIONS, *_PRODUCTS)

    return any(map(reads_memory, node.users))


def _is_in_memory(node: fx.Node) -> bool:
    """A convolution's result counts, as the pass gives it its bias and activation if another one adds it."""
    return node.op in ("placeholder", "get_attr") or node.target in _CONVOLUTIONS or _needs_memory(node)


def _is_laid_out_alike(one: fx.Node, other: fx.Node) -> bool:
    a, b = one.meta["val"], other.meta["val"]
    if a.dtype is not b.dtype or not statically_known_true(sym_eq(a.shape, b.shape)):
        return False
    axes = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(statically_known_true(size == 1) or statically_known_true(p == q) for size, p, q in axes)


def _only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _take_identities(chain: _Chain) -> None:
    while (user := _only_user(chain.nodes[-1])) and _is_identity(user):
        chain.nodes.append(user)


def _take_residual(chain: _Chain) -> None:
    last = chain.nodes[-1]
    if not (user := _only_user(last)) or user.target is not aten.add.Tensor or user.kwargs:
        return
    other = user.args[1] if user.args[0] is last else user.args[0]
    if not isinstance(other, fx.Node) or other is last or not isinstance(other.meta.get("val"), torch.Tensor):
        return
    a, b = last.meta["val"], other.meta["val"]
    fits = a.dtype is b.dtype and statically_known_true(sym_eq(a.shape, b.shape))
    if fits and _is_laid_out_alike(last, user) and _is_in_memory(other):
        chain.residual = other
        chain.nodes.append(user)


def _chain(convolution: fx.Node) -> _Chain | None:
    x, _, bias, *sizes = convolution.args
    geometry = fused.Geometry(*sizes)  # type: ignore[arg-type]
    if any(isinstance(each, fx.Node) for each in torch.utils._pytree.tree_leaves(sizes)):
        return None
    if len(geometry.padding) == 1:  # it stands for every axis, as from `padding="valid"`
        geometry = geometry._replace(padding=geometry.padding * (convolution.meta["val"].dim() - 2))
    chain, dtype = _Chain([convolution], x, geometry, bias), convolution.meta["val"].dtype
    if padded := _padded_geometry(chain.x, geometry):
        chain.nodes.insert(0, chain.x)
        chain.x, chain.geometry = chain.x.args[0], padded
    _take_residual(chain)
    _take_identities(chain)
    activation = activations.after(chain.nodes[-1], dtype)
    # With a residual, whatever comes next reads one tensor in place of two.
    if activation and (chain.residual or _needs_memory(activation.nodes[-1])):
        chain.activation = activation
        chain.nodes += activation.nodes
    pays = chain.residual or chain.activation or padded or (bias and _needs_memory(chain.nodes[-1]))
    return chain if pays else None


def _replace(chain: _Chain, convolution: fx.Node, channels_last: bool) -> None:
    graph, last = convolution.graph, chain.nodes[-1]
    activation, slope = chain.activation[:2] if chain.activation else (None, 0.01)
    operands = chain.x, convolution.args[1], chain.bias, chain.residual
    with graph.inserting_before(last):
        node = graph.call_function(
            FUSED_CONVOLUTION, (*operands, *chain.geometry, activation, slope, channels_last)
        )
    node.meta.update(last.meta)
    node.meta.pop("eager_input_vals", None)
    last.replace_all_uses_with(node)
    for each in reversed(chain.nodes):
        graph.erase_node(each)


def _is_channels_last(value: torch.Tensor) -> bool:
    return torch._prims_common.suggest_memory_format(value) != torch.contiguous_format


def fuse_epilogues(graph: fx.Graph, devices: set[torch.device], prefers_channels_last: bool) -> None:
    """`prefers_channels_last` is Inductor's own choice for this graph's two-dimensional convolutions."""
    # Twice: a shortcut's bias pays only once its value is known to be a residual.
    for _ in range(2):
        for convolution in graph.find_nodes(op="call_function", target=aten.convolution.default):
            value = convolution.meta["val"]
            if value.device in devices and value.dtype in _DTYPES and (chain := _chain(convolution)):
                channels_last = (prefers_channels_last and value.dim() == 4) or _is_channels_last(value)
                _replace(chain, convolution, channels_last)
