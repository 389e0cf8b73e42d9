"""The convolutions of an ONNX model."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from operator import add

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from solvers.commands.layers import total_padding
from solvers.ops.conv import Conv
from tuner.workloads.onnx_shapes import Shapes, ShapeWalk, Tensor, Tensors, declared
from tuner.workloads.workload import Reading, Workload

# Each operator's inputs that hold the weights and the bias.
_OPERATORS = {"Conv": (1, 2), "ConvTranspose": (1, 2), "ConvInteger": (1, None), "QLinearConv": (3, 8)}
_TYPES = onnx.TensorProto
_DTYPES: dict[int, str] = {
    _TYPES.FLOAT: "fp32", _TYPES.FLOAT16: "fp16", _TYPES.BFLOAT16: "bf16",
    _TYPES.INT8: "int8", _TYPES.UINT8: "int8", _TYPES.FLOAT8E4M3FN: "fp8",
}  # fmt: skip
_SUBGRAPH_NOTE = "a layer in a branch or a loop counts once, with its first sizes"
_UINT8_NOTE = "uint8 is taken as int8"


def read_model(workload: Workload, name: str, data: bytes, batch: int | None, shapes: Shapes) -> Tensors:
    """Returns the model's tensors."""
    try:
        model = onnx.load_model_from_string(data)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
    except (DecodeError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"not a readable ONNX model: {error}") from None
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = {value.name: value.type for value in model.graph.input if value.name not in stored}
    tensors, symbols, used_batch = _sized_inputs(inputs, batch, shapes)
    if batch and not used_batch:
        workload.add(name, [], ["the model or --shape fixes the batch, so --batch changes nothing"])
    unsized: Counter[str] = Counter()  # the layers that each tensor of unknown size holds up
    walk = ShapeWalk(model, symbols, shapes)
    for number, (node, graph) in enumerate(walk.nodes(model.graph, tensors), 1):
        place = f"{name}: node {node.name or number!r:.100}"
        try:
            if node.op_type in _OPERATORS and node.domain in ("", "ai.onnx"):
                x, w = (_input(node, index, tensors) for index in (0, _OPERATORS[node.op_type][0]))
                if lost_at := next((given.lost_at for given in (x, w) if given.shape is None), None):
                    unsized[lost_at] += 1
                    continue
                workload.take(place, _quantised(_read_node(node, x, w, tensors), node, graph, tensors))
                workload.add(place, [], [] if graph is model.graph else [_SUBGRAPH_NOTE])
            elif re.search("(?i)conv(?!ert)", operator := _operator_name(node)):
                raise ValueError(f"the operator {node.domain or 'ai.onnx'}.{operator} is not supported")
        except ValueError as error:
            workload.reject(place, error)
        except TypeError:  # protobuf gives bytes for a name that is not UTF-8
            workload.reject(place, "the node is damaged")
    for lost_at, count in unsized.items():
        workload.reject(name, f"{count} layer(s) {_size_advice(lost_at, tensors[lost_at])}")
    return tensors


def _size_advice(name: str, tensor: Tensor) -> str:
    source = f"the result of a {tensor.operator} node" if tensor.operator else "an input"
    sizes = "x".join(str(size) if isinstance(size, int) else "N" for size in tensor.sizes or ()) or "SIZES"
    cause = f" ({tensor.error:.300})" if tensor.error else ""
    option = shlex.quote(f"{name}={sizes}")
    return f"depend on the unknown size of {name!r}, {source}{cause}: give it with --shape {option}"


def _operator_name(node: onnx.NodeProto) -> str:
    """PyTorch's fallback node, ATen, names its operator in an attribute."""
    named = (attribute.s.decode() for attribute in node.attribute if attribute.name == "operator")
    return ".".join([node.op_type, *named])


def _sized_inputs(
    inputs: Mapping[str, onnx.TypeProto], batch: int | None, shapes: Shapes
) -> tuple[Tensors, dict[str, int], bool]:
    """The inputs under --shape and --batch, the values of their symbols, and whether --batch was needed."""
    tensors, symbols, used_batch = {}, dict[str, int](), False
    for name in sorted(inputs, key=lambda name: name not in shapes):  # a shape may settle others' symbols
        tensor = own = declared(inputs[name], symbols)
        if name in shapes:
            tensor = own.sized(name, shapes[name])
        elif own.sizes and isinstance(own.sizes[0], str):
            if not batch:
                raise ValueError(f"the input {name!r} is {list(own.sizes)}: size it with --batch or --shape")
            tensor, used_batch = replace(own, sizes=(batch, *own.sizes[1:])), True
        for symbol, size in zip(own.sizes or (), tensor.sizes or (), strict=False):
            if isinstance(symbol, str) and symbol != "?" and isinstance(size, int):
                symbols[symbol] = size
        tensors[name] = replace(tensor, lost_at=name if tensor.shape is None else "")
    return tensors, symbols, used_batch


def _input(node: onnx.NodeProto, index: int, tensors: Tensors) -> Tensor:
    return tensors.get("".join(node.input[index : index + 1]), Tensor())


def _quantised(problem: Conv, node: onnx.NodeProto, graph: onnx.GraphProto, tensors: Tensors) -> Reading:
    """The 8-bit problem that a node stands for, alone or between DequantizeLinear and QuantizeLinear."""
    if problem.is_quantised:
        notes = [_UINT8_NOTE] * (_input(node, 0, tensors).element_type == _TYPES.UINT8)
        scaled = node.op_type == "QLinearConv"
        return Reading([replace(problem, scale=True, out_dtype="int8") if scaled else problem], notes)
    stored = [kind for index in (0, 1) if (kind := _input(node, index, tensors).dequantised_from)]
    dtypes = set(map(_DTYPES.get, stored))
    if len(stored) < 2 or dtypes not in ({"int8"}, {"fp8"}) or problem.direction != "fwd":
        note = "a quantised layer stays in floating point unless it is a Conv with x and w both int8 or fp8"
        return Reading([problem], [note] * bool(stored))
    dtype, activation, user = _DTYPES[stored[0]], None, _only_user(node, graph)
    if user and user.op_type == "Relu":
        activation, user = "relu", _only_user(user, graph)
    quantised = replace(problem, dtype=dtype, scale=True, out_dtype=problem.dtype)
    if user and user.op_type == "QuantizeLinear":
        quantised = replace(quantised, out_dtype=dtype, activation=activation)
    return Reading([quantised], [_UINT8_NOTE] * (_TYPES.UINT8 in stored))


def _only_user(node: onnx.NodeProto, graph: onnx.GraphProto) -> onnx.NodeProto | None:
    """The node that takes this one's result, if nothing else needs it."""
    result = "".join(node.output[:1])
    users = [user for user in graph.node if result in user.input]
    return users[0] if len(users) == 1 and all(output.name != result for output in graph.output) else None


def _read_node(node: onnx.NodeProto, data: Tensor, weights: Tensor, tensors: Tensors) -> Conv:
    """ONNX's inference has checked the attributes, and given the output's size."""
    if len(data.shape or ()) < 3 or len(weights.shape or ()) < 3:
        raise ValueError(f"x and w need at least three axes, but are {data.shape} and {weights.shape}")
    (n, channels, *x), (outer, inner, *taps) = data.shape or (), weights.shape or ()
    element_type, bias_index = data.element_type, _OPERATORS[node.op_type][1]
    if element_type not in _DTYPES:
        raise ValueError(f"the type {_TYPES.DataType.Name(element_type)} is not supported")
    result = tensors.get("".join(node.output[:1]), Tensor())
    if result.error or not result.shape or min(result.shape) < 1:
        raise ValueError(result.error or "the filter is larger than the padded input")
    rank, transposed, y = len(x), node.op_type == "ConvTranspose", list(result.shape[2:])
    given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    groups, mode = given.get("group", 1), given.get("auto_pad") or b"NOTSET"
    if channels != (outer if transposed else inner * groups):
        raise ValueError(f"weights of {[outer, inner, *taps]} do not fit an input of {[n, channels, *x]}")
    if mode not in (b"NOTSET", b"VALID", b"SAME_UPPER", b"SAME_LOWER"):
        raise ValueError(f"auto_pad {mode!r:.40} is not known")
    stride, dilation = (given.get(name, [1] * rank) for name in ("strides", "dilations"))
    pad = given.get("pads", [0] * rank)[:rank]
    x, y = (y, x) if transposed else (x, y)
    if mode.startswith(b"SAME") or "output_shape" in given:
        extras = given.get("output_padding", [0] * rank)
        totals = map(add, map(total_padding, x, y, taps, stride, dilation), extras)
        pad = [(max(total, 0) + (mode != b"SAME_UPPER")) // 2 for total in totals]
    return Conv(
        direction="bwd-data" if transposed else "fwd",
        dtype=_DTYPES[element_type],
        n=n,
        c=inner * groups,
        k=outer,
        groups=groups,
        input=tuple(x),
        output=tuple(y),
        filter=tuple(taps),
        pad=tuple(pad),
        stride=tuple(stride),
        dilation=tuple(dilation),
        bias=bias_index is not None and any(node.input[bias_index : bias_index + 1]),
    )
