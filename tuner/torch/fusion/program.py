"""Turns a recorded call into one Python function: all of its guards, then its graph with the chains fused."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from tuner.torch import fused, scope
from tuner.torch.fusion import patterns
from tuner.torch.fusion.graph import CONTAINERS, Tracer, unlisted_convolution
from tuner.torch.fusion.guards import Guards, Unrecordable
from tuner.torch.fusion.patterns import Chain

OWN_CODE: Any = object()  # from a program whose guards say that recording would fail again

Program = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]


def _as_scale(values: Tensor, divides: bool) -> Tensor:
    scale = values.reshape(-1).float()
    return scale.reciprocal() if divides else scale


def _as_bias(values: Tensor, subtracts: bool, bias: Tensor | None) -> Tensor:
    shift = -values.reshape(-1) if subtracts else values.reshape(-1)
    return shift if bias is None else bias + shift


def _why_no_more(chain: Chain) -> str:
    users = list(chain.nodes[-1].users)
    if "activation" in chain.options:
        return ""
    if len(users) != 1:
        return "the value is used more than once" if users else "the value is not used"
    if users[0].op == "output" or getattr(users[0].target, "func", None) in CONTAINERS:
        return "the module returns the value"
    name = users[0].target.__name__.strip("_")  # type: ignore[union-attr]
    return f"{name} follows" if patterns.next_node(chain) else "an operand changes in between"


def _listed(call: fused.Convolution, module: Any, remark: str, *tensors: Tensor) -> Tensor:
    """Tells the survey of the fused call, and not of the operations that compute its result."""
    listener: Any = scope.thread.listener
    with listener.inside(module, remark):
        call.by_convtune(tensors)
    return call.by_pytorch(tensors, unlisted_convolution)


def _write_call(tracer: Tracer, chain: Chain, level: int) -> fx.Node:
    operands, options, dtype = chain.operands, chain.options, chain.head.meta["val"].dtype
    for name in ("x", "w", "bias"):  # as autocast has done
        if name in operands and operands[name].meta["val"].dtype is not dtype:
            operands[name] = tracer.add(Tensor.to, (operands[name], dtype), {})
    if "scale" in operands:
        operands["scale"] = tracer.add(_as_scale, (operands["scale"], options.pop("divides")), {})
    if "shift" in operands:
        arguments = operands.pop("shift"), options.pop("subtracts"), operands.get("bias")
        operands["bias"] = tracer.add(_as_bias, arguments, {})
    call: Any = fused.Convolution(tuple(operands), **options)
    if level == scope.SURVEY:
        call = partial(_listed, call, chain.head.meta["module"](), _why_no_more(chain))
    return tracer.add(call, tuple(operands.values()), {}, "another_fused_layer")


class _AfterGuards(fx.CodeGen):
    """The graph's placeholders are the guards' variables, so the function starts with the guards."""

    def __init__(self, guards: Guards) -> None:
        super().__init__()
        self._guards = guards

    def gen_fn_def(self, *arguments: Any, **named: Any) -> str:
        lines = [
            "def program(module, arguments, named):",
            "    try:",
            *[f"        {line}" for line in self._guards.lines],
            "    except (LookupError, AttributeError, ValueError): return MISSING",
        ]
        return "\n".join(lines)


def _compile(title: str, tracer: Tracer, guards: Guards) -> Program:
    # One call of C++ checks classes, types, devices, ranks, `requires_grad`, and that no two are the same.
    sizes, strides = [], []
    for node, tensor in tracer.outside.items():
        sizes.append([None] * tensor.dim() if node.meta["is_dynamic"] else list(tensor.shape))
        strides.append([None] * tensor.dim() if node.meta["is_dynamic"] else list(tensor.stride()))
    check = torch._C._dynamo.guards.TensorGuards(
        *tracer.outside.values(), dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )
    guards.require(f"{guards.name(check)}.check({', '.join(str(node.target) for node in tracer.outside)})")
    tracer.graph.set_codegen(_AfterGuards(guards))
    code = tracer.graph.python_code("")
    exec(compile(code.src, f"<convtune: {title}>", "exec"), namespace := code.globals | guards.namespace)
    return namespace.pop("program")


def _at_level(level: int, program: Program, *call: Any) -> Any:
    with scope.at_least(level):
        return program(*call)


def refusal(title: str, tracer: Tracer, guards: Guards) -> Program:
    tracer.graph = fx.Graph()
    tracer.graph.output(tracer.constant(OWN_CODE))
    return _compile(title, tracer, guards)


def write(title: str, tracer: Tracer, guards: Guards, level: int) -> Program:
    graph, is_fused = tracer.graph, False
    if level == scope.OFF or not (level >= scope.FORCED or any(t.is_cuda for t in tracer.outside.values())):
        raise Unrecordable("convtune does not take its convolutions here")
    if tracer.reads_sizes:
        for node in graph.nodes:
            node.meta["is_dynamic"] = False
    for chain in patterns.chains(graph, patterns.EPILOGUE):
        patterns.replace(chain, partial(_write_call, tracer, chain, level))
        is_fused = True
    if not is_fused:
        raise Unrecordable("it runs no convolution")
    program = _compile(title, tracer, guards)
    return program if level == scope.level() else partial(_at_level, level, program)
