"""Checks a convolution's arguments, and turns them into a problem."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from solvers.buffers import OPTIONAL_OPERANDS, RESULTS, SCALARS
from solvers.dtypes import DTYPES, TYPES, short_name
from solvers.norm import NORM_BUFFERS, with_norm
from solvers.ops.conv import Conv
from solvers.problem import FULL_ALIGNMENT_BYTES, whole_number
from tuner.runtime.call import Arrays, Call, Dense
from tuner.runtime.layout import Operand, choose_channels_last
from tuner.runtime.libraries import describe

_LARGEST_FLOAT32 = 3.4e38


@dataclass(frozen=True, eq=False)
class Function:
    """One of the four public functions. A call's arrays go by the names of their buffers, or "out"."""

    direction: str
    names: Mapping[str, str]  # of the two arrays that it needs: the buffer, and the caller's name for it
    shape_name: str | None = None  # the argument that gives the result's shape


FORWARD = Function("fwd", {"x": "x", "w": "w"})
BACKWARD_DATA = Function("bwd-data", {"y": "dy", "w": "w"}, "x_shape")
BACKWARD_WEIGHTS = Function("bwd-weights", {"x": "x", "y": "dy"}, "w_shape")
TRANSPOSE = Function("bwd-data", {"y": "x", "w": "w"})


class Options(NamedTuple):
    """The other arguments, unchecked."""

    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    tf32: Any
    deterministic: Any
    activation: Any = None
    out_dtype: Any = None
    negative_slope: Any = SCALARS["negative_slope"]
    epsilon: Any = SCALARS["epsilon"]
    result_shape: Any = None
    output_padding: Any = 0
    padding_after: Any = None  # where it differs from `padding`
    late_residual: bool = False
    gain: float = 1.0  # on the sum with the residual, where no activation follows


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list)) or getattr(value, "ndim", 0) == 1


def _per_axis(name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    if not _is_sequence(value):
        return (whole_number(name, value, least),) * rank
    if len(value) not in (1, rank):
        raise ValueError(
            f"{name} must be an integer or one for each of the {rank} spatial axes, not {value!r}"
        )
    return tuple([whole_number(name, entry, least) for entry in value]) * (rank // len(value))


def _check_first(function: Function, first: Operand) -> None:
    if first.dtype not in DTYPES:
        raise TypeError(f"{first.name} has dtype {first.dtype}: convtune runs {', '.join(DTYPES)}")
    if TYPES[first.dtype].is_quantised and function is not FORWARD:
        raise TypeError(f"{first.name} has dtype {first.dtype}, and {first.dtype} is forward only")


def _scalar(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {value!r:.80}")
    if not abs(float(value)) <= _LARGEST_FLOAT32:
        raise ValueError(f"{name} must be finite in fp32, not {value!r:.80}")
    return float(value)


def _given_shapes(
    function: Function, operands: Mapping[str, Operand], result_shape: Any
) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Those of x, w and y whose shapes the caller gave, with the arguments' names."""
    shapes = {buffer: (name, operands[buffer].shape) for buffer, name in function.names.items()}
    first = next(iter(operands.values()))
    if name := function.shape_name:
        if not _is_sequence(result_shape):
            raise TypeError(f"{name} must be a sequence of sizes, not {result_shape!r:.80}")
        shapes[name[0]] = (name, tuple(whole_number(name, size, 0) for size in result_shape))
    if not 3 <= len(first.shape) <= 5:
        raise ValueError(f"{first.name} must be (N, C, *spatial) with 1 to 3 spatial axes, not {first.shape}")
    for buffer, (name, shape) in shapes.items():
        if len(shape) != len(first.shape):
            raise ValueError(f"{name} {shape} must have as many axes as {first.name} {first.shape}")
        if 0 in shape[buffer != "w" :]:
            raise ValueError(f"{name} {shape} is empty, and only the batch may be")
    return shapes


def _padding(options: Options, spans: Sequence[int], stride: Sequence[int]) -> tuple[list[int], list[int]]:
    """The padding before each axis, and at its two ends together."""
    padding = options.padding
    if not isinstance(padding, str):
        ends = padding, padding if options.padding_after is None else options.padding_after
        if _is_sequence(padding) and not {int}.issuperset(map(type, padding)):
            pairs = [entry if _is_sequence(entry) else (entry, entry) for entry in padding]
            if any(len(pair) != 2 for pair in pairs):
                raise ValueError(f"padding must give an axis one integer or a pair, not {padding!r}")
            ends = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        before = _per_axis("padding", ends[0], len(spans), 0)
        after = before if ends[1] is ends[0] else _per_axis("padding", ends[1], len(spans), 0)
        return list(before), [sum(pair) for pair in zip(before, after, strict=True)]
    if padding not in ("same", "valid"):
        raise ValueError(f'padding must be "same", "valid" or integers, not {padding!r}')
    if padding == "same" and max(stride) > 1:
        raise ValueError(f'padding="same" needs a stride of 1, not {tuple(stride)}')
    totals = [span - 1 if padding == "same" else 0 for span in spans]
    return [total // 2 for total in totals], totals


def _geometry(
    function: Function, shapes: dict[str, tuple[str, tuple[int, ...]]], options: Options
) -> tuple[dict[str, Any], dict[str, tuple[int, ...]]]:
    """The problem's sizes, and the shapes of x, w and y."""
    w_name, w_shape = shapes["w"]
    k, group_channels, *taps = w_shape
    groups = whole_number("groups", options.groups, 1)
    stride = _per_axis("stride", options.stride, len(taps), 1)
    dilation = _per_axis("dilation", options.dilation, len(taps), 1)
    spans = [d * (f - 1) + 1 for f, d in zip(taps, dilation, strict=True)]
    pad, totals = _padding(options, spans, stride)
    if k % groups:
        raise ValueError(f"groups ({groups}) must divide the first axis of {w_name} {w_shape}")
    if function is TRANSPOSE:
        name, (n, channels, *output) = shapes["y"]
        extras = _per_axis("output_padding", options.output_padding, len(taps), 0)
        if any(extra >= max(s, d) for extra, s, d in zip(extras, stride, dilation, strict=True)):
            raise ValueError(f"output_padding {extras} must be smaller than the stride or the dilation")
        axes = zip(output, stride, spans, totals, extras, strict=True)
        sizes = [(o - 1) * s + span - total + extra for o, s, span, total, extra in axes]
        if min(sizes) < 1:
            raise ValueError(f"padding {tuple(pad)} leaves no output: its size would be {tuple(sizes)}")
    else:
        name, (n, channels, *sizes) = shapes["x"]
        padded = [size + total for size, total in zip(sizes, totals, strict=True)]
        output = [(size - span) // s + 1 for size, span, s in zip(padded, spans, stride, strict=True)]
        if min(output) < 1:
            raise ValueError(
                f"the filter of {w_name}, which spans {tuple(spans)} with its dilation, is larger than"
                f" {name} with its padding, {tuple(padded)}"
            )
    needed = k if function is TRANSPOSE else group_channels * groups
    if channels != needed:
        raise ValueError(
            f"{name} has {channels} channels, but {w_name} {w_shape} with groups={groups} needs {needed}"
        )
    c = group_channels * groups
    fields = dict(input=sizes, filter=taps, pad=pad, stride=stride, dilation=dilation, output=output)
    counts = {"n": max(n, 1), "c": c, "k": k, "groups": groups}
    return {**fields, **counts}, {"x": (n, c, *sizes), "w": w_shape, "y": (n, k, *output)}


def _is_usable(role: str, operand: Operand, channels_last: bool) -> bool:
    """A misaligned filter or bias is small: copying it keeps the tuned kernel, which an activation cannot."""
    is_aligned = role not in ("w", "bias") or operand.alignment_bytes == FULL_ALIGNMENT_BYTES
    return is_aligned and operand.is_dense(channels_last)


def _allowed_dtypes(problem: Conv, role: str, operands: Mapping[str, Operand]) -> list[str]:
    if "mean" in operands and role in NORM_BUFFERS:
        return [problem.dtype, "fp32"]
    return [problem.operand_dtype(role), *([problem.result_dtype] if role == "bias" else [])]


def _check_operands(
    problem: Conv, operands: Mapping[str, Operand], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    first, result_shape = next(iter(operands.values())), shapes[problem.result]
    for buffer, operand in operands.items():
        role = problem.result if buffer == "out" else buffer
        dtypes = _allowed_dtypes(problem, role, operands)
        if operand.dtype not in dtypes:
            raise TypeError(
                f"{operand.name} has dtype {operand.dtype}, but must be {dtypes[0]} when {first.name}"
                f" is {first.dtype}"
            )
        if operand.ordinal != first.ordinal:
            raise ValueError(f"{operand.name} is on {operand.place}, but {first.name} is on {first.place}")
        shape = shapes.get(role, result_shape if role == "residual" else result_shape[1:2])
        if operand.shape != shape:
            raise ValueError(f"{operand.name} must have shape {shape}, not {operand.shape}")
    if "out" in operands and not operands["out"].is_writable:
        raise ValueError("out must be writable, with separate memory for each element")


def describe_convolution(
    function: Function, arrays: Arrays, options: Options, channels_last: bool | None = None
) -> Call:
    """Raises ValueError or TypeError, naming the argument. The layout is read from strides unless given."""
    ordered = {name: arrays[name] for name in (*function.names, *arrays)}
    library, operands = describe(ordered, function.names)
    first, second = (operands[buffer] for buffer in function.names)
    _check_first(function, first)
    for name in ("tf32", "deterministic"):
        if getattr(options, name) not in (False, True):
            raise TypeError(f"{name} must be True or False, not {getattr(options, name)!r:.80}")
    sizes, shapes = _geometry(function, _given_shapes(function, operands, options.result_shape), options)
    if channels_last is None:
        channels_last = choose_channels_last(first, second, "w" in function.names)
    roles = {name: RESULTS[function.direction] if name == "out" else name for name in operands}
    copied = {
        name: Dense(operand.shape, channels_last, operand.dtype)
        for name, operand in operands.items()
        if not _is_usable(roles[name], operand, channels_last)
    }
    in_place = (array for name, array in operands.items() if name not in copied and len(array.shape) > 1)
    alignment_bytes = min((array.alignment_bytes for array in in_place), default=FULL_ALIGNMENT_BYTES)
    has_norm = "mean" in operands  # which a kernel applies as a scale and a bias
    optional: dict[str, Any] = {
        name: name in operands or (has_norm and name in ("scale", "bias")) for name in OPTIONAL_OPERANDS
    }
    problem = Conv(
        direction=function.direction,
        dtype=first.dtype,
        channels_last=channels_last,
        **optional,
        activation=options.activation,
        late_residual=options.late_residual,
        late_scale=options.gain != 1,
        out_dtype=None if options.out_dtype is None else short_name(options.out_dtype),
        tf32=options.tf32,
        deterministic=options.deterministic,
        alignment_bytes=max(alignment_bytes, first.element_bytes),
        **sizes,
    )
    _check_operands(problem, operands, shapes)
    if "bias" in operands and not has_norm and operands["bias"].dtype != problem.operand_dtype("bias"):
        copied["bias"] = Dense(operands["bias"].shape, False, "fp32")  # as 8-bit layers add it
    scalars = {name: _scalar(name, getattr(options, name)) for name in SCALARS}
    results = {problem.result: Dense(shapes[problem.result], channels_last, problem.result_dtype)}
    adapt = None
    if has_norm:
        dtypes = {name: operand.dtype for name, operand in operands.items() if name in NORM_BUFFERS}
        adapt = partial(with_norm, problem=problem, dtypes=dtypes)
    return Call(problem, library, operands, results, copied, scalars, adapt, problem.deterministic)
