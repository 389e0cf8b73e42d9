"""Checks a call's arguments, and turns them into a problem. It sees shapes and strides, never arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from solvers.problem import DTYPES, FULL_ALIGNMENT_BYTES, Problem, whole_number
from tuner.runtime.layout import Operand, choose_channels_last


@dataclass(frozen=True, eq=False)
class Function:
    """One of the four public functions. Its arrays come as (first, second, bias, residual, out)."""

    direction: str
    names: tuple[str, str]  # of the first two arrays, as the caller knows them
    buffers: tuple[str, str]  # the same, as a problem knows them
    shape_name: str | None = None

    @property
    def array_names(self) -> tuple[str, ...]:
        return (*self.names, "bias", "residual", "out")


FORWARD = Function("fwd", ("x", "w"), ("x", "w"))
BACKWARD_DATA = Function("bwd-data", ("dy", "w"), ("y", "w"), "x_shape")
BACKWARD_WEIGHTS = Function("bwd-weights", ("x", "dy"), ("x", "y"), "w_shape")
TRANSPOSE = Function("bwd-data", ("x", "w"), ("y", "w"))


class Options(NamedTuple):
    """The other arguments, unchecked. The warm path passes them as a plain tuple."""

    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    tf32: Any
    deterministic: Any
    extra: Any  # the activation, x_shape, w_shape or output_padding


@dataclass(frozen=True)
class Request:
    problem: Problem  # with a batch of one if the batch is empty
    is_empty: bool
    channels_last: bool  # also where it makes no difference to the problem
    result_shape: tuple[int, ...]
    in_place: tuple[bool, ...]  # for each array, whether kernels can use it without a copy


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1


def _per_axis(name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    if not _is_sequence(value):
        return (whole_number(name, value, least),) * rank
    if len(value) != rank:
        raise ValueError(
            f"{name} must be an integer or one for each of the {rank} spatial axes, not {value!r}"
        )
    return tuple(whole_number(name, entry, least) for entry in value)


def _check_types(function: Function, operands: Sequence[Operand | None]) -> None:
    first = operands[0]
    assert first
    if first.dtype not in DTYPES:
        raise TypeError(f"{first.name} has dtype {first.dtype}: convtune runs {', '.join(DTYPES)}")
    if first.dtype == "int8" and function is not FORWARD:
        raise TypeError(f"{first.name} has dtype int8, and int8 is forward only")
    for index, operand in enumerate(operands):
        expected = "int32" if first.dtype == "int8" and index > 1 else first.dtype
        if operand and operand.dtype != expected:
            raise TypeError(
                f"{operand.name} has dtype {operand.dtype}, but must be {expected} when {first.name}"
                f" is {first.dtype}"
            )
        if operand and operand.ordinal != first.ordinal:
            raise ValueError(f"{operand.name} is on {operand.place}, but {first.name} is on {first.place}")


def _given_shapes(
    function: Function, first: Operand, second: Operand, extra: Any
) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Those of x, w and y whose shapes the caller gave, with the arguments' names."""
    shapes = {
        function.buffers[0]: (first.name, first.shape),
        function.buffers[1]: (second.name, second.shape),
    }
    if name := function.shape_name:
        if not _is_sequence(extra):
            raise TypeError(f"{name} must be a sequence of sizes, not {extra!r:.80}")
        shapes[name[0]] = (name, tuple(whole_number(name, size, 0) for size in extra))
    if not 3 <= len(first.shape) <= 5:
        raise ValueError(f"{first.name} must be (N, C, *spatial) with 1 to 3 spatial axes, not {first.shape}")
    for buffer, (name, shape) in shapes.items():
        if len(shape) != len(first.shape):
            raise ValueError(f"{name} {shape} must have as many axes as {first.name} {first.shape}")
        if 0 in shape[buffer != "w" :]:
            raise ValueError(f"{name} {shape} is empty, and only the batch may be")
    return shapes


def _padding(padding: Any, spans: Sequence[int], stride: Sequence[int]) -> tuple[list[int], list[int]]:
    """The padding before each axis, and at its two ends together."""
    if not isinstance(padding, str):
        before = _per_axis("padding", padding, len(spans), 0)
        return list(before), [2 * pad for pad in before]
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
    pad, totals = _padding(options.padding, spans, stride)
    if k % groups:
        raise ValueError(f"groups ({groups}) must divide the first axis of {w_name} {w_shape}")
    if function is TRANSPOSE:
        name, (n, channels, *output) = shapes["y"]
        extras = _per_axis("output_padding", options.extra, len(taps), 0)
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
    fields = {name: tuple(value) for name, value in fields.items()}
    counts = {"n": max(n, 1), "c": c, "k": k, "groups": groups}
    return {**fields, **counts}, {"x": (n, c, *sizes), "w": w_shape, "y": (n, k, *output)}


def _check_shape(operand: Operand | None, shape: tuple[int, ...]) -> None:
    if operand and operand.shape != shape:
        raise ValueError(f"{operand.name} must have shape {shape}, not {operand.shape}")


def make_request(
    function: Function,
    operands: Sequence[Operand | None],
    options: Options,
    channels_last: bool | None = None,
) -> Request:
    """Raises ValueError or TypeError, naming the argument. The layout is read from strides unless given."""
    first, second, bias, residual, out = operands
    assert first and second
    _check_types(function, operands)
    for name in ("tf32", "deterministic"):
        if getattr(options, name) not in (False, True):
            raise TypeError(f"{name} must be True or False, not {getattr(options, name)!r:.80}")
    sizes, shapes = _geometry(function, _given_shapes(function, first, second, options.extra), options)
    if channels_last is None:
        channels_last = choose_channels_last(first, second, function.buffers[1] == "w")
    problem = Problem(
        direction=function.direction,
        dtype=first.dtype,
        channels_last=channels_last,
        bias=bias is not None,
        residual=residual is not None,
        activation=options.extra if function is FORWARD else None,
        tf32=options.tf32,
        deterministic=options.deterministic,
        **sizes,
    )
    result_shape = shapes[problem.result]
    _check_shape(first, shapes[function.buffers[0]])
    _check_shape(second, shapes[function.buffers[1]])
    _check_shape(bias, result_shape[1:2])
    _check_shape(residual, result_shape)
    _check_shape(out, result_shape)
    if out and not out.is_writable:
        raise ValueError("out must be writable, with separate memory for each element")

    # A misaligned filter or bias is small: copying it keeps the tuned kernel, which an activation cannot.
    in_place, alignment_bytes = [], FULL_ALIGNMENT_BYTES
    for buffer, operand in zip(
        (*function.buffers, "bias", "residual", problem.result), operands, strict=True
    ):
        usable = operand is not None and operand.is_dense(channels_last)
        if operand and usable and operand.alignment_bytes < FULL_ALIGNMENT_BYTES:
            usable = buffer not in ("w", "bias")
            alignment_bytes = min(alignment_bytes, operand.alignment_bytes if usable else alignment_bytes)
        in_place.append(usable)
    if alignment_bytes < FULL_ALIGNMENT_BYTES:
        problem = replace(problem, alignment_bytes=alignment_bytes)
    return Request(problem, first.shape[0] == 0, channels_last, result_shape, tuple(in_place))
