"""Follows types and sizes through an ONNX graph, one node at a time.

ONNX infers a node's outputs, but stops at sizes that the graph computes, as exporters write them for Pad,
Slice, Split and Expand. So its reference evaluator works out each small tensor whose inputs are known.
"""

import contextlib
import graphlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.shape_inference import infer_node_outputs

MAX_EVALUATED_ELEMENTS = 1024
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
_KEEP_VALUES = ("Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")

Size = int | str  # an open size is its symbol


@dataclass(frozen=True)
class Tensor:
    element_type: int = onnx.TensorProto.UNDEFINED
    sizes: tuple[Size, ...] | None = None
    value: np.ndarray | None = None
    dequantised_from: int = onnx.TensorProto.UNDEFINED  # the type that its values were stored in
    lost_at: str = ""  # the first tensor of unknown size that it depends on
    operator: str = ""  # of the node that gives it
    error: str = ""  # why its node's inference failed

    @property
    def shape(self) -> tuple[int, ...] | None:
        """None unless every size is known."""
        known = tuple(size for size in self.sizes or () if isinstance(size, int))
        return known if known == self.sizes else None

    @property
    def is_small(self) -> bool:
        return self.shape is not None and math.prod(self.shape) <= MAX_EVALUATED_ELEMENTS

    def sized(self, name: str, shape: Sequence[int]) -> "Tensor":
        """With the sizes that --shape gives it."""
        own = shape if self.sizes is None else self.sizes
        differ = (isinstance(a, int) and a != b for a, b in zip(own, shape, strict=True))
        if len(own) != len(shape) or any(differ):
            raise ValueError(f"--shape gives {name!r} {list(shape)}, but the model has {list(own)}")
        return replace(self, sizes=tuple(shape))

    def holding(self, value: ArrayLike) -> "Tensor":
        dtype = helper.tensor_dtype_to_np_dtype(self.element_type)
        return replace(self, value=np.asarray(value, dtype).reshape(self.shape))


Tensors = dict[str, Tensor]
Shapes = Mapping[str, Sequence[int]]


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
    """`symbols` gives values to the open sizes that the model names, and `shapes` to tensors' sizes."""

    def __init__(self, model: onnx.ModelProto, symbols: Mapping[str, int], shapes: Shapes) -> None:
        versions = {opset.domain.removeprefix("ai.onnx"): opset.version for opset in model.opset_import}
        self._opset, self._symbols = versions.get("", onnx.defs.onnx_opset_version()), symbols
        self._shapes = shapes
        self._sequences: dict[str, onnx.TypeProto] = {}  # the types of values that are not tensors

    def nodes(
        self, graph: onnx.GraphProto, tensors: Tensors
    ) -> Iterator[tuple[onnx.NodeProto, onnx.GraphProto]]:
        """Every node that can run, with its graph. `tensors` starts as the inputs, and gains each result."""
        hints = {info.name: declared(info.type, self._symbols) for info in (*graph.value_info, *graph.output)}
        for stored in graph.initializer:
            tensors[stored.name] = tensor = Tensor(stored.data_type, tuple(stored.dims))
            if tensor.is_small and stored.data_location != stored.EXTERNAL:
                with contextlib.suppress(ValueError, TypeError, KeyError):
                    tensors[stored.name] = replace(tensor, value=numpy_helper.to_array(stored))
        for node in _in_order(graph.node):
            inputs = [tensors.get(name, Tensor()) for name in node.input]
            results = []
            for body in _bodies(node, inputs):
                passed = [replace(given, value=None) for given in inputs] if node.op_type == "Loop" else []
                for value, given in zip(body.input, chain(passed, repeat(Tensor())), strict=False):
                    tensor = _filled(given, declared(value.type, self._symbols))
                    tensors[value.name] = self._result(value.name, tensor, node, [])
                yield from self.nodes(body, tensors)
                results.append([tensors.get(value.name, Tensor()) for value in body.output])
            outputs = _from_bodies(node, inputs, results) if results else self._outputs(node, inputs)
            for name, output in zip(node.output, chain(outputs, repeat(Tensor())), strict=False):
                if name:
                    tensors[name] = self._result(
                        name, _filled(output, hints.get(name, Tensor())), node, inputs
                    )
            yield node, graph

    def _result(self, name: str, tensor: Tensor, node: onnx.NodeProto, inputs: list[Tensor]) -> Tensor:
        """Adds what --shape gives, and where the tensor comes from."""
        first = inputs[0] if inputs else Tensor()
        if name in self._shapes:  # an unknown operator is taken to keep its input's type
            tensor = _filled(tensor.sized(name, self._shapes[name]), Tensor(first.element_type))
        stored = first.dequantised_from if node.op_type in _KEEP_VALUES else 0
        if node.op_type == "DequantizeLinear":
            stored = first.element_type
        lost_at = next((given.lost_at for given in inputs if given.lost_at), "")
        if tensor.shape is None:
            lost_at = lost_at or name
        elif tensor.value is not None or tensor.element_type != onnx.TensorProto.INT64:  # it holds no sizes
            lost_at = ""
        return replace(tensor, dequantised_from=stored, lost_at=lost_at, operator=node.op_type)

    def _outputs(self, node: onnx.NodeProto, inputs: list[Tensor]) -> list[Tensor]:
        """No sizes, for a node that is unknown or broken. The layers that depend on it are reported."""
        try:
            if node.domain in ("", ONNX_RUNTIME) and node.op_type in _SHAPED_LIKE:
                return self._like_standard(node, inputs)
            if node.domain in ("", "ai.onnx") or node.op_type in ("QuantizeLinear", "DequantizeLinear"):
                return self._evaluated(node, inputs, self._inferred(node, inputs))
        except Exception as error:  # ONNX's errors have no common base
            return [Tensor(error=str(error).strip())]
        return []

    def _like_standard(self, node: onnx.NodeProto, inputs: list[Tensor]) -> list[Tensor]:
        operator, used = _SHAPED_LIKE[node.op_type]
        if any(attribute.name == "channels_last" and attribute.i for attribute in node.attribute):
            return []
        standard = helper.make_node(operator, node.input[used], node.output[:1])
        known = onnx.defs.get_schema(operator, self._opset).attributes
        standard.attribute.extend(attribute for attribute in node.attribute if attribute.name in known)
        as_floats = [Tensor(onnx.TensorProto.FLOAT, given.sizes) for given in inputs[used]]
        return [replace(self._inferred(standard, as_floats)[0], element_type=inputs[used][0].element_type)]

    def _inferred(self, node: onnx.NodeProto, inputs: list[Tensor]) -> list[Tensor]:
        named = {name: tensor for name, tensor in zip(node.input, inputs, strict=True) if name}
        types = {name: helper.make_tensor_type_proto(x.element_type, x.sizes) for name, x in named.items()}
        types |= {name: self._sequences[name] for name in named if name in self._sequences}
        known = {name: tensor.value for name, tensor in named.items() if tensor.value is not None}
        values = {name: numpy_helper.from_array(value) for name, value in known.items()}
        own, newest = onnx.defs.get_schema(node.op_type, self._opset), onnx.defs.get_schema(node.op_type)
        schema = own if own.has_type_and_shape_inference_function else newest  # some gained it later
        try:
            found = infer_node_outputs(schema, node, types, values)
        except onnx.checker.ValidationError:  # exporters use types before the opset has them
            found = infer_node_outputs(newest, node, types, values)
        self._sequences.update({name: kind for name, kind in found.items() if kind.HasField("sequence_type")})
        return [declared(found[name], {}) if name in found else Tensor() for name in node.output]

    def _evaluated(self, node: onnx.NodeProto, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        if node.op_type in ("Shape", "Size") and (shape := inputs[0].shape) is not None:
            inputs = [Tensor(value=np.broadcast_to(np.int8(0), shape))]  # it takes no memory
        values = {name: given.value for name, given in zip(node.input, inputs, strict=True) if name}
        is_known = all(value is not None for value in values.values()) and "Random" not in node.op_type
        if is_known and all(output.is_small for output in outputs):
            with contextlib.suppress(Exception), np.errstate(all="ignore"):
                untyped = helper.make_empty_tensor_value_info
                taken, given = list(map(untyped, values)), list(map(untyped, node.output))
                graph = helper.make_graph([node], "node", taken, given)
                results = ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, values)
                return [output.holding(result) for output, result in zip(outputs, results, strict=True)]
        return outputs


def _in_order(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
    """Runtimes take nodes in any order, and ONNX Runtime's fp16 converter puts its first casts last."""
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    needs = dict(enumerate([makers[name] for name in _taken(node) if name in makers] for node in nodes))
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
    return replace(tensor, element_type=tensor.element_type or hint.element_type, sizes=sizes)


def _bodies(node: onnx.NodeProto, inputs: list[Tensor]) -> list[onnx.GraphProto]:
    """A branch that cannot be taken is left out."""
    bodies = {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}
    if node.op_type == "If" and inputs and inputs[0].value is not None:
        bodies.pop("else_branch" if inputs[0].value.any() else "then_branch", None)
    return list(bodies.values())


def _from_bodies(node: onnx.NodeProto, inputs: list[Tensor], results: list[list[Tensor]]) -> list[Tensor]:
    """A result is sized if both branches agree on it, or a round of the loop keeps its sizes."""
    if node.op_type == "Loop":  # after the count and the condition come the values that are carried round
        results = [inputs[2:], results[0][1:]]
    elif node.op_type != "If":
        return []
    if len(results) == 1:
        return results[0]
    pairs = zip(*results, strict=False)
    return [Tensor(one.element_type, one.sizes if one.sizes == other.sizes else None) for one, other in pairs]
