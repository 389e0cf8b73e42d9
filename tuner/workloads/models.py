"""The convolutions of an ONNX model."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from solvers.commands.layers import same_padding
from solvers.problem import Problem
from solvers.reading import Reading
from tuner.workloads.workload import Workload

# Each operator's inputs that hold the weights and the bias.
_OPERATORS = {"Conv": (1, 2), "ConvTranspose": (1, 2), "ConvInteger": (1, None), "QLinearConv": (3, 8)}
_TYPES = onnx.TensorProto
_DTYPES: dict[int, str] = {
    _TYPES.FLOAT: "fp32", _TYPES.FLOAT16: "fp16", _TYPES.BFLOAT16: "bf16",
    _TYPES.INT8: "int8", _TYPES.UINT8: "int8",
}  # fmt: skip

# A tensor's element type, and its sizes. An open size is its symbol.
_Tensors = dict[str, tuple[int, list[int | str]]]


def read_model(workload: Workload, path: Path, batch: int | None) -> None:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        if not _close_batch(model.graph, batch) and batch:
            workload.add(str(path), [], ["the model's batch is fixed, so --batch changes nothing"])
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (
        DecodeError,
        RuntimeError,
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
    ) as error:
        raise ValueError(f"not a readable ONNX model: {error}") from None
    for number, (node, tensors) in enumerate(_nodes(model.graph, {}), 1):
        place = f"{path}: node {node.name or number!r:.100}"
        try:
            if node.op_type in _OPERATORS and node.domain in ("", "ai.onnx"):
                workload.add(place, *_read_node(node, tensors))
            elif "Conv" in node.op_type.replace("Convert", ""):
                raise ValueError(f"the operator {node.domain or 'ai.onnx'}.{node.op_type} is not supported")
        except ValueError as error:
            workload.reject(place, error)


def _close_batch(graph: onnx.GraphProto, batch: int | None) -> bool:
    """Give every input whose first size is open the batch. False if there is none."""
    shapes = [value.type.tensor_type.shape.dim for value in graph.input]
    open_sizes = [dims[0] for dims in shapes if dims and dims[0].dim_value < 1]
    if open_sizes and not batch:
        raise ValueError("the model leaves its batch open: choose one with --batch")
    symbols = {dim.dim_param for dim in open_sizes} - {""}
    values = itertools.chain(graph.input, graph.value_info, graph.output)
    dims = [dim for value in values for dim in value.type.tensor_type.shape.dim]
    for dim in [*open_sizes, *(dim for dim in dims if dim.dim_param in symbols)]:
        dim.dim_value = batch or 0
    for dim in dims:
        if dim.dim_value < 0:  # some exporters' mark for an open size, which would contradict the batch
            dim.Clear()
    return bool(open_sizes)


def _nodes(graph: onnx.GraphProto, outer: _Tensors) -> Iterator[tuple[onnx.NodeProto, _Tensors]]:
    """Every node, also inside branches and loops, with the tensors that it can see."""
    tensors = dict(outer)
    for value in itertools.chain(graph.input, graph.value_info, graph.output):
        kind = value.type.tensor_type
        tensors[value.name] = (
            kind.elem_type,
            [dim.dim_value or dim.dim_param or "?" for dim in kind.shape.dim],
        )
    for tensor in graph.initializer:
        tensors[tensor.name] = tensor.data_type, list(tensor.dims)
    for node in graph.node:
        yield node, tensors
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g, tensors)


def _operand(node: onnx.NodeProto, index: int, tensors: _Tensors) -> tuple[int, list[int]]:
    name = "".join(node.input[index : index + 1])
    element_type, sizes = tensors.get(name, (0, []))
    known = [size for size in sizes if isinstance(size, int)]
    if len(known) != len(sizes) or len(sizes) < 3:
        raise ValueError(f"the shape of {name!r:.100} is {sizes or 'unknown'}: export with fixed sizes")
    return element_type, known


def _read_node(node: onnx.NodeProto, tensors: _Tensors) -> Reading:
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
    problem = Problem(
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
    return Reading([problem], ["uint8 is taken as int8"] if element_type == _TYPES.UINT8 else [])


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
