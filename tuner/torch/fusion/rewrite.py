"""Puts a fused call in the place of each chain in a recorded graph."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from tuner.torch import scope
from tuner.torch.fused import Convolution
from tuner.torch.fused_norm import Norm
from tuner.torch.fusion import aliasing, layouts, padding, patterns, upsampling
from tuner.torch.fusion.graph import add_call, as_target, value_of
from tuner.torch.fusion.operators import CONVOLUTIONS, call_of
from tuner.torch.fusion.patterns import Chain

_LAYERS = (*CONVOLUTIONS, "batch_norm", "instance_norm", "group_norm", "normalize")


def has_layers(graph: fx.Graph) -> bool:
    return any(call_of(node)[0] in _LAYERS for node in graph.nodes)


def _why_no_more(chain: Chain) -> str:
    users = list(chain.nodes[-1].users)
    if "activation" in chain.options:
        return ""
    if len(users) != 1:
        return "the value is used more than once" if users else "the value is not used"
    if (name := getattr(users[0].target, "__name__", "result").strip("_")) == "result":
        return "the module returns the value"
    return f"{name} follows" if patterns.next_node(chain) else "an operand changes in between"


def _surveyed(call: Any, module: Any, remark: str, *tensors: Tensor) -> Tensor:
    """The survey hears of the fused call, and not of the operations that then compute its result."""
    with scope.thread.listener.inside(module, remark):
        if type(call) is Norm:
            return call.surveyed(tensors)
        call.by_convtune(tensors)
    with scope.paused():
        return call.by_pytorch(tensors)


def _as_scale(values: Tensor, divides: bool) -> Tensor:
    scale = values.reshape(-1).float()
    return scale.reciprocal() if divides else scale


def _filled(w: Tensor, transposed_groups: int, number: float) -> Tensor:
    channels = w.shape[1] * transposed_groups or w.shape[0]
    return w.new_full((channels,), number, dtype=torch.float32)


def _as_bias(values: Tensor, subtracts: bool, bias: Tensor | None) -> Tensor:
    shift = -values.reshape(-1) if subtracts else values.reshape(-1)
    return shift if bias is None else bias + shift


def _convolution(chain: Chain) -> Convolution:
    operands, options, dtype = chain.operands, chain.options, value_of(chain.head).dtype
    add = partial(add_call, chain.head.graph)
    for name in ("x", "w", "bias"):  # as autocast has done
        if name in operands and value_of(operands[name]).dtype is not dtype:
            cast = add(Tensor.to, operands[name], dtype, name=layouts.FUSED)
            operands[name] = patterns.like(cast, operands[name], value_of(operands[name]).to(dtype))
    if "scale" in operands:
        operands["scale"] = add(_as_scale, operands["scale"], options.pop("divides"))
    if number := options.pop("number", None):
        geometry = options["geometry"]
        operands["scale"] = add(_filled, operands["w"], geometry.transposed * geometry.groups, number)
        if "bias" in operands:
            operands["bias"] = add(torch.mul, operands["bias"], number)
    if "shift" in operands:
        operands["bias"] = add(
            _as_bias, operands.pop("shift"), options.pop("subtracts"), operands.get("bias")
        )
    return Convolution(tuple(operands), **options)


def _dtype_needed(chain: Chain) -> torch.dtype:
    """Autocast runs a group norm in fp32, and then casts its result back for each convolution."""
    last, dtype = chain.nodes[-1], value_of(chain.operands["x"]).dtype
    is_cast_back = all(
        call_of(user)[0] in CONVOLUTIONS
        and call_of(user)[1]["input"] is last
        and value_of(user).dtype is dtype
        for user in last.users
    )
    return dtype if is_cast_back and "residual" not in chain.operands else value_of(last).dtype


def _may_differ_in_layout(chain: Chain, x: Tensor, y: Tensor) -> bool:
    """The kernel's result is channels last if x is. PyTorch's is not so for all kinds and ranks."""
    kind, is_cpu = chain.options["kind"], chain.head.meta["device"].type == "cpu"
    kept = torch.empty_like(x, memory_format=torch._prims_common.suggest_memory_format(x))
    is_always_first = x.dim() not in (4, 5) or kind == "instance" or (kind == "group" and not is_cpu)
    if x.stride(1) == 1 and (is_always_first or (kept.is_contiguous() and not x.is_contiguous())):
        return True
    return layouts.axis_order(y) != layouts.axis_order(kept)


def _is_converted(chain: Chain) -> bool:
    """Whether PyTorch would first give a norm's x another type or layout."""
    x, result = value_of(chain.operands["x"]), value_of(chain.head)
    return x.dtype is not result.dtype or layouts.axis_order(x) != layouts.axis_order(result)


def _needs_copy(chain: Chain, name: str) -> bool:
    """Whether the operand may change before our backward pass reads it, where PyTorch's reads a copy."""
    kind, operand = chain.options["kind"], chain.operands[name]
    if name == "weight":
        is_cast = kind == "group" and value_of(operand).dtype.itemsize < chain.options["dtype"].itemsize
        return is_cast or kind == "instance"
    # A second derivative needs the bias's place in autograd's graph, which a write would move.
    is_read = name == "bias" or (name == "x" and _is_converted(chain))
    return is_read and aliasing.may_change(chain.head, operand)


def _norm(chain: Chain) -> Norm:
    operands, last = chain.operands, chain.nodes[-1]
    for name in ("weight", "bias") if chain.options["kind"] == "pixel" else ():
        if name in operands:
            operands[name] = add_call(last.graph, Tensor.flatten, operands[name])
    x, value = value_of(operands["x"]), value_of(last).to(_dtype_needed(chain))
    last.meta.update(val=value, is_reordered=_may_differ_in_layout(chain, x, value))
    for name, node in operands.items():
        if chain.head.meta["needs_gradient"] and _needs_copy(chain, name):
            operands[name] = patterns.like(add_call(last.graph, torch.clone, node), node, value_of(node))
    gradients = tuple(name for name, node in operands.items() if node.meta.get("needs_gradient"))
    return Norm(tuple(operands), out_dtype=value.dtype, needs_gradients=gradients, **chain.options)


def _restrides(chain: Chain) -> bool:
    """Whether one of PyTorch's steps would do as `restrided` does. One that broadcasts or casts does not."""
    is_cpu = chain.head.meta["device"].type == "cpu"
    norms = {"batch_norm": is_cpu, "group_norm": not is_cpu, "instance_norm": True}
    norms["normalize"] = value_of(chain.head).shape[1] == 1

    def restrides(node: fx.Node) -> bool:
        name = call_of(node)[0]
        is_elementwise = (
            name in patterns.ACTIVATIONS or chain.operands.get("residual") in node.all_input_nodes
        )
        return norms.get(name, is_elementwise and node > chain.head and not node.meta["writes"])

    return any(map(restrides, chain.nodes))


def _write_call(chain: Chain, is_surveyed: bool) -> fx.Node:
    chain.options["restrides"] = _restrides(chain)
    call: Any = _convolution(chain) if "geometry" in chain.options else _norm(chain)
    is_reordered = any(node.meta.get("is_reordered") for node in chain.nodes)
    chain.nodes[-1].meta.update(is_reordered=is_reordered, is_convolution=type(call) is Convolution)
    if is_surveyed:
        call = partial(_surveyed, call, chain.head.meta["module"](), _why_no_more(chain))
    return add_call(chain.head.graph, call.__call__, *chain.operands.values(), name=layouts.FUSED)


def _saves_nothing(chain: Chain) -> bool:
    """A norm by itself is served under the dispatcher, for less of the host's time."""
    is_norm = chain.options.get("kind") in ("batch", "group", "instance")
    return is_norm and len(chain.nodes) == 1 and not _is_converted(chain)


def _drop_identities(graph: fx.Graph) -> None:
    """Those that no chain has taken. A sum saves nothing for its gradient, so its result may be passed on."""
    for node in list(graph.nodes):
        source = node.args[0] if patterns.is_identity(node) and node.args else None
        if not isinstance(source, fx.Node) or call_of(source)[0] != "add" or source.meta["writes"]:
            continue
        if len(source.users) == 1 and value_of(source).dtype is value_of(node).dtype:
            source.meta["memory"] |= node.meta["memory"]
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _is_count(node: fx.Node) -> bool:
    """It adds one to an integer buffer that nothing else in the graph uses."""
    if call_of(node)[0] != "add" or not node.meta["writes"] or node.users or node.args[1:] != (1,):
        return False
    (counter,) = node.all_input_nodes
    is_buffer = counter.op == "placeholder" and None not in counter.meta["memory"]
    return is_buffer and len(counter.users) == 1 and value_of(counter).dtype is torch.int64


def collect_counters(graph: fx.Graph, counters: fx.Node) -> bool:
    """Each batch norm in training adds one to its `num_batches_tracked`. It lists that here instead."""
    counts = list(filter(_is_count, graph.nodes))
    for node in counts if len(counts) > 1 else ():
        node.target, node.args, node.kwargs = as_target(list.append, "count"), (counters, node.args[0]), {}
    return len(counts) > 1


def fuse(graph: fx.Graph, is_surveyed: bool) -> None:
    upsampling.fold(graph, partial(add_call, graph), lambda chain: not aliasing.is_disturbed(chain.nodes))
    padding.join(graph)
    for chain in patterns.chains(graph, patterns.PATTERNS):
        if not _saves_nothing(chain):
            patterns.replace(chain, partial(_write_call, chain, is_surveyed))
    _drop_identities(graph)
    layouts.choose(graph)
