"""Recognises an activation in a graph where it has been decomposed into arithmetic.

Each one is traced with Inductor's own decompositions, so the patterns are right for every PyTorch release.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import make_fx

from tuner.torch.inductor.operator import activate

_NAMES = ("relu", "relu6", "silu", "gelu", "gelu_tanh", "hardswish")
_MOST_NODES = 24  # the longest decomposition, tanh GELU, has about half as many
CONVERT = torch.ops.prims.convert_element_type.default


class Activation(NamedTuple):
    name: str
    negative_slope: float
    nodes: list[fx.Node]  # the last is its result


def _formulas(start: fx.Node) -> dict[fx.Node, Any]:
    """Each node that depends on nothing but `start`, as a nested tuple. Changes of precision are left out."""
    formulas: dict[fx.Node, Any] = {start: "x"}
    waiting, precisions = list(start.users), (start.meta["val"].dtype, torch.float32)
    while waiting and len(formulas) < _MOST_NODES:
        node = waiting.pop(0)
        operator = getattr(node.target, "overloadpacket", None)
        if operator is None or node in formulas or not all(each in formulas for each in node.all_input_nodes):
            continue
        if node.target is CONVERT and node.args[1] in precisions:
            formulas[node] = formulas[node.all_input_nodes[0]]
        else:
            arguments = [formulas[each] if isinstance(each, fx.Node) else each for each in node.args]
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


def after(start: fx.Node, dtype: torch.dtype) -> Activation | None:
    """The activation that is all that is done with `start`, and gives this type."""
    formulas = _formulas(start)
    for end, formula in formulas.items():
        if formula == "x" or getattr(end.meta.get("val"), "dtype", None) is not dtype:
            continue
        for name, slope in _candidates(formula):
            if formula == _pattern(name, slope):
                nodes = _between(start, end)
                if all(user in nodes for node in (start, *nodes[:-1]) for user in node.users):
                    return Activation(name, slope, nodes)
    return None


def _between(start: fx.Node, end: fx.Node) -> list[fx.Node]:
    """What `end` is computed from after `start`, with each node after its operands."""
    earlier = [
        each for operand in end.all_input_nodes if operand is not start for each in _between(start, operand)
    ]
    return list(dict.fromkeys([*earlier, end]))
