"""The convolutions and norms of a PyTorch profiler trace, as `export_chrome_trace` writes it."""

import json
import math
import re
from collections import Counter
from typing import Any, NamedTuple

from solvers.commands.layers import convolution_fields
from solvers.ops.conv import Conv
from solvers.ops.norm import Norm
from tuner.runtime.layout import suggests_channels_last
from tuner.workloads.workload import Reading, Workload

# Every convolution of eager, compiled and TorchScript code passes through one of these.
_CONVOLUTIONS = ("aten::convolution", "aten::_convolution", "aten::convolution_backward")
# The operators that run a norm, and their arguments in order. An instance norm runs as a batch norm.
_NORMS = {
    "aten::native_batch_norm": "x weight bias running _ training",
    "aten::native_batch_norm_backward": "_ x weight running _ _ _ training _ wanted",
    "aten::_native_batch_norm_legit_no_training": "x weight bias running",
    "aten::native_group_norm": "x weight bias _ _ _ groups",
    "aten::native_group_norm_backward": "_ x _ _ weight _ _ _ groups wanted",
    **{f"aten::{library}_batch_norm": "x weight bias running _ training" for library in ("cudnn", "miopen")},
    **{f"aten::{library}_batch_norm_backward": "x _ weight" for library in ("cudnn", "miopen")},
}
_SCALARS, _PARAMETERS = ("training", "groups", "wanted"), ("weight", "bias", "running")
_READABLE = {*_CONVOLUTIONS, *_NORMS}
_ANY_LAYER = re.compile(r"\w+::\w*(?:conv(?!ert)|(?:batch|group|instance)_norm)")
_CATEGORIES = ("cpu_op", "Operator", None)  # of operators, in today's traces, and in those of older releases
_DTYPES = {"float": "fp32", "c10::Half": "fp16", "c10::BFloat16": "bf16"}
_TF32_NOTE = "PyTorch lets fp32 convolutions use TF32 by default: --tf32 gives those problems"
_RECORDED = ("Input Dims", "Input type", "Concrete Inputs", "Input Strides")


class _Call(NamedTuple):
    thread: str
    start_us: float
    end_us: float
    name: str
    recorded: str  # the `_RECORDED` arguments as JSON, which repeated calls share


def is_event(value: object) -> bool:
    return isinstance(value, dict) and "ph" in value and "pid" in value


def without_other_events(fields: dict[str, Any]) -> dict[str, Any] | None:
    """A hook for the JSON parser. Most of a trace is about other things, and need not stay in memory."""
    return None if is_event(fields) and not _ANY_LAYER.match(str(fields.get("name"))) else fields


def read_trace(workload: Workload, name: str, trace: dict[str, Any]) -> None:
    try:
        events = filter(None, trace["traceEvents"])
        calls = [_call(event) for event in events if event["ph"] == "X" and event.get("cat") in _CATEGORIES]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"not a trace as PyTorch's profiler writes it: {error!r:.100}") from None
    counts = Counter((call.name, call.recorded) for call in _one_for_each_layer(calls))
    errors: dict[str, None] = {}
    for (operator, recorded), count in counts.items():
        try:
            reading = _read_call(operator, recorded)
        except ValueError as error:
            errors[f"{name}: {operator}: {error}"] = None  # many layers may have the same fault
            continue
        workload.take(name, reading._replace(calls=count))
        may_use_tf32 = operator in _CONVOLUTIONS and any(p.dtype == "fp32" for p in reading.problems)
        if may_use_tf32 and trace.get("deviceProperties"):
            workload.add(name, [], [_TF32_NOTE])
    workload.errors += errors


def _call(event: dict[str, Any]) -> _Call:
    start_us, recorded = float(event["ts"]), json.dumps(list(map(event.get("args", {}).get, _RECORDED)))
    return _Call(f"{event['pid']} {event['tid']}", start_us, start_us + event["dur"], event["name"], recorded)


def _one_for_each_layer(calls: list[_Call]) -> list[_Call]:
    """A layer shows as nested calls. The innermost readable one stands for it, or else the outermost."""
    chosen: list[_Call] = []
    for call in sorted(calls, key=lambda call: (call.thread, call.start_us, -call.end_us)):
        if not chosen or call.thread != chosen[-1].thread or call.start_us >= chosen[-1].end_us:
            chosen.append(call)
        elif call.name in _READABLE:
            chosen[-1] = call
    return chosen


def _read_call(operator: str, recorded: str) -> Reading:
    if operator not in _READABLE:
        return Reading(skipped=operator[:60])
    shapes, types, values, strides = json.loads(recorded)
    if not shapes or not values:
        raise ValueError("no arguments are recorded: profile with record_shapes=True in PyTorch 2.1 or later")
    notes = [] if strides else ["this PyTorch records no strides, so the layout is taken as NCHW"]
    read = _read_norm if operator in _NORMS else _read_convolution
    try:
        return Reading(read(operator, shapes, types, values, strides), notes)
    except (AttributeError, LookupError, TypeError, json.JSONDecodeError):
        raise ValueError(f"its arguments cannot be read: {shapes!r:.100}, {values!r:.100}") from None


def _dtype(name: str) -> str:
    if name not in _DTYPES:
        raise ValueError(f"the type {name!r:.40} is not supported")
    return _DTYPES[name]


def _read_convolution(operator: str, shapes: list, types: list, values: list, strides: list) -> list[Conv]:
    # The backward operator takes y's gradient first. The rest lines up: x, w, the bias, then the geometry.
    first = int(operator.endswith("backward"))
    x, w, bias = shapes[first : first + 3]
    stride, pad, dilation, transposed, output_pad, groups, *rest = (
        json.loads(text.lower()) for text in values[first + 3 : first + 10]
    )
    if 0 in x:
        return []
    rank, wanted = len(x) - 2, zip(("bwd-data", "bwd-weights"), rest[0] if first else (), strict=False)
    axes = {"stride": stride, "pad": pad, "dilation": dilation, "output_pad": output_pad}
    layouts = map(suggests_channels_last, (x, w), strides[first:]) if strides and rank > 1 else ()
    directions = convolution_fields(
        [direction for direction, is_wanted in wanted if is_wanted] if first else ["fwd"],
        transposed=transposed,
        dtype=_dtype(types[first]),
        channels_last=any(layouts),
        n=x[0],
        c=x[1],
        k=w[1] * groups if transposed else w[0],
        groups=groups,
        input=tuple(x[2:]),
        filter=tuple(w[2:]),
        bias=bool(bias) and not first,
        **{name: tuple(sizes * rank if len(sizes) == 1 else sizes) for name, sizes in axes.items()},
    )
    return [Conv(**fields) for fields in directions]


def _read_norm(operator: str, shapes: list, types: list, values: list, strides: list) -> list[Norm]:
    places = {name: place for place, name in enumerate(_NORMS[operator].split())}
    scalars = {name: json.loads(values[places[name]].lower()) for name in places.keys() & _SCALARS}
    parameters = {name: types[places[name]] for name in places.keys() & _PARAMETERS if shapes[places[name]]}
    x, dtype, is_grouped = shapes[places["x"]], _dtype(types[places["x"]]), "groups" in scalars
    if 0 in x:
        return []
    problem = Norm(
        direction="bwd" if operator.endswith("backward") else "fwd",
        kind="group" if is_grouped else "batch",
        dtype=dtype,
        channels_last=bool(strides) and strides[places["x"]][1] == 1,
        n=x[0],
        c=x[1],
        pixels=math.prod(x[2:]),
        groups=scalars.get("groups", 1),
        training=scalars.get("training", not operator.endswith("no_training")),
        parameter_gradients=any(scalars.get("wanted", [True] * 3)[1:]),
        parameter_dtype=_dtype(min(parameters.values())) if parameters else dtype,
        statistics_dtype=dtype if is_grouped else "fp32",
        weight="weight" in parameters,
        bias="bias" in parameters,
        running="running" in parameters,
    )
    return [problem]
