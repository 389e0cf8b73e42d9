"""The convolutions of an ONNX model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from solvers.commands.layers import same_padding
from solvers.problem import Problem
from solvers.reading import Reading
from tuner.workloads.onnx_shapes import ShapeWalk, Tensor, Tensors, declared
from tuner.workloads.workload import Workload

# Each operator's inputs that hold the weights and the bias.
_OPERATORS = {"Conv": (1, 2), "ConvTranspose": (1, 2), "ConvInteger": (1, None), "QLinearConv": (3, 8)}
_TYPES = onnx.TensorProto
_DTYPES: dict[int, str] = {
    _TYPES.FLOAT: "fp32", _TYPES.FLOAT16: "fp16", _TYPES.BFLOAT16: "bf16",
    _TYPES.INT8: "int8", _TYPES.UINT8: "int8", _TYPES.FLOAT8E4M3FN: "fp8",
}  # fmt: skip
_KEEP_VALUES = ("Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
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
                workload.add(place, *_quantised(_read_node(node, tensors), node, graph, tensors))
                if graph is not model.graph:
                    workload.add(
                        place, [], ["a layer in a branch or a loop counts once, with its first sizes"]
                    )
            elif re.search("(?i)conv(?!ert)", operator := _operator_name(node)):
                raise ValueError(f"the operator {node.domain or 'ai.onnx'}.{operator} is not supported")
        except ValueError as error:
            workload.reject(place, error)
        except TypeError:  # protobuf gives bytes for a name that is not UTF-8
            workload.reject(place, "the node is damaged")
    return list(inputs)


def _operator_name(node: onnx.NodeProto) -> str:
    """PyTorch's fallback node, ATen, names its operator in an attribute."""
    named = (each.s.decode(errors="replace") for each in node.attribute if each.name == "operator")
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
            if len(own) != len(sizes) or any(
                isinstance(a, int) and a != b for a, b in zip(own, sizes, strict=True)
            ):
                raise ValueError(
                    f"--shape gives {name!r} the sizes {list(sizes)}, but the model has {list(own)}"
                )
        elif sizes and isinstance(sizes[0], str):
            if not batch:
                raise ValueError(
                    f"the input {name!r} is {list(sizes)}: give its sizes with --batch or --shape"
                )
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
    name, origin = "".join(node.input[index : index + 1]), tensor
    for _ in tensors:  # back to where the sizes were lost. A broken graph may run in a circle
        inputs = (tensors.get(each, Tensor()) for each in getattr(origin.producer, "input", ()) if each)
        if not (earlier := next((each for each in inputs if each.shape is None), None)):
            break
        origin = earlier
    producer = origin.producer
    advice = f"it depends on a {producer.op_type} node" if producer else "give the input's with --shape"
    raise ValueError(f"the shape of {name!r:.100} is {list(tensor.sizes or ()) or 'unknown'}: {advice}")


def _quantised(problem: Problem, node: onnx.NodeProto, graph: onnx.GraphProto, tensors: Tensors) -> Reading:
    """The 8-bit problem that a node stands for, alone or between DequantizeLinear and QuantizeLinear."""
    if problem.is_quantised:
        notes = [_UINT8_NOTE] * (_input(node, 0, tensors).element_type == _TYPES.UINT8)
        scaled = node.op_type == "QLinearConv"
        return Reading([replace(problem, scale=True, out_dtype="int8") if scaled else problem], notes)
    dequantisers = filter(None, (_dequantiser(_input(node, index, tensors), tensors) for index in (0, 1)))
    stored = [_input(each, 0, tensors).element_type for each in dequantisers]
    dtypes = {_DTYPES.get(each) for each in stored}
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


def _dequantiser(tensor: Tensor, tensors: Tensors) -> onnx.NodeProto | None:
    """The DequantizeLinear node whose values a tensor holds."""
    for _ in tensors:
        if not tensor.producer or tensor.producer.op_type not in _KEEP_VALUES:
            break
        tensor = _input(tensor.producer, 0, tensors)
    return tensor.producer if tensor.producer and tensor.producer.op_type == "DequantizeLinear" else None


def _only_user(node: onnx.NodeProto, graph: onnx.GraphProto) -> onnx.NodeProto | None:
    """The node that takes this one's result, if nothing else needs it."""
    result = "".join(node.output[:1])
    users = [each for each in graph.node if result in each.input]
    return users[0] if len(users) == 1 and all(each.name != result for each in graph.output) else None


def _read_node(node: onnx.NodeProto, tensors: Tensors) -> Problem:
    weights_index, bias_index = _OPERATORS[node.op_type]
    element_type, (n, channels, *sizes) = _operand(node, 0, tensors)
    _, (outer, inner, *taps) = _operand(node, weights_index, tensors)
    if element_type not in _DTYPES:
        raise ValueError(f"the type {_TYPES.DataType.Name(element_type)} is not supported")
    rank, transposed = len(sizes), node.op_type == "ConvTranspose"
    given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    groups = given.get("group", 1)
    if (
        not isinstance(groups, int)
        or len(taps) != rank
        or channels != (outer if transposed else inner * groups)
    ):
        raise ValueError(f"weights of {[outer, inner, *taps]} do not fit an input of {[n, channels, *sizes]}")
    stride, dilation = _integers(given, "strides", rank, 1), _integers(given, "dilations", rank, 1)
    spans = [d * (f - 1) + 1 for f, d in zip(taps, dilation, strict=True)]
    pad, produced = (_transposed_geometry if transposed else _geometry)(given, sizes, spans, stride)
    if min(produced) < 1:
        raise ValueError(f"the output would have the size {produced}")
    return Problem(
        direction="bwd-data" if transposed else "fwd",
        dtype=_DTYPES[element_type],
        n=n,
        c=inner * groups,
        k=outer,
        groups=groups,
        input=tuple(produced if transposed else sizes),
        output=tuple(sizes if transposed else produced),
        filter=tuple(taps),
        pad=tuple(pad),
        stride=tuple(stride),
        dilation=tuple(dilation),
        bias=bias_index is not None and any(node.input[bias_index : bias_index + 1]),
    )


def _integers(given: dict[str, Any], name: str, count: int, least: int) -> list[int]:
    """An attribute, whose default is also its least value."""
    values = given.get(name, [least] * count)
    if (
        not isinstance(values, list)
        or len(values) != count
        or not all(type(x) is int and x >= least for x in values)
    ):
        raise ValueError(f"{name} must be {count} integers of at least {least}, not {values!r:.100}")
    return values


def _auto_pad(given: dict[str, Any]) -> bytes:
    mode = given.get("auto_pad") or b"NOTSET"
    if mode not in (b"NOTSET", b"VALID", b"SAME_UPPER", b"SAME_LOWER"):
        raise ValueError(f"auto_pad {mode!r:.40} is not known")
    return mode


def _explicit_padding(given: dict[str, Any], rank: int) -> tuple[list[int], list[int]]:
    """The padding before each axis, and that of both ends together."""
    pads = _integers({} if _auto_pad(given) == b"VALID" else given, "pads", 2 * rank, 0)
    return pads[:rank], [before + after for before, after in zip(pads[:rank], pads[rank:], strict=True)]


def _split_padding(given: dict[str, Any], totals: list[int]) -> list[int]:
    return [total // 2 if _auto_pad(given) == b"SAME_UPPER" else total - total // 2 for total in totals]


def _geometry(
    given: dict[str, Any], sizes: list[int], spans: list[int], stride: list[int]
) -> tuple[list[int], list[int]]:
    """The padding before each axis, and the output's size."""
    before, totals = _explicit_padding(given, len(sizes))
    if _auto_pad(given).startswith(b"SAME"):
        totals = list(map(same_padding, sizes, spans, stride))
        before = _split_padding(given, totals)
    axes = zip(sizes, totals, spans, stride, strict=True)
    return before, [(size + total - span) // s + 1 for size, total, span, s in axes]


def _transposed_geometry(
    given: dict[str, Any], sizes: list[int], spans: list[int], stride: list[int]
) -> tuple[list[int], list[int]]:
    rank = len(sizes)
    axes = zip(sizes, stride, spans, _integers(given, "output_padding", rank, 0), strict=True)
    unpadded = [s * (size - 1) + span + extra for size, s, span, extra in axes]
    before, totals = _explicit_padding(given, rank)
    if "output_shape" in given:
        wanted = _integers(given, "output_shape", rank, 1)
    elif _auto_pad(given).startswith(b"SAME"):
        wanted = [min(size * s, most) for size, s, most in zip(sizes, stride, unpadded, strict=True)]
    else:
        return before, [size - total for size, total in zip(unpadded, totals, strict=True)]
    totals = [max(most - size, 0) for most, size in zip(unpadded, wanted, strict=True)]
    return _split_padding(given, totals), wanted
