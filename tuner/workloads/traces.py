"""The convolutions of a PyTorch profiler trace, as `export_chrome_trace` writes it."""

import json
import re
from collections import Counter
from typing import Any, NamedTuple

from solvers.commands.layers import convolution_fields
from solvers.ops.conv import Conv
from tuner.runtime.layout import suggests_channels_last
from tuner.workloads.workload import Reading, Workload

# Every convolution of eager, compiled and TorchScript code passes through one of these.
_READABLE = ("aten::convolution", "aten::_convolution", "aten::convolution_backward")
_ANY_CONVOLUTION = re.compile(r"\w+::\w*conv(?!ert)")
_DTYPES = {"float": "fp32", "c10::Half": "fp16", "c10::BFloat16": "bf16"}
_TF32_NOTE = "PyTorch lets fp32 convolutions use TF32 by default: --tf32 gives those problems"
_RECORDED = ("Input Dims", "Input type", "Concrete Inputs", "Input Strides")


class _Call(NamedTuple):
    thread: str
    start_us: float
    end_us: float
    name: str
    recorded: str  # the `_RECORDED` arguments as JSON, which repeated calls share


def without_other_events(fields: dict[str, Any]) -> dict[str, Any] | None:
    """A hook for the JSON parser. Most of a trace is about other things, and need not stay in memory."""
    is_event = "ph" in fields and "pid" in fields
    return None if is_event and not _ANY_CONVOLUTION.match(str(fields.get("name"))) else fields


def read_trace(workload: Workload, name: str, trace: dict[str, Any]) -> None:
    try:
        calls = [_call(event) for event in trace["traceEvents"] if event and event.get("cat") == "cpu_op"]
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
        if trace.get("deviceProperties") and any(problem.dtype == "fp32" for problem in reading.problems):
            workload.add(name, [], [_TF32_NOTE])
    workload.errors += errors


def _call(event: dict[str, Any]) -> _Call:
    start_us, recorded = float(event["ts"]), json.dumps([event["args"].get(name) for name in _RECORDED])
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
    # The backward operator takes y's gradient first. The rest lines up: x, w, the bias, then the geometry.
    first = int(operator.endswith("backward"))
    try:
        x, w, bias = shapes[first : first + 3]
        stride, pad, dilation, transposed, output_pad, groups, *rest = (
            json.loads(text.lower()) for text in values[first + 3 : first + 10]
        )
        if types[first] not in _DTYPES:
            raise ValueError(f"the type {types[first]!r:.40} is not supported")
        if 0 in x:
            return Reading([])
        rank, wanted = len(x) - 2, zip(("bwd-data", "bwd-weights"), rest[0] if first else (), strict=False)
        axes = {"stride": stride, "pad": pad, "dilation": dilation, "output_pad": output_pad}
        layouts = map(suggests_channels_last, (x, w), strides[first:]) if strides and rank > 1 else ()
        directions = convolution_fields(
            [direction for direction, is_wanted in wanted if is_wanted] if first else ["fwd"],
            transposed=transposed,
            dtype=_DTYPES[types[first]],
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
        problems = [Conv(**fields) for fields in directions]
    except (AttributeError, LookupError, TypeError, json.JSONDecodeError):
        raise ValueError(f"its arguments cannot be read: {shapes!r:.100}, {values!r:.100}") from None
    notes = [] if strides else ["this PyTorch records no strides, so the layout is taken as NCHW"]
    return Reading(problems, notes)
