"""The convolutions of an ONNX model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import add

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from solvers.commands.layers import total_padding
from solvers.ops.conv import Conv
from tuner.workloads.onnx_shapes import ShapeWalk, Tensor, Tensors, declared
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


def read_model(
    workload: Workload, name: str, data: bytes, batch: int | None, shapes: Mapping[str, Sequence[int]]
) -> list[str]:
    """Returns the names of the model's inputs."""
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
    for number, (node, graph) in enumerate(ShapeWalk(model, symbols).nodes(model.graph, tensors), 1):
        place = f"{name}: node {node.name or number!r:.100}"
        try:
            if node.op_type in _OPERATORS and node.domain in ("", "ai.onnx"):
                workload.take(place, _quantised(_read_node(node, tensors), node, graph, tensors))
                workload.add(place, [], [] if graph is model.graph else [_SUBGRAPH_NOTE])
            elif re.search("(?i)conv(?!ert)", operator := _operator_name(node)):
                raise ValueError(f"the operator {node.domain or 'ai.onnx'}.{operator} is not supported")
        except ValueError as error:
            workload.reject(place, error)
        except TypeError:  # protobuf gives bytes for a name that is not UTF-8
            workload.reject(place, "the node is damaged")
    return list(inputs)


def _operator_name(node: onnx.NodeProto) -> str:
    """PyTorch's fallback node, ATen, names its operator in an attribute."""
    named = (attribute.s.decode() for attribute in node.attribute if attribute.name == "operator")
    return ".".join([node.op_type, *named])


def _sized_inputs(
    inputs: Mapping[str, onnx.TypeProto], batch: int | None, shapes: Mapping[str, Sequence[int]]
) -> tuple[Tensors, dict[str, int], bool]:
    """The inputs under --shape and --batch, the values of their symbols, and whether --batch was needed."""
    tensors, symbols, used_batch = {}, dict[str, int](), False
    for name in sorted(inputs, key=lambda name: name not in shapes):  # a shape may settle others' symbols
        tensor = declared(inputs[name], symbols)
        sizes: Sequence[int | str] | None = tensor.sizes
        if name in shapes:
            sizes = shapes[name]
            own = sizes if tensor.sizes is None else tensor.sizes
            differ = (isinstance(a, int) and a != b for a, b in zip(own, sizes, strict=True))
            if len(own) != len(sizes) or any(differ):
                raise ValueError(f"--shape gives {name!r} {list(sizes)}, but the model has {list(own)}")
        elif sizes and isinstance(sizes[0], str):
            if not batch:
                raise ValueError(f"the input {name!r} is {list(sizes)}: size it with --batch or --shape")
            sizes, used_batch = (batch, *sizes[1:]), True
        for symbol, size in zip(tensor.sizes or (), sizes or (), strict=False):
            if isinstance(symbol, str) and symbol != "?" and isinstance(size, int):
                symbols[symbol] = size
        tensors[name] = replace(tensor, sizes=None if sizes is None else tuple(sizes))
    return tensors, symbols, used_batch


def _input(node: onnx.NodeProto, index: int, tensors: Tensors) -> Tensor:
    return tensors.get("".join(node.input[index : index + 1]), Tensor())


def _operand(node: onnx.NodeProto, index: int, tensors: Tensors) -> tuple[int, tuple[int, ...]]:
    tensor = _input(node, index, tensors)
    if tensor.shape and len(tensor.shape) >= 3:
        return tensor.element_type, tensor.shape
    name, producer = "".join(node.input[index : index + 1]), tensor.lost_at
    advice = f"it depends on a {producer.op_type} node" if producer else "give the input's with --shape"
    raise ValueError(f"the shape of {name!r:.100} is {list(tensor.sizes or ()) or 'unknown'}: {advice}")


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


def _read_node(node: onnx.NodeProto, tensors: Tensors) -> Conv:
    """ONNX's inference has checked the attributes, and given the output's size."""
    weights_index, bias_index = _OPERATORS[node.op_type]
    element_type, (n, channels, *x) = _operand(node, 0, tensors)
    _, (outer, inner, *taps) = _operand(node, weights_index, tensors)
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
