"""Writes a recorded call as one Python function: its guards, then its operations, each chain as one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuner import settings
from tuner.runtime.find import NotTunedError
from tuner.torch import fused, routes, scope
from tuner.torch.fusion.chains import Chain
from tuner.torch.fusion.graph import Graph, Node, by_pytorch
from tuner.torch.fusion.guards import Guards, Unrecordable

STALE: Any = object()  # from a program whose own results are not of the recorded kind


def scale_and_bias(x: Tensor, bias: Any, *steps: tuple[str, Tensor]) -> dict[str, Any]:
    """conv * scale + bias for a row of operations with one value for each channel, as in a frozen norm."""
    scale = None
    for name, tensor in steps:
        values = tensor.reshape(-1)
        if name in ("add", "sub"):
            shift = values if name == "add" else -values
            bias = shift if bias is None else bias + shift
        else:
            factor = values.float() if name == "mul" else values.float().reciprocal()
            scale = factor if scale is None else scale * factor
            bias = None if bias is None else bias * factor
    return {"scale": scale, "bias": None if bias is None else bias.to(x.dtype)}


def laid_out_like(y: Tensor, first_operand: Tensor) -> Tensor:
    if 0 in first_operand.stride()[1:]:  # a broadcast axis has no say in the order
        return y
    like = torch.empty_like(first_operand)
    return y if like.stride() == y.stride() else like.copy_(y)


def _call(node: Node, graph: Graph, guards: Guards) -> list[str]:
    call = guards.name(node.function) + graph.call_text(node.arguments, node.named)
    if node.in_place:
        return [call, f"{node.variable} = {node.operands()[0].variable}"]
    return [f"{node.variable} = {call}"]


def _checks(node: Node, guards: Guards) -> list[str]:
    return [
        f"if {node.variable}{query} != {guards.name(answer)}: return {guards.name(STALE)}"
        for query, answer in node.checks.items()
    ]


def _unfused(chain: Chain, graph: Graph, guards: Guards) -> list[str]:
    """The model's own operations, for when convtune has no kernel to offer."""
    lines, level = [], chain.convolution.level
    for node in chain.nodes:
        if node is not chain.convolution:
            lines += _call(node, graph, guards)
        elif level == scope.SURVEY:  # it has been listed with its epilogue
            operands = [(node.given or {})[name] for name in ("input", "weight", "bias")]
            texts = ", ".join([*map(graph.text, operands), guards.name(node.geometry)])
            lines.append(f"{node.variable} = {guards.name(by_pytorch)}({texts})")
        else:
            lines.append(f"with {guards.name(scope.at_least)}({level}): {_call(node, graph, guards)[0]}")
        lines += _checks(node, guards)  # a later operand may broadcast it to the recorded shape
    return lines


def _one_call(chain: Chain, graph: Graph, guards: Guards) -> list[str]:
    """Leaves the value, or None, in the chain's variable."""
    convolution, y, name, text = chain.convolution, chain.convolution.variable, guards.name, graph.text
    given = convolution.given or {}
    cast = f".to({name(convolution.dtype)})" if convolution.is_autocast else ""
    x, w, bias = (text(each) + cast if each else "None" for each in (chain.x, given["weight"], given["bias"]))
    options = ["bias=bias"] if given["bias"] else []
    if chain.steps:
        steps = ", ".join(f"({operation!r}, {text(node)})" for operation, node in chain.steps)
        options = [f"**{name(scale_and_bias)}(x, bias, {steps})"]
    if chain.norm:
        parts = [text(chain.norm[each]) for each in ("weight", "bias", "running_mean", "running_var", "eps")]
        options.append(f"norm={name(fused.Norm)}({', '.join(parts)})")
    if chain.residual:
        options.append(f"residual={text(chain.residual)}")
    if chain.activation:
        options.append(f"activation={chain.activation!r}, negative_slope={name(chain.negative_slope)}")
    arguments = ", ".join(["x", w, name(chain.geometry), str(convolution.level), *options])
    call = f"{name(fused)}.convolve({arguments})"
    # `convolve` refuses an operand that does not fit, but it never sees those that the steps merge.
    merged = [(text(node), node.shape) for _, node in chain.steps]
    if merged and given["bias"]:
        merged.append(("bias", given["bias"].shape))
    fits = [f"{each}.shape == {name(shape)} and {each}.dtype is x.dtype" for each, shape in merged]
    condition = f" if {' and '.join(fits)} else None" if fits else ""
    return [f"x, bias = {x}, {bias}", f"{y} = {call}{condition}", "del x, bias"]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _first_tuned(ways: list[list[str]], guards: Guards) -> list[str]:
    """The first way whose problem has a record. If none has, the error is the first one's."""
    first, *others = ways
    if not others:
        return first
    kind, error = guards.name(NotTunedError), f"untuned{len(others)}"
    retry = ["try:", *_indented(_first_tuned(others, guards)), f"except {kind}: raise {error} from None"]
    return ["try:", *_indented(first), f"except {kind} as {error}:", *_indented(retry)]


def _fused(chain: Chain, graph: Graph, guards: Guards, may_leave: bool) -> list[str]:
    convolution, y, name, text = chain.convolution, chain.convolution.variable, guards.name, graph.text
    lines, unfused = _one_call(chain, graph, guards), _unfused(chain, graph, guards)
    if convolution.level == scope.SURVEY:
        listen, layer = name(routes.surveys.listen), convolution.layer
        lines = [f"with {listen}.inside({layer}, {chain.end!r}):", *_indented(lines)]
    elif settings.current().find_mode == "db-only":
        # The database may have been tuned by a release that fused less, and must go on serving.
        ways, pad = [lines], chain.nodes[0]
        if pad is not convolution and convolution.geometry:
            unpadded = replace(chain, x=pad, geometry=convolution.geometry)
            ways.append(_call(pad, graph, guards) + _one_call(unpadded, graph, guards))
        lines = _first_tuned([*ways, unfused], guards)
    if may_leave:  # the chain runs early, so a check that is still to come may rule its operations out
        unfused = ["try:", *_indented(unfused), f"except (RuntimeError, ValueError): return {name(STALE)}"]
    lines += [f"if {y} is None:", *_indented(unfused)]
    if chain.residual_is_first:
        residual = text(chain.residual)
        lines.append(
            f"elif {y}.stride() != {residual}.stride(): {y} = {name(laid_out_like)}({y}, {residual})"
        )
    return lines


def write(title: str, graph: Graph, guards: Guards, chains: list[Chain], result: Node) -> Callable[..., Any]:
    # Position, nodes, operands and lines.
    steps: list[tuple[float, list[Node], list[Node], list[str]]] = []
    members = {node for chain in chains for node in chain.nodes}
    for chain in chains:
        for node in chain.nodes:  # with one variable, each value frees the one before
            node.variable = chain.convolution.variable
    last_check = max((node.index for node in graph.nodes if node.checks), default=-1)
    first_change = min((node.index for node in graph.nodes if node.changes_outside), default=len(graph.nodes))
    for chain in chains:
        lines = _fused(chain, graph, guards, may_leave=chain.position < last_check < first_change)
        steps.append((chain.position + 0.5, chain.nodes, chain.operands(), lines))
    for node in graph.nodes:
        if node not in members:
            steps.append((node.index, [node], node.operands(), _call(node, graph, guards)))
    steps.sort(key=lambda step: (step[0], step[1][-1].index))

    last_uses: dict[str, int] = {}
    for number, (_, nodes, operands, _) in enumerate(steps):
        last_uses |= {each.variable: number for each in (nodes[-1], *operands) if each.function is not None}
    dying: dict[int, list[str]] = {}
    for variable in last_uses.keys() - {each.variable for each in result.operands()}:
        dying.setdefault(last_uses[variable], []).append(variable)

    body, has_changed_input = [], False
    for number, (_, nodes, _, lines) in enumerate(steps):
        body += lines
        has_changed_input |= any(node.changes_outside for node in nodes)
        for node in nodes:
            if node.checks and has_changed_input:  # too late to leave the call to the module's own code
                raise Unrecordable("it inspects a tensor after changing its input in place")
            body += _checks(node, guards)
        body += [f"del {variable}" for variable in dying.get(number, ())]
    return guards.function(title, [*body, f"return {graph.text(result.arguments[0])}"])
