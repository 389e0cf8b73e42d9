"""PyTorch's batch and group norm operators, and fused norms, as calls.

An instance norm arrives as a batch norm of one image. Either side may run the forward pass and the other
the backward, so the saved statistics are PyTorch's in meaning, shape and type.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvers.dtypes import short_name
from solvers.ops.norm import Norm
from tuner.runtime.call import Arrays, Call, Dense
from tuner.runtime.layout import Operand, suggests_channels_last
from tuner.runtime.libraries import describe as describe_arrays
from tuner.torch.convolutions import switches
from tuner.torch.direct import restrided_call
from tuner.torch.kernels import Operator, Part, unsupported

_RESULTS = {"fwd": ("y", "mean", "inverse_deviation"), "bwd": ("dx", "dweight", "dbias")}
_PARAMETERS = ("weight", "bias", "running_mean", "running_variance")


class NormOptions(NamedTuple):
    """What a norm's tensors do not say. `Norm` explains them."""

    direction: str
    kind: str
    epsilon: float
    groups: int = 1  # or 0 for one to each channel
    training: bool = True
    activation: str | None = None
    negative_slope: float = 0.01
    gain: float = 1.0
    parameter_gradients: bool = False
    statistics_dtype: str = "fp32"
    out_dtype: str | None = None


def _is_channels_last(x: Operand) -> bool:
    layout = x.certain_layout
    return len(x.shape) > 3 and suggests_channels_last(x.shape, x.strides_bytes) if layout is None else layout


def describe(options: NormOptions, arrays: Arrays) -> Call:
    """Results are laid out as x is. Raises ValueError or TypeError for what PyTorch should run or refuse."""
    library, given = describe_arrays({"x": arrays["x"], **arrays}, {"x": "x"})
    x, fields = given["x"], options._asdict()
    if len(x.shape) < 2 or 0 in x.shape:
        raise ValueError(f"x must be (N, C, *spatial) and not empty, but is {x.shape}")
    scalars = {name: float(fields.pop(name)) for name in ("epsilon", "negative_slope", "gain")}
    channels_last, fields["groups"] = _is_channels_last(x), options.groups or x.shape[1]
    like_x = {name: given[name] for name in given.keys() & {"x", "y", "dy", "residual"}}
    copied = {
        name for name, operand in given.items() if not operand.is_dense(channels_last and name in like_x)
    }
    problem = Norm(
        **fields,
        dtype=x.dtype,
        channels_last=channels_last,
        n=x.shape[0],
        c=x.shape[1],
        pixels=math.prod(x.shape[2:]),
        weight="weight" in given,
        bias="bias" in given,
        running="running_mean" in given or "running_variance" in given,
        residual="residual" in given or "y" in given,
        shift="shift" in given,
        parameter_dtype=next((given[name].dtype for name in _PARAMETERS if name in given), "fp32"),
        alignment_bytes=min([like_x[name].alignment_bytes for name in like_x.keys() - copied], default=16),
    )
    if problem.training and problem.kind != "pixel" and problem.count == 1:
        raise ValueError("the norm has one value to each mean")  # which PyTorch mostly refuses

    def dense(name: str) -> Dense:
        shape = problem.shape(name)
        if name in ("mean", "inverse_deviation") and options.kind == "group":
            shape = problem.n, problem.groups
        is_like_x = len(shape) == 3
        shape += (1,) * (len(x.shape) - 2) if name == "shift" else ()
        return Dense(
            x.shape if is_like_x else shape, channels_last and is_like_x, problem.operand_dtype(name)
        )

    operands = {}
    for name in (*problem.inputs, *problem.updated):
        operand, (shape, _, dtype) = given.get(name), dense(name)
        if not operand or (operand.shape, operand.dtype, operand.ordinal) != (shape, dtype, x.ordinal):
            raise ValueError(f"the norm's {name} is not a {dtype} tensor of shape {shape} on {x.place}")
        if name in copied and name in problem.updated:
            raise ValueError(f"the norm's {name} is not contiguous")
        operands[name] = operand
    results = {name: dense(name) for name in problem.results}
    copies = {name: dense(name) for name in copied & operands.keys()}
    return Call(problem, library, operands, results, copies, scalars, is_deterministic=switches()[1])


def _describe_operator(options: NormOptions, empty: dict[str, Dense], arrays: Arrays) -> Call:
    """`empty` has the results that this operator returns with no elements."""
    call, x = describe(options, arrays), arrays["x"]
    has_pytorchs_strides = "x" not in call.copied and (
        x.is_contiguous() or (x.dim() in (4, 5) and not (x.is_cuda and options.kind == "group"))
    )
    if not has_pytorchs_strides:
        raise ValueError("the norm's x has unusual strides")
    if options.direction == "fwd" and x.is_cuda == (options.kind == "group"):
        call = restrided_call(call)
    return replace(call, results={**call.results, **empty})


def _part(
    options: NormOptions, arguments: Sequence[str], results: Sequence[str], **empty: Dense
) -> list[Any]:
    return [Part(partial(_describe_operator, options, empty), arguments, results)]


def _backward_part(options: NormOptions, arguments: Sequence[str], weight: Any, wanted: Any) -> list[Any]:
    """Where only the parameters need a gradient, PyTorch's kernel is spared the pass that writes dx."""
    if not wanted[0] or (weight is None and any(wanted[1:])):
        return [unsupported("the norm needs no gradient of x, or has a bias and no weight")]
    results = [name if is_wanted else "" for name, is_wanted in zip(_RESULTS["bwd"], wanted, strict=True)]
    return _part(options._replace(parameter_gradients=any(wanted[1:])), arguments, results)


def _statistics_dtype(kind: str, x: Tensor, *parameters: Tensor | None) -> str:
    """A GPU's batch norm saves fp32, and its group norm x's type. The CPU follows the parameters."""
    if x.is_cuda:
        return "fp32" if kind == "batch" else short_name(x.dtype)
    return short_name(next((tensor for tensor in parameters if tensor is not None), x).dtype)


_BATCH_ARGUMENTS = ("x", *_PARAMETERS)
_SAVED = ("running_mean", "running_variance", "mean", "inverse_deviation")


def _batch_parts(is_cudnns: bool, x: Tensor, *others: Any) -> list[Any]:
    *parameters, training, _momentum, epsilon = others
    dtype = _statistics_dtype("batch", x, *parameters)
    options = NormOptions("fwd", "batch", epsilon, training=training, statistics_dtype=dtype)
    results: tuple[str, ...] = _RESULTS["fwd"]
    empty = {}
    if not training and (is_cudnns or x.is_cpu):
        results = ("y", "no_mean", "no_deviation")
        empty = dict.fromkeys(results[1:], Dense((0,), False, dtype))
    if is_cudnns:
        # cuDNN's backward pass could not follow our forward pass if it wanted something in its reserve.
        if training and torch._C._get_cudnn_batch_norm_reserve_space_size(x, training):  # type: ignore[attr-defined]
            return [unsupported("cuDNN's batch norm needs its reserve")]
        results, empty = (*results, "reserve"), empty | {"reserve": Dense((0,), False, "uint8")}
    return _part(options, _BATCH_ARGUMENTS, results, **empty)


def _batch_backward_parts(dy: Tensor, x: Tensor, weight: Any, *others: Any) -> list[Any]:
    *_, mean, _, training, epsilon, wanted = others
    dtype = short_name(mean.dtype) if training and mean is not None else "fp32"
    options = NormOptions("bwd", "batch", epsilon, training=training, statistics_dtype=dtype)
    if not training and x.is_cuda and not x.is_contiguous():
        return [unsupported("PyTorch gives an eval-mode norm's gradient another layout than x")]
    return _backward_part(options, ("dy", "x", "weight", *_SAVED), weight, wanted)


def _cudnn_backward_parts(x: Tensor, dy: Tensor, weight: Tensor, *others: Any) -> list[Any]:
    options = NormOptions("bwd", "batch", epsilon=others[-2])
    return _backward_part(options, ("x", "dy", "weight", *_SAVED), weight, [True] * 3)


def _is_group_norm_of(x: Tensor, weight: Any, n: int, c: int, pixels: int) -> bool:
    """On a GPU, PyTorch refuses parameters of another type than x's."""
    is_mixed = x.is_cuda and weight is not None and weight.dtype != x.dtype
    return x.shape[:2] == (n, c) and x.numel() == n * c * pixels and not is_mixed


def _group_parts(x: Tensor, weight: Any, bias: Any, *others: Any) -> list[Any]:
    *sizes, groups, epsilon = others
    if not _is_group_norm_of(x, bias if weight is None else weight, *sizes):
        return [unsupported("the group norm's sizes or types do not agree")]
    dtype = _statistics_dtype("group", x, weight, bias)
    options = NormOptions("fwd", "group", epsilon, groups, statistics_dtype=dtype)
    return _part(options, ("x", "weight", "bias"), _RESULTS["fwd"])


def _group_backward_parts(dy: Tensor, x: Tensor, mean: Tensor, _: Tensor, weight: Any, *others: Any) -> Any:
    *sizes, groups, wanted = others
    if not _is_group_norm_of(x, weight, *sizes):
        return [unsupported("the group norm's sizes or types do not agree")]
    options = NormOptions("bwd", "group", 0.0, groups, statistics_dtype=short_name(mean.dtype))
    return _backward_part(options, ("dy", "x", "mean", "inverse_deviation", "weight"), weight, wanted)


def _operator(
    name: str, parts: Any, mangled_arguments: str, x: int = 0, momentum: int | None = None
) -> Operator:
    symbol = f"_ZN2at{{namespace}}{len(name)}{name}ERKNS_6Tensor{mangled_arguments}"
    return Operator(name, parts, symbol, x=x, w=x, momentum=momentum)


_OPTIONAL, _MASK = "RKSt8optionalIS1_ES7_", "St5arrayIbLm3EE"
OPERATORS = (
    _operator("native_batch_norm", partial(_batch_parts, False), f"E{_OPTIONAL}S7_S7_bdd", momentum=6),
    _operator("cudnn_batch_norm", partial(_batch_parts, True), f"ES3_{_OPTIONAL}S7_bdd", momentum=6),
    _operator("native_group_norm", _group_parts, f"E{_OPTIONAL}lllld"),
    _operator("native_batch_norm_backward", _batch_backward_parts, f"ES3_{_OPTIONAL}S7_S7_S7_bd{_MASK}", x=1),
    _operator("cudnn_batch_norm_backward", _cudnn_backward_parts, f"ES3_S3_{_OPTIONAL}S7_S7_dS3_"),
    _operator(
        "native_group_norm_backward", _group_backward_parts, f"ES3_S3_S3_RKSt8optionalIS1_Ellll{_MASK}", x=1
    ),
)
