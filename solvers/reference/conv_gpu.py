"""A convolution's reference on a GPU: one plain float64 kernel that needs no memory beyond its result."""

import math
from pathlib import Path
from typing import Any

from solvers.buffers import OPTIONAL_OPERANDS
from solvers.dtypes import TYPES
from solvers.ops.conv import Conv
from solvers.plan import Kernel, Launch, Plan, Pointer, Scalar, activation_code, ceil_div
from solvers.reference.base import exact_buffer

_SOURCE = Path(__file__).with_name("conv_reference.cu")
_COLUMNS = 8
_THREADS = 512
_THREADS_TO_FILL_A_GPU = 2**17


def reference_plan(problem: Conv) -> Plan:
    def operand(name: str, line_axis: int) -> dict[str, Any]:
        """Groups divide the first axis of w, and the second axis of the others."""
        steps, grouped_axis = problem.strides(name), int(name != "w")
        group = problem.shape(name)[grouped_axis] // problem.groups * steps[grouped_axis]
        return {"group": group, "line": steps[line_axis], "term": steps[1 - line_axis], "axes": steps[2:]}

    c, k = problem.c // problem.groups, problem.k // problem.groups
    stride, dilation, tap_step = problem.stride, problem.dilation, [1, 1, 1]
    if problem.direction == "fwd":
        (image, image_axis), (weights, weights_axis) = ("x", 0), ("w", 0)
        rows, columns, terms = problem.n, k, c
    elif problem.direction == "bwd-data":
        (image, image_axis), (weights, weights_axis) = ("y", 0), ("w", 1)
        rows, columns, terms = problem.n, c, k
        tap_step = [s // math.gcd(s, d) for s, d in zip(stride, dilation, strict=True)]
    else:  # a forward convolution of x with y, in which images and channels change places
        (image, image_axis), (weights, weights_axis) = ("x", 1), ("y", 1)
        rows, columns, terms = c, k, problem.n
        stride, dilation = dilation, stride

    image_strides, result_sizes = operand(image, image_axis), problem.shape(problem.result)[2:]
    # Neighbouring threads take the items whose images lie closest together.
    coordinates = {
        "position": (image_strides["axes"][2], math.prod(result_sizes)),
        "row": (image_strides["line"], rows),
        "group": (image_strides["group"], problem.groups),
        "column_block": (math.inf, ceil_div(columns, _COLUMNS)),
    }
    digits, items = {}, 1
    for name, (_, count) in sorted(coordinates.items(), key=lambda entry: entry[1][0]):
        digits[name] = {"step": items, "count": count}
        items *= count
    lanes, taps = 1, math.prod(problem.shape(weights)[2:])
    while lanes < min(taps, _THREADS) and items * lanes < _THREADS_TO_FILL_A_GPU:
        lanes *= 2

    params = {
        "image": Pointer(image),
        "filter": Pointer(weights),
        **{name: Pointer(name) if name in problem.inputs else None for name in OPTIONAL_OPERANDS},
        "result": Pointer(exact_buffer(problem.result)),
        "image_strides": image_strides,
        "filter_strides": operand(weights, weights_axis),
        "result_strides": operand(problem.result, int(problem.result == "w")),
        **digits,
        "items": items,
        "columns": columns,
        "terms": terms,
        "image_sizes": problem.shape(image)[2:],
        "filter_sizes": problem.shape(weights)[2:],
        "result_sizes": result_sizes,
        "pad": problem.pad,
        "stride": stride,
        "dilation": dilation,
        "tap_step": tap_step,
        "transposed": problem.direction == "bwd-data",
        "activation": activation_code(problem),
        "late_residual": problem.late_residual,
        "bias_dtype": TYPES[problem.operand_dtype("bias")].code,
        "result_dtype": TYPES[problem.result_dtype].code,
        "negative_slope": Scalar("gain" if problem.late_scale else "negative_slope"),
        "result_range": TYPES[problem.result_dtype].saturates_at or (-math.inf, math.inf),
        "lanes": lanes,
        "lanes_first": not problem.channels_last,
    }
    kernel = Kernel.of(_SOURCE, dtype=TYPES[problem.dtype].code)
    grid = (ceil_div(items * lanes, _THREADS), 1, 1)
    return Plan((Launch(kernel, grid, _THREADS, params, shared_bytes=_THREADS * _COLUMNS * 8),))
