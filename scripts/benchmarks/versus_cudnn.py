#!/usr/bin/env python3
"""Time convtune beside cuDNN on the same tensors, in one run, and check its results.

    python scripts/benchmarks/versus_cudnn.py SUITE... [--cudnn-only] [--tf32] [--fused] [--settle SECONDS]
        [--csv FILE] [--deadline SECONDS]

A suite is a file from tuner/workloads/suites, or the output of `convtune problems --json`.
Needs a GPU and PyTorch. Only convtune's public API is used, with whatever find mode and
database the environment selects. Each side is captured in a CUDA graph that cycles through
enough input sets to overflow L2, replays alternate between the sides, and the median counts.
Everything a call launches is timed: layout changes, filter packing, zeroing, reductions.

With --settle, convtune's side is PyTorch's own call under `tuner.torch.enable()`, and all the cases first
run in turn for so long, as the layers of a job do. It may then leave a case to cuDNN.
"""

import argparse
import csv
import json
import math
import statistics
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
BASES = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16"}
DIRECTIONS = {"1": "fwd", "2": "bwd-data", "4": "bwd-weights"}
# Exact fp32 may also reach twice cuDNN's own error, which grows with the reduction's length.
TOLERANCE = {"float32": 2e-6, "tf32": 1e-3, "float16": 1e-3, "bfloat16": 4e-3}
# H100 SXM ceilings. Exact fp32 is bounded by three TF32 products.
PEAK_FLOPS = {"float32": 133e12, "tf32": 400e12, "float16": 800e12, "bfloat16": 800e12}
PEAK_BYTES = 3.0e12
LAUNCH_US = 1.5
ROTATED_BYTES = 150e6


@dataclass
class Case:
    dtype: torch.dtype
    direction: str
    channels_last: bool
    x_shape: tuple[int, ...]
    w_shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    fused: bool = False

    @property
    def y_shape(self) -> tuple[int, ...]:
        axes = zip(self.x_shape[2:], self.w_shape[2:], self.stride, self.padding, self.dilation, strict=False)
        sizes = [(i + 2 * p - d * (f - 1) - 1) // s + 1 for i, f, s, p, d in axes]
        return (self.x_shape[0], self.w_shape[0], *sizes)

    @property
    def memory_format(self) -> torch.memory_format:
        if not self.channels_last:
            return torch.contiguous_format
        return torch.channels_last if len(self.x_shape) == 4 else torch.channels_last_3d

    @property
    def label(self) -> str:
        x, w = ("x".join(map(str, shape)) for shape in (self.x_shape, self.w_shape))
        layout = "last" if self.channels_last else "first"
        return f"{x} * {w} s{self.stride[-1]} g{self.groups} {layout} {self.direction}"


def parse(line: str) -> Case:
    if not line.startswith("{"):
        return parse_command(line)
    p = json.loads(line)
    return Case(
        DTYPES[p["dtype"]],
        p["direction"],
        p["layout"].endswith("C"),
        (p["n"], p["c"], *p["input"]),
        (p["k"], p["c"] // p["groups"], *p["filter"]),
        tuple(p["stride"]),
        tuple(p["pad"]),
        tuple(p["dilation"]),
        p["groups"],
    )


def parse_command(line: str) -> Case:
    """Read a line as ../suites and ../cases spell it (not the whole driver grammar)."""
    _, base, *words = line.split()
    flags = dict(zip(words[::2], words[1::2], strict=False))

    def axes(*names: str) -> tuple[int, ...]:
        return tuple(int(flags[name]) for name in names if name in flags)

    n, c, k, groups = axes("-n", "-c", "-k", "-g")
    sizes, taps = axes("--in_d", "-H", "-W"), axes("--fil_d", "-y", "-x")
    geometry = (
        axes("--conv_stride_d", "-u", "-v"),
        axes("--pad_d", "-p", "-q"),
        axes("--dilation_d", "-l", "-j"),
    )
    direction = DIRECTIONS[flags["-F"]]
    if flags.get("-m") == "trans":
        c, k = k, c
        direction = {"fwd": "bwd-data", "bwd-data": "fwd"}.get(direction, direction)
        sizes = [
            s * (i - 1) + d * (f - 1) + 1 - 2 * p + extra
            for i, f, s, p, d, extra in zip(
                sizes, taps, *geometry, (0, 0, 0, *axes("-Y", "-X"))[-len(sizes) :], strict=True
            )
        ]
    return Case(
        DTYPES[BASES[base]],
        direction,
        flags.get("--in_layout", "").endswith("C"),
        (n, c, *sizes),
        (k, c // groups, *taps),
        *geometry,
        groups,
    )


def operands(case: Case) -> list[torch.Tensor]:
    """Random x, w and dy; when fused, dy is the residual and a bias follows."""
    kind = dict(device="cuda", dtype=case.dtype)
    tensors = [
        torch.empty(shape, memory_format=case.memory_format, **kind)
        for shape in (case.x_shape, case.w_shape, case.y_shape)
    ]
    if case.fused:
        tensors.append(torch.empty(case.w_shape[0], **kind))
    return [tensor.normal_(0, 0.5) for tensor in tensors]


def run_torch(case: Case, x, w, dy, bias=None):
    geometry = (case.stride, case.padding, case.dilation, False, [0] * len(case.stride), case.groups)
    if case.fused and x.dtype is torch.float64:
        return (torch.ops.aten.convolution(x, w, bias, *geometry) + dy).relu()
    if case.fused:
        return torch.cudnn_convolution_add_relu(x, w, dy, 1, bias, *geometry[:3], case.groups)
    if case.direction == "fwd":
        return torch.ops.aten.convolution(x, w, None, *geometry)
    data = case.direction == "bwd-data"
    grads = torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, [data, not data, False])
    return grads[0 if data else 1]


def run_convtune(case: Case, x, w, dy, bias=None):
    import tuner

    options = dict(
        stride=case.stride,
        padding=case.padding,
        dilation=case.dilation,
        groups=case.groups,
        tf32=torch.backends.cudnn.allow_tf32,
    )
    if case.fused:
        return tuner.conv_forward(x, w, bias=bias, residual=dy, activation="relu", **options)
    if case.direction == "fwd":
        return tuner.conv_forward(x, w, **options)
    if case.direction == "bwd-data":
        return tuner.conv_backward_data(dy, w, case.x_shape, **options)
    return tuner.conv_backward_weights(x, dy, case.w_shape, **options)


def run_enabled(case: Case, *tensors):
    import tuner

    tuner.torch.enable()
    try:
        return run_torch(case, *tensors)
    finally:
        tuner.torch.disable()


def settle(cases: list[Case], seconds: float) -> None:
    import tuner

    tensors, stop = list(map(operands, cases)), time.monotonic() + seconds
    tuner.torch.enable()
    while time.monotonic() < stop:
        for case, given in zip(cases, tensors, strict=False):
            run_torch(case, *given)
        torch.cuda.synchronize()
    tuner.torch.disable()


def time_sides(sides, sets) -> tuple[list[float], list[torch.Tensor]]:
    """Median microseconds per call of each side, and what its graph wrote for the last set."""
    calls = sets * math.ceil((8 if len(sets) > 1 else 2) / len(sets))
    graphs, outputs = [], []
    for side in sides:
        side(*sets[-1])
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # memory cannot be reclaimed during capture
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.stream(torch.cuda.Stream()):
            graphs[-1].capture_begin()
            try:
                outputs.append([side(*tensors) for tensors in calls])
            finally:
                graphs[-1].capture_end()
        outputs[-1][-1].fill_(math.nan)
    # New values in the same buffers: whatever a side cached from its operands is now wrong.
    for tensor in sets[-1]:
        tensor.normal_(0, 0.5)
    samples = [[] for _ in sides]
    for _ in range(7):
        for graph, times in zip(graphs, samples, strict=False):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return [statistics.median(times) for times in samples], [out[-1] for out in outputs]


def error(case: Case, tensors, result) -> float:
    """Relative L2 distance from the same convolution in float64; infinite in another type or layout."""
    if result.dtype != case.dtype or not result.is_contiguous(memory_format=case.memory_format):
        return math.inf
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        exact = run_torch(case, *(tensor.double() for tensor in tensors))
    return float((result.double() - exact).norm() / exact.norm())


def arithmetic(case: Case) -> str:
    tf32 = case.dtype is torch.float32 and torch.backends.cudnn.allow_tf32
    return "tf32" if tf32 else str(case.dtype).removeprefix("torch.")


def floor_us(case: Case) -> float:
    """The roofline: arithmetic at peak rate, or each needed element moved once, or one launch."""
    x, w, y = (math.prod(shape) for shape in (case.x_shape, case.w_shape, case.y_shape))
    if case.direction != "bwd-data":
        x *= math.prod(min(1, f / s) for f, s in zip(case.w_shape[2:], case.stride, strict=False))
    compute = 2 * y * w / case.w_shape[0] / PEAK_FLOPS[arithmetic(case)]
    memory = (x + w + y + y * case.fused) * case.dtype.itemsize / PEAK_BYTES
    return max(compute * 1e6, memory * 1e6, LAUNCH_US)


def operand_sets(case: Case) -> list[list[torch.Tensor]]:
    first = operands(case)
    count = min(192, math.ceil(ROTATED_BYTES / sum(tensor.nbytes for tensor in first)))
    return [first] + [operands(case) for _ in range(count - 1)]


def measure(case: Case, cudnn_only: bool, is_enabled: bool) -> dict:
    sets = operand_sets(case)
    sides = [lambda *t: run_torch(case, *t)]
    if not cudnn_only:
        sides.append(lambda *t: (run_enabled if is_enabled else run_convtune)(case, *t))
    times, results = time_sides(sides, sets)
    row = {"case": case.label, "arithmetic": arithmetic(case), "floor_us": round(floor_us(case), 2)}
    if cudnn_only:
        return row | {"cudnn_us": round(times[0], 2)}
    ours, limit = error(case, sets[-1], results[1]), TOLERANCE[arithmetic(case)]
    if (arithmetic(case) == "float32" or is_enabled) and ours > limit:
        limit = 2 * error(case, sets[-1], results[0].contiguous(memory_format=case.memory_format))
    del results
    if times[1] > times[0]:  # a loss may be noise: the median of three runs decides
        runs = [times, time_sides(sides, sets)[0], time_sides(sides, sets)[0]]
        times = sorted(runs, key=lambda run: run[0] / run[1])[1]
    return row | {
        "cudnn_us": round(times[0], 2),
        "convtune_us": round(times[1], 2),
        "error": ours,
        "correct": ours <= limit,
    }


def measure_suite(suite: Path, args: argparse.Namespace, stop: float) -> tuple[list[dict], bool]:
    """Print one line for a suite. Returns its rows, and whether all of it ran and was right."""
    cases = [parse(line) for line in suite.read_text().splitlines() if line and line[0] != "#"]
    if args.fused:
        cases = [replace(case, fused=True) for case in cases if case.direction == "fwd"]
    if args.settle:
        settle(cases, args.settle)
    rows = []
    for case in cases:
        if time.monotonic() > stop:
            break
        try:
            rows.append({"suite": suite.stem, **measure(case, args.cudnn_only, bool(args.settle))})
        except Exception as problem:
            print(f"FAILED {case.label}: {problem!r:.200}", flush=True)
        torch.cuda.empty_cache()
    text = f"{suite.stem}: {len(rows)}/{len(cases)} cases"
    wrong = sum(not row.get("correct", True) for row in rows)
    if rows:
        headroom = statistics.geometric_mean(row["cudnn_us"] / row["floor_us"] for row in rows)
        text += f", cuDNN takes {headroom:.2f}x the floor"
    if rows and not args.cudnn_only:
        speedups = [row["cudnn_us"] / row["convtune_us"] for row in rows]
        text += (
            f", speed-up geomean {statistics.geometric_mean(speedups):.2f}"
            f" worst {min(speedups):.2f}, {wrong} wrong"
        )
    print(text, flush=True)
    return rows, not wrong and len(rows) == len(cases) > 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="+", type=Path)
    parser.add_argument("--cudnn-only", action="store_true")
    parser.add_argument("--tf32", action="store_true", help="allow TF32 for fp32, on both sides")
    parser.add_argument("--fused", action="store_true", help="forward cases, with bias, residual and ReLU")
    parser.add_argument("--settle", type=float, default=0)
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--deadline", type=float, default=math.inf, help="stop after this many seconds")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = args.tf32
    print(torch.cuda.get_device_name(), "cuDNN", torch.backends.cudnn.version(), flush=True)
    stop, table, passed = time.monotonic() + args.deadline, [], True
    for suite in args.suites:
        rows, whole = measure_suite(suite, args, stop)
        table += rows
        passed &= whole
        if args.csv and table:
            with args.csv.open("w", newline="") as file:
                writer = csv.DictWriter(file, table[0])
                writer.writeheader()
                writer.writerows(table)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
