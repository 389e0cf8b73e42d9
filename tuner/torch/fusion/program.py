"""Turns a recorded call into one Python function: all of its guards, then its graph with the chains fused."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tuner.torch import scope
from tuner.torch.fusion import layouts, rewrite
from tuner.torch.fusion.graph import Tracer
from tuner.torch.fusion.guards import Guards, Unrecordable
from tuner.torch.fusion.sandbox import Sandbox

OWN_CODE: Any = object()  # from a program whose guards say that recording would fail again
# The module's own code is always right, so a refusal needs only the guards that are likely to be its cause:
# the first, on the arguments, and the last.
_REFUSAL_GUARDS = 100

Program = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class OtherSizes(NamedTuple):
    """From a program that serves one size."""

    sizes: tuple[Any, ...]


class _AfterGuards(fx.CodeGen):
    """The graph's placeholders are the guards' variables, so the function starts with the guards."""

    def __init__(self, guards: Guards) -> None:
        super().__init__()
        self._guards = guards

    def gen_fn_def(self, *arguments: Any, **named: Any) -> str:
        lines = [
            "def program(module, arguments, named, counters=None):",
            "    try:",
            *[f"        {line}" for line in self._guards.lines],
            "    except Exception: return MISSING",
        ]
        return "\n".join(lines)


def _guard_tensors(tracer: Tracer, guards: Guards) -> None:
    """One call of C++ checks classes, types, devices, ranks, `requires_grad`, and that all differ."""
    sizes, strides = list[Any](), list[Any]()
    for node, tensor in tracer.tensors.items():
        sizes.append([None] * tensor.dim() if node.meta["is_dynamic"] else list(tensor.shape))
        strides.append([None] * tensor.dim() if node.meta["is_dynamic"] else list(tensor.stride()))
    check = torch._C._dynamo.guards.TensorGuards(
        *tracer.tensors.values(), dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )
    guards.require(f"{guards.name(check)}.check({', '.join(str(node.target) for node in tracer.tensors)})")


def _inputs(tracer: Tracer) -> dict[Any, Tensor]:
    return {node.target: tensor for node, tensor in tracer.tensors.items() if node.meta["is_dynamic"]}


def _sizes(inputs: dict[Any, Tensor]) -> tuple[str, tuple[Any, ...]]:
    """An expression for them, and its value in this call."""
    expression = f"({''.join(f'{variable}.shape, {variable}.stride(), ' for variable in inputs)})"
    return expression, tuple(part for tensor in inputs.values() for part in (tensor.shape, tensor.stride()))


def _guard_sizes(tracer: Tracer, written_lists: set[str]) -> None:
    """As early as the inputs are known, since a module tries its recordings of other sizes first."""
    guards, inputs = tracer.guards, _inputs(tracer)
    # A cache that fills up is no new size of the caller's.
    cached = {name: inputs.pop(name) for name in [*inputs] if guards.container_of(name) in written_lists}
    expression, sizes = _sizes(cached)
    guards.require(f"{expression} == {guards.name(sizes)}")
    expression, sizes = _sizes(inputs)
    line = f"if (found := {expression}) != {guards.name(sizes)}: return OtherSizes(found)"
    known = [number for number, text in enumerate(guards.lines, 1) if text.partition(" = ")[0] in inputs]
    guards.lines.insert(max(known, default=0), line)


def _compile(title: str, graph: fx.Graph, guards: Guards) -> Program:
    graph.set_codegen(_AfterGuards(guards))
    code = graph.python_code("")
    namespace: dict[str, Any] = code.globals | guards.namespace | {"OtherSizes": OtherSizes}
    exec(compile(code.src, f"<convtune: {title}>", "exec"), namespace)
    return namespace.pop("program")


def _at_level(level: int, program: Program, *call: Any) -> Any:
    """A part of a converted model may be called alone, and its program skips the hooks that set the level."""
    if scope.level() >= level:
        return program(*call)
    with scope.at_least(level):
        return program(*call)


def _counting(program: Any, *call: Any) -> Any:
    """One launch adds one to all the counters that the program has reached, even if it then raised."""
    counters: list[Tensor] = []
    try:
        return program(*call, counters)
    finally:
        if counters:
            torch._foreach_add_(counters, 1)


def _or_own_code(program: Program, *call: Any) -> Any:
    """The module's code has a handler for the error, and the program has changed nothing."""
    try:
        return program(*call)
    except Exception:
        return OWN_CODE


def refusal(title: str, tracer: Tracer, needs_sizes: bool) -> Program:
    """What tells, for less than a recording costs, that recording would end in the same way."""
    tracer.tensors = {node: tensor for node, tensor in tracer.tensors.items() if node.meta["is_dynamic"]}
    _guard_tensors(tracer, tracer.guards)
    for condition in tracer.conditions:
        tracer.guards.require(condition)
    if needs_sizes:
        tracer.guards.lines.append(f"return OtherSizes({_sizes(_inputs(tracer))[0]})")
    tracer.guards.keep_ends(_REFUSAL_GUARDS)
    tracer.graph = fx.Graph()
    tracer.graph.output(tracer.constant(OWN_CODE))
    return _compile(title, tracer.graph, tracer.guards)


def _fix_sizes(tracer: Tracer) -> None:
    """The patterns then see plain numbers."""
    for node in tracer.graph.nodes:
        node.meta["is_dynamic"] = False
        if not tracer.sizes.keys().isdisjoint(node.all_input_nodes):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda n: tracer.sizes.get(n, n))


def write(title: str, sandbox: Sandbox, level: int) -> Program:
    tracer, guards, has_try = sandbox.tracer, sandbox.guards, sandbox.functions.has_try
    devices = {tensor.device.type for tensor in tracer.tensors.values()}
    if level == scope.OFF or not ("cuda" in devices or (level >= scope.FORCED and "cpu" in devices)):
        raise Unrecordable("convtune does not take its layers here")
    if torch.is_grad_enabled() and torch.is_inference_mode_enabled():
        raise Unrecordable("gradients are enabled in inference mode")
    if not rewrite.has_layers(tracer.graph):
        raise Unrecordable("it runs no convolution and no norm")
    _guard_tensors(tracer, guards)
    for variable, tensor in _inputs(tracer).items():
        if tensor.dim() > 2:  # the layouts of all values follow from these
            order = layouts.axis_order
            guards.require(f"{guards.name(order)}({variable}) == {guards.name(order(tensor))}")
    if tracer.has_fixed_sizes:
        _guard_sizes(tracer, sandbox.results.written)
        _fix_sizes(tracer)
    for condition in tracer.conditions:
        guards.require(condition)
    rewrite.fuse(tracer.graph, is_surveyed=level == scope.SURVEY)
    has_counters = rewrite.collect_counters(tracer.graph, tracer.variable("counters"))
    program = _compile(title, tracer.graph, guards)
    program = partial(_counting, program) if has_counters else program
    program = partial(_or_own_code, program) if has_try and not tracer.has_effects else program
    return partial(_at_level, level, program)
