"""Recognises an activation in a graph where it has been decomposed into arithmetic.

Each one is traced with Inductor's own decompositions, so the patterns are right for every PyTorch release.
"""

import functools
from typing import Any

import torch
from torch import fx
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import make_fx

from tuner.torch.fused import activate

_NAMES = ("relu", "relu6", "silu", "gelu", "gelu_tanh", "hardswish")
_MAX_NODES = 24  # the longest decomposition, tanh GELU, has about half as many
_CONVERT = torch.ops.prims.convert_element_type.default


def _formulas(start: fx.Node) -> dict[fx.Node, Any]:
    """Each node that depends on nothing but `start`, as a nested tuple. Changes of precision are left out."""
    formulas: dict[fx.Node, Any] = {start: "x"}
    waiting, precisions = list(start.users), (start.meta["val"].dtype, torch.float32)
    while waiting and len(formulas) < _MAX_NODES:
        node = waiting.pop(0)
        operator = getattr(node.target, "overloadpacket", None)
        if operator is None or node in formulas or not formulas.keys() >= {*node.all_input_nodes}:
            continue
        if node.target is _CONVERT and node.args[1] in precisions:
            formulas[node] = formulas[node.all_input_nodes[0]]
        else:
            arguments = [formulas[value] if isinstance(value, fx.Node) else value for value in node.args]
            formulas[node] = (operator, *arguments, *node.kwargs.items())
        waiting += node.users
    return formulas


@functools.cache
def _pattern(name: str, negative_slope: float) -> Any:
    with unset_fake_temporarily(), torch._guards.tracing(None):
        trace = make_fx(lambda y: activate(y, name, negative_slope), select_decomp_table(), "fake")
        graph = trace(torch.empty(2, device="cpu")).graph
    (start,) = graph.find_nodes(op="placeholder")
    return _formulas(start)[graph.output_node().all_input_nodes[0]]


def _candidates(formula: Any) -> list[tuple[str, float]]:
    """A leaky ReLU is where(x > 0, x, x * slope)."""
    slope = formula[-1][-1] if formula[0] is torch.ops.aten.where and type(formula[-1]) is tuple else None
    leaky = [("leaky_relu", float(slope))] if type(slope) in (int, float) else []  # type: ignore[arg-type]
    return [*[(name, 0.01) for name in _NAMES], *leaky]


def after(start: fx.Node) -> tuple[dict[str, Any], list[fx.Node]]:
    """The options and the nodes of the activation that is all that is done with `start`, if there is one."""
    formulas = _formulas(start)
    for end, formula in formulas.items():
        if formula == "x" or getattr(end.meta.get("val"), "dtype", None) is not start.meta["val"].dtype:
            continue
        for name, slope in _candidates(formula):
            nodes = sorted(node for node in formulas if start < node and not end < node)
            is_private = all(user in nodes for node in (start, *nodes[:-1]) for user in node.users)
            if is_private and formula == _pattern(name, slope):
                return {"activation": name, "negative_slope": slope}, nodes
    return {}, []
