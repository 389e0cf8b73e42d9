"""Which functions are PyTorch's own tensor operations, and what ATen's schemas say that they do."""

import functools
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

_C: Any = torch._C
_OWNERS = (_C._VariableFunctions, _C.TensorBase, _C._nn, _C._linalg, _C._special, _C._fft)
_PYTHON_OWNERS = ("torch._tensor", "torch.functional")
# Recording their bodies would read sizes that they only check, and tie the program to one input shape.
WHOLE_FUNCTIONALS = (
    *("batch_norm", "instance_norm", "group_norm", "normalize"),
    *("interpolate", "adaptive_avg_pool2d", "adaptive_avg_pool3d"),
)
# With the argument that makes them move it.
NORMS_WITH_STATE = {"batch_norm": "training", "instance_norm": "use_input_stats"}

_ARITHMETIC = {
    **{name: name for name in ("add", "sub", "mul", "pow", "matmul")},
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
}
# Python's operators, and the ATen operators that behave like them.
SPECIAL_METHODS = {
    **{f"__{name}__": aten for name, aten in _ARITHMETIC.items()},
    **{f"__r{name}__": "rsub" for name in _ARITHMETIC},
    **{"__radd__": "add", "__rmul__": "mul"},  # the order makes no difference
    **{f"__i{name}__": f"{aten}_" for name, aten in _ARITHMETIC.items() if name != "matmul"},
    **{f"__{name}__": name for name in ("neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")},
    **{"__invert__": "bitwise_not", "__getitem__": "alias", "__setitem__": "index_put_"},
}
CASTS = ("to", "float", "half", "bfloat16", "double", "long", "int", "bool", "type", "type_as")
# The schemas of these are missing, or leave out that the result may be the argument itself.
_MAY_RETURN_ARGUMENT = (
    *CASTS[1:],
    *("sum_to_size", "einsum"),  # where the axes that they sum have a size of one
)
# Whether these return the argument itself may depend on its sizes and strides.
SOMETIMES_IDLE = ("contiguous", "to", *_MAY_RETURN_ARGUMENT)
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")

_CONVOLUTION = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0}
CONVOLUTIONS = {
    **{f"conv{axes}d": _CONVOLUTION | {"dilation": 1, "groups": 1} for axes in (1, 2, 3)},
    **{
        f"conv_transpose{axes}d": _CONVOLUTION | {"output_padding": 0, "groups": 1, "dilation": 1}
        for axes in (1, 2, 3)
    },
    "convolution": _CONVOLUTION | {"dilation": 1, "transposed": False, "output_padding": 0, "groups": 1},
}
_NORM = dict.fromkeys(("input", "weight", "bias", "running_mean", "running_var"))
# The operators whose arguments are looked at, with their defaults.
PARAMETERS: dict[str, dict[str, Any]] = {
    **CONVOLUTIONS,
    **{name: dict.fromkeys(("input", "p", "train")) for name in _DROPOUTS},
    **{name: dict.fromkeys(("input", "other")) for name in ("add", "sub", "mul", "div")},
    **{name: {"input": None} for name in ("relu", "relu6", "silu", "hardswish")},
    "batch_norm": _NORM | dict.fromkeys(("training", "momentum", "eps", "cudnn_enabled")),
    "instance_norm": _NORM | dict.fromkeys(("use_input_stats", "momentum", "eps", "cudnn_enabled")),
    "group_norm": dict.fromkeys(("input", "num_groups", "weight", "bias"))
    | {"eps": 1e-5, "cudnn_enabled": 1},
    "normalize": dict.fromkeys(("input", "p", "dim", "eps", "out")),
    "interpolate": dict.fromkeys(
        ("input", "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias")
    ),
    **{name: {"tensors": None, "dim": 0} for name in ("cat", "concat", "concatenate")},
    "gelu": {"input": None, "approximate": "none"},
    "hardtanh": {"input": None, "min_val": -1, "max_val": 1},
    "leaky_relu": {"input": None, "negative_slope": 0.01},
    "pad": {"input": None, "pad": None, "mode": "constant", "value": None},
    "constant_pad_nd": {"input": None, "pad": None, "value": 0},
    "scaled_dot_product_attention": dict.fromkeys(
        ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
    ),
}


@dataclass(frozen=True)
class Operator:
    name: str  # ATen's, without the mark of the in-place form
    in_place: bool
    may_alias: bool  # the result may share memory with an argument
    is_known: bool  # to change nothing but its first argument's values, and the random number generator
    tags: frozenset[torch.Tag] = frozenset()  # of any overload


def is_tensor_operation(function: Any) -> bool:
    """A wrapper that someone has put in an operation's place is not one, whatever it calls itself."""
    name = getattr(function, "__name__", "")
    if type(function) is torch._ops.OpOverload:  # as an exported module calls them
        return function.namespace == "aten"
    if type(function) is types.FunctionType:
        owner = function.__globals__.get("__name__")
        if owner == "torch.nn.functional":
            return name in WHOLE_FUNCTIONALS
        return owner in _PYTHON_OWNERS and operator_named(name) is not None
    return any(getattr(owner, name, None) is function for owner in _OWNERS)


@functools.cache
def operator_named(name: str) -> Operator | None:
    name = name.partition(".")[0]  # Inductor's graphs call overloads, such as `add.Tensor`
    if name in (*_MAY_RETURN_ARGUMENT, "interpolate", "normalize"):
        return Operator(name, False, name in _MAY_RETURN_ARGUMENT, True)
    name = SPECIAL_METHODS.get(name, name)
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return None
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    schemas = [overload._schema for overload in overloads]
    tags = {tag for overload in overloads for tag in overload.tags}
    written = {
        index
        for schema in schemas
        if schema.arguments and isinstance(schema.arguments[0].type, torch.TensorType)
        for index, argument in enumerate(schema.arguments)
        if argument.is_write and not argument.kwarg_only
    }
    may_alias = torch.Tag.maybe_aliasing_or_mutating in tags or any(
        result.alias_info and not result.alias_info.is_write
        for schema in schemas
        for result in schema.returns
    )
    is_known = (
        written <= {0}
        and torch.Tag.inplace_view not in tags
        and (name == "_weight_norm" or not name.startswith("_"))
        and not ("batch_norm" in name or "fake_quant" in name)
        and name not in ("instance_norm", "backward", "requires_grad_", "record_stream")
    )
    may_alias &= "_norm" not in name
    return Operator(name.removesuffix("_"), bool(written), may_alias, is_known, frozenset(tags))


def by_name(name: str, arguments: tuple[Any, ...], named: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of an operator in `PARAMETERS`. Empty if the call has others, such as `alpha`."""
    parameters = PARAMETERS.get(name, {})
    if len(arguments) > len(parameters) or not named.keys() <= parameters.keys():
        return {}
    return {**parameters, **dict(zip(parameters, arguments, strict=False)), **named}


def call_of(node: fx.Node) -> tuple[str, dict[str, Any]]:
    """The operator's name and its arguments, or nothing unless it is a usual call of one in `PARAMETERS`."""
    operator = operator_named(getattr(node.target, "__name__", ""))
    given = by_name(operator.name, node.args, node.kwargs) if operator else {}
    return operator.name if operator and given else "", given


def _is_off(switch: Any) -> bool:
    return switch is None or (type(switch) in (bool, int, float) and not switch)


def is_idle_dropout(operator: Operator, given: dict[str, Any]) -> bool:
    return operator.name in _DROPOUTS and bool(given) and (_is_off(given["train"]) or _is_off(given["p"]))


def is_random(operator: Operator, given: dict[str, Any]) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags and not _is_off(given.get("dropout_p", 1))


def moved_statistics(operator: Operator, given: dict[str, Any]) -> list[Any]:
    if operator.name not in NORMS_WITH_STATE or _is_off(given[NORMS_WITH_STATE[operator.name]]):
        return []
    return [given[name] for name in ("running_mean", "running_var") if given[name] is not None]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def takes_sizes_from_values(operator: Operator, arguments: tuple[Any, ...], named: Mapping[str, Any]) -> bool:
    """As `x[mask]` does, or `torch.arange(end)` where `end` is a tensor."""
    is_method = operator.name == "alias" or hasattr(Tensor, operator.name)
    others = tensors_in((arguments[is_method:], named))
    if operator.name in ("repeat_interleave", "tensor_split", "where"):
        return len(arguments) + len(named) == 1 or (operator.name != "where" and bool(others))
    if operator.name == "alias":
        return any(index.dtype in (torch.bool, torch.uint8) for index in others)
    has_number = any(t.dim() == 0 or (t.numel() == 1 and not t.is_floating_point()) for t in others)
    return torch.Tag.dynamic_output_shape in operator.tags or (
        has_number and torch.Tag.pointwise not in operator.tags
    )
