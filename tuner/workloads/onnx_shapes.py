"""Follows types and sizes through an ONNX graph, one node at a time.

ONNX infers a node's outputs, but stops at sizes that the graph computes, as exporters write them for Pad,
Slice, Split and Expand. So its reference evaluator works out each small tensor whose inputs are known.
"""

import contextlib
import graphlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

MOST_EVALUATED_ELEMENTS = 1024
ONNX_RUNTIME = "com.microsoft"
# ONNX Runtime's quantiser and optimiser write operators of their own. Each is shaped like a standard
# one on some of its inputs, and has the type of the first of those.
_SHAPED_LIKE = {
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), ("Add", slice(0, 4, 3))),
    **dict.fromkeys(
        ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "Gelu", "BiasGelu", "FastGelu", "QuickGelu"),
        ("Identity", slice(1)),
    ),
    "QLinearAveragePool": ("AveragePool", slice(1)),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", slice(1)),
    "QLinearConcat": ("Concat", slice(2, None, 3)),
    "FusedConv": ("Conv", slice(2)),
    # ONNX has no inference for these two of its own.
    **dict.fromkeys(("GroupNormalization", "MeanVarianceNormalization"), ("Identity", slice(1))),
}
_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")

Size = int | str  # an open size is its symbol


@dataclass(frozen=True)
class Tensor:
    element_type: int = onnx.TensorProto.UNDEFINED
    sizes: tuple[Size, ...] | None = None
    value: np.ndarray | None = None
    producer: onnx.NodeProto | None = None

    @property
    def shape(self) -> tuple[int, ...] | None:
        """None unless every size is known."""
        known = tuple(size for size in self.sizes or () if isinstance(size, int))
        return known if known == self.sizes else None

    @property
    def is_small(self) -> bool:
        return self.shape is not None and math.prod(self.shape) <= MOST_EVALUATED_ELEMENTS

    def holding(self, value: ArrayLike) -> "Tensor":
        dtype = helper.tensor_dtype_to_np_dtype(self.element_type)
        return replace(self, value=np.asarray(value, dtype).reshape(self.shape))


Tensors = dict[str, Tensor]


def declared(kind: onnx.TypeProto, symbols: Mapping[str, int]) -> Tensor:
    """Some exporters mark an open size with -1."""
    tensor = kind.tensor_type
    sizes = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else symbols.get(dim.dim_param, dim.dim_param or "?")
        for dim in tensor.shape.dim
    )
    return Tensor(tensor.elem_type, sizes if tensor.HasField("shape") else None)


class ShapeWalk:
    """`symbols` gives values to the open sizes that the model names."""

    def __init__(self, model: onnx.ModelProto, symbols: Mapping[str, int]) -> None:
        versions = {each.domain.removeprefix("ai.onnx"): each.version for each in model.opset_import}
        self._opset, self._symbols = versions.get("", onnx.defs.onnx_opset_version()), symbols
        self._sequences: dict[str, onnx.TypeProto] = {}  # the types of values that are not tensors

    def nodes(
        self, graph: onnx.GraphProto, tensors: Tensors
    ) -> Iterator[tuple[onnx.NodeProto, onnx.GraphProto]]:
        """Every node that can run, with its graph. `tensors` starts as the inputs, and gains each result."""
        hints = {each.name: declared(each.type, self._symbols) for each in (*graph.value_info, *graph.output)}
        for stored in graph.initializer:
            tensors[stored.name] = tensor = Tensor(stored.data_type, tuple(stored.dims))
            if tensor.is_small and stored.data_location != stored.EXTERNAL:
                with contextlib.suppress(ValueError, TypeError, KeyError):
                    tensors[stored.name] = replace(tensor, value=numpy_helper.to_array(stored))
        for node in _in_order(graph.node):
            yield node, graph
            inputs = [tensors.get(name, Tensor()) for name in node.input]
            results = []
            for body in _bodies(node, inputs):
                for value, passed in zip(
                    body.input, _passed_to_body(node, inputs, len(body.input)), strict=True
                ):
                    tensors[value.name] = _filled(passed, declared(value.type, self._symbols))
                yield from self.nodes(body, tensors)
                results.append([tensors.get(value.name, Tensor()) for value in body.output])
            outputs = _from_bodies(node, inputs, results) if results else self._outputs(node, inputs)
            for place, name in enumerate(node.output):
                output = outputs[place] if place < len(outputs) else Tensor()
                if name:
                    tensors[name] = replace(_filled(output, hints.get(name, Tensor())), producer=node)

    def _outputs(self, node: onnx.NodeProto, inputs: list[Tensor]) -> list[Tensor]:
        """Nothing, for a node that is unknown or broken. The convolutions that depend on it are reported."""
        try:
            if node.domain in ("", ONNX_RUNTIME) and node.op_type in _SHAPED_LIKE:
                return self._like_standard(node, inputs)
            if node.domain in ("", "ai.onnx") or node.op_type in _QUANTISERS:
                return self._evaluated(node, inputs, self._inferred(node, inputs))
        except Exception:  # ONNX's errors have no common base
            pass
        return []

    def _like_standard(self, node: onnx.NodeProto, inputs: list[Tensor]) -> list[Tensor]:
        operator, used = _SHAPED_LIKE[node.op_type]
        if any(each.name == "channels_last" and each.i for each in node.attribute):
            return []
        standard = helper.make_node(operator, node.input[used], node.output[:1])
        known = onnx.defs.get_schema(operator, self._opset).attributes
        standard.attribute.extend(each for each in node.attribute if each.name in known)
        (output,) = self._inferred(
            standard, [Tensor(onnx.TensorProto.FLOAT, each.sizes) for each in inputs[used]]
        )
        return [replace(output, element_type=inputs[used][0].element_type)]

    def _inferred(self, node: onnx.NodeProto, inputs: list[Tensor]) -> list[Tensor]:
        named = {name: tensor for name, tensor in zip(node.input, inputs, strict=True) if name}
        types = {
            name: self._sequences.get(name)
            or helper.make_tensor_type_proto(
                each.element_type,
                each.sizes and [size if isinstance(size, int) else None for size in each.sizes],
            )
            for name, each in named.items()
        }
        values = {
            name: numpy_helper.from_array(each.value)
            for name, each in named.items()
            if each.value is not None
        }
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        # Some operators gained their inference later, and quantisers use types before the opset has them.
        if not schema.has_type_and_shape_inference_function or node.op_type in _QUANTISERS:
            schema = onnx.defs.get_schema(node.op_type)
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, values)
        self._sequences.update({name: kind for name, kind in found.items() if kind.HasField("sequence_type")})
        return [declared(found[name], {}) if name in found else Tensor() for name in node.output]

    def _evaluated(self, node: onnx.NodeProto, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        if node.op_type in ("Shape", "Size") and (shape := inputs[0].shape) is not None:
            inputs = [Tensor(value=np.broadcast_to(np.int8(0), shape))]  # it takes no memory
        values = {name: each.value for name, each in zip(node.input, inputs, strict=True) if name}
        is_known = all(value is not None for value in values.values()) and "Random" not in node.op_type
        if is_known and all(each.is_small for each in outputs):
            with contextlib.suppress(Exception), np.errstate(all="ignore"):
                untyped = helper.make_empty_tensor_value_info
                taken, given = list(map(untyped, values)), list(map(untyped, node.output))
                graph = helper.make_graph([node], "node", taken, given)
                results = ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, values)
                return [each.holding(result) for each, result in zip(outputs, results, strict=True)]
        return outputs


def _in_order(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
    """Runtimes take nodes in any order, and ONNX Runtime's fp16 converter puts its first casts last."""
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    needs = {
        place: [makers[name] for name in _taken(node) if name in makers] for place, node in enumerate(nodes)
    }
    if any(maker > place for place in needs for maker in needs[place]):
        with contextlib.suppress(graphlib.CycleError):
            return [nodes[place] for place in graphlib.TopologicalSorter(needs).static_order()]
    return nodes


def _taken(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _taken(inner)


def _filled(tensor: Tensor, hint: Tensor) -> Tensor:
    """What the model declares only fills the gaps in what was inferred."""
    sizes = hint.sizes if tensor.sizes is None else tensor.sizes
    if sizes and hint.sizes and len(sizes) == len(hint.sizes):
        sizes = tuple(a if isinstance(a, int) else b for a, b in zip(sizes, hint.sizes, strict=True))
    return Tensor(tensor.element_type or hint.element_type, sizes, tensor.value)


def _bodies(node: onnx.NodeProto, inputs: list[Tensor]) -> list[onnx.GraphProto]:
    """A branch that cannot be taken is left out."""
    bodies = {each.name: each.g for each in node.attribute if each.HasField("g")}
    if node.op_type == "If" and inputs and inputs[0].value is not None:
        bodies.pop("else_branch" if inputs[0].value.any() else "then_branch", None)
    return list(bodies.values())


def _scanned_count(node: onnx.NodeProto) -> int:
    return next((each.i for each in node.attribute if each.name == "num_scan_inputs"), 0)


def _passed_to_body(node: onnx.NodeProto, inputs: list[Tensor], count: int) -> list[Tensor]:
    """What a loop's body gets in its first round."""
    passed = [Tensor(each.element_type, each.sizes) for each in inputs]
    if node.op_type == "Scan":
        axes = next((each.ints for each in node.attribute if each.name == "scan_input_axes"), ())
        scanned = range(len(passed))[-_scanned_count(node) :]
        for place, axis in zip(scanned, axes or [0] * len(scanned), strict=False):
            if sizes := passed[place].sizes:
                axis %= len(sizes)
                passed[place] = replace(passed[place], sizes=sizes[:axis] + sizes[axis + 1 :])
    return passed if node.op_type in ("Loop", "Scan") and len(passed) == count else [Tensor()] * count


def _from_bodies(node: onnx.NodeProto, inputs: list[Tensor], results: list[list[Tensor]]) -> list[Tensor]:
    """A size is known where both branches agree on it, or a round of the loop keeps it."""
    if node.op_type == "Loop":  # after the count and the condition come the values that are carried round
        results = [inputs[2:], results[0][1:]]
    elif node.op_type == "Scan":
        results = [inputs[: -_scanned_count(node)], results[0]]
    elif node.op_type != "If":
        return []
    return results[0] if len(results) == 1 else list(map(_common, zip(*results, strict=False)))


def _common(tensors: Sequence[Tensor]) -> Tensor:
    one, other = tensors[0].sizes, tensors[-1].sizes
    if one is None or other is None or len(one) != len(other):
        return Tensor(tensors[0].element_type)
    return Tensor(
        tensors[0].element_type, tuple(a if a == b else "?" for a, b in zip(one, other, strict=True))
    )
