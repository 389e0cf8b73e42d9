"""The convolutions of a PyTorch profiler trace, as `export_chrome_trace` writes it."""

import bisect
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from solvers.problem import Problem
from solvers.reading import Reading, convolution_problems
from tuner.runtime.layout import suggests_channels_last
from tuner.workloads.workload import Workload

# Every convolution of eager, compiled and TorchScript code passes through one of these.
_FORWARD, _BACKWARD = ("aten::convolution", "aten::_convolution"), "aten::convolution_backward"
_ANY_CONVOLUTION = re.compile(r"\w+::\w*conv(?!ert)")
_DTYPES = {"float": "fp32", "c10::Half": "fp16", "c10::BFloat16": "bf16"}
_TF32_NOTE = "PyTorch lets fp32 convolutions use TF32 by default: --tf32 gives those problems"
_RECORDED = ("Input Dims", "Input type", "Concrete Inputs", "Input Strides")


class _Call(NamedTuple):
    start_us: float
    end_us: float
    name: str
    recorded: str  # the `_RECORDED` arguments as JSON, which repeated calls share

    @property
    def is_readable(self) -> bool:
        return self.name in (*_FORWARD, _BACKWARD)


def without_other_events(fields: dict[str, Any]) -> dict[str, Any] | None:
    """A hook for the JSON parser. Most of a trace is about other things, and need not stay in memory."""
    is_event = "ph" in fields and "pid" in fields
    return None if is_event and not _ANY_CONVOLUTION.match(str(fields.get("name"))) else fields


def read_trace(workload: Workload, name: str, trace: dict[str, Any]) -> None:
    by_thread = defaultdict(list)
    try:
        for event in filter(None, trace["traceEvents"]):
            if event.get("cat") == "cpu_op":
                start_us, recorded = float(event["ts"]), [event["args"].get(each) for each in _RECORDED]
                call = _Call(start_us, start_us + event["dur"], str(event["name"]), json.dumps(recorded))
                by_thread[event["pid"], event["tid"]].append(call)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"not a trace as PyTorch's profiler writes it: {error!r:.100}") from None
    read, faults = cache(_read_call), dict[str, None]()
    for call in (call for calls in by_thread.values() for call in _one_for_each_convolution(calls)):
        if not call.is_readable:
            workload.skipped[call.name[:60]] += 1
            continue
        try:
            problems, notes = read(call.name, call.recorded)
        except ValueError as error:
            faults[f"{call.name}: {error}"] = None
            continue
        if trace.get("deviceProperties") and any(problem.dtype == "fp32" for problem in problems):
            notes = [*notes, _TF32_NOTE]
        workload.add(name, problems, notes)
    for fault in faults:
        workload.reject(name, fault)


def _one_for_each_convolution(calls: list[_Call]) -> Iterator[_Call]:
    """A convolution shows as calls inside calls. The innermost readable one, if any, stands for it."""
    calls.sort(key=lambda call: (call.start_us, -call.end_us))
    index = 0
    while index < len(calls):
        outer = calls[index]
        end = bisect.bisect_left(calls, outer.end_us, index + 1, key=lambda call: call.start_us)
        readable = [call for call in calls[index:end] if call.is_readable]
        for call, following in pairwise(readable):
            if following.start_us >= call.end_us:
                yield call
        yield readable[-1] if readable else outer
        index = end


def _read_call(operator: str, recorded: str) -> Reading:
    shapes, types, values, strides = json.loads(recorded)
    if not shapes or not values:
        raise ValueError(
            "its arguments are not recorded: profile with record_shapes=True, in PyTorch 2.1 or later"
        )
    # The backward operator takes y's gradient first. The rest lines up: x, w, the bias, then the geometry.
    first = int(operator == _BACKWARD)
    try:
        x, w, bias = shapes[first : first + 3]
        stride, pad, dilation, transposed, output_pad, groups, *rest = (
            json.loads(text.lower()) for text in values[first + 3 : first + 10]
        )
        if types[first] not in _DTYPES:
            raise ValueError(f"the type {types[first]!r:.40} is not supported")
        if 0 in x:
            return Reading([], [])
        rank, wanted = len(x) - 2, zip(("bwd-data", "bwd-weights"), rest[0] if first else (), strict=False)
        axes = {"stride": stride, "pad": pad, "dilation": dilation, "output_pad": output_pad}
        layouts = map(suggests_channels_last, (x, w), strides[first:]) if strides and rank > 1 else ()
        problems: list[Problem] = convolution_problems(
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
    except (AttributeError, LookupError, TypeError, json.JSONDecodeError):
        raise ValueError(f"its arguments cannot be read: {shapes!r:.100}, {values!r:.100}") from None
    return Reading(
        problems, [] if strides else ["this PyTorch records no strides, so the layout is taken as NCHW"]
    )
