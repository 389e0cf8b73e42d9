#!/usr/bin/env python3
"""Time whole models with and without convtune, as their users run them, and check the results.

    python scripts/benchmarks/versus_pytorch.py MODELS.py [--only NAME...] [--modes MODE...] [--fp32]
        [--cudnn-benchmark] [--convert-only | --enable-only | --fuse-training] [--settle SECONDS] [--profile]
        [--operators FILE] [--csv FILE] [--deadline SECONDS]

MODELS.py defines `MODELS`, as models.py does. Each row is wall-clock time per step, host included:

    infer            eager, bf16 weights, no gradients
    train            eager, fp32 weights under bf16 autocast, forward and backward
    infer-compiled   torch.compile with freezing and CUDA graphs, on both sides
    train-compiled   torch.compile's default mode, on both sides
    varying          as infer, but every call brings a size that is new to the process

convtune is adopted by `tuner.torch.enable()`, and for eager inference by `convert(fuse=True)` as well.
--enable-only and --convert-only use just the one in every mode, and --fuse-training uses both in `train` too.
--fp32 keeps all in fp32, under PyTorch's default of TF32 convolutions. --settle runs convtune's side for so
long before it is timed, alone on the GPU, as a longer job would. The first step is timed by itself, and
`ready_s` is how much longer `tuner.wait()` then takes. --profile adds how long the GPU was busy in a step,
which tells a slow host from slow kernels, and how much of that was PyTorch's convolutions. --operators
appends each side's GPU time by operator to a file.

cuDNN uses its heuristics, which is PyTorch's default, unless --cudnn-benchmark lets it search. convtune uses
what its database and find mode give. Every row has a process of its own. They warm up side by side until the
deadline, and are then timed one at a time. Give the eager and the compiled modes a command each: all at once
overflow the GPU.
"""

import argparse
import contextlib
import copy
import csv
import importlib
import itertools
import json
import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch

import tuner

MODES = ("infer", "train", "varying", "infer-compiled", "train-compiled")
FIELDS = (
    "model",
    "mode",
    "pytorch_ms",
    "convtune_ms",
    "pytorch_first_s",
    "convtune_first_s",
    "ready_s",
    "pytorch_peak_mb",
    "convtune_peak_mb",
    "pytorch_error",
    "convtune_error",
    "correct",
    "pytorch_gpu_ms",
    "convtune_gpu_ms",
    "pytorch_conv_ms",
)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS, ROUND_S, VARYING_CALLS = 6, 0.05, 4
TIMING_LIMIT_S = 40


def load_models(file: str) -> dict:
    """As a real module, since `torch.compile` imports the modules that it traces."""
    sys.path.insert(0, str(Path(file).resolve().parent))
    return importlib.import_module(Path(file).stem).MODELS


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


class Side:
    """One way of running the model. Calling it takes a step, and gives the output and any gradients."""

    def __init__(self, spec, model, mode: str, fp32: bool, exact: bool = False) -> None:
        self.training = mode.startswith("train")
        self.autocast = self.training and not fp32
        self.dtype = torch.float32 if self.training or fp32 else torch.bfloat16
        self.model = copy.deepcopy(model).to(DEVICE, self.dtype).train(self.training)
        self.layout = spec.layout
        if spec.layout is not torch.contiguous_format:
            self.model.to(memory_format=spec.layout)
        self.run = self.step
        if mode.endswith("compiled") and not exact:
            torch._inductor.config.freezing = not self.training
            self.run = torch.compile(
                self.step, dynamic=False, mode=None if self.training else "reduce-overhead"
            )

    def step(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)

    def active(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def prepare(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(DEVICE, self.dtype).contiguous(memory_format=self.layout)

    def __call__(self, x: torch.Tensor) -> list[torch.Tensor]:
        with torch.set_grad_enabled(self.training), torch.autocast(DEVICE, torch.bfloat16, self.autocast):
            y = self.run(x)
        if not self.training:
            return [y]
        self.model.zero_grad()
        y.float().square().mean().backward()
        return [y.detach(), *(p.grad for p in self.model.parameters() if p.grad is not None)]


class ConvtuneSide(Side):
    def __init__(self, spec, model, mode: str, args: argparse.Namespace) -> None:
        super().__init__(spec, model, mode, args.fp32)
        self.enables = not args.convert_only
        fused_modes = ("infer", "varying", *["train"] * args.fuse_training)
        if args.convert_only or (mode in fused_modes and not args.enable_only):
            tuner.torch.convert(self.model, fuse=True, force=DEVICE == "cpu")

    def step(
        self, x: torch.Tensor
    ) -> torch.Tensor:  # code of its own, so that the sides share no compiled graph
        return self.model(x)

    @contextlib.contextmanager
    def active(self):
        if self.enables:
            tuner.torch.enable(force=DEVICE == "cpu")
        yield
        if self.enables:
            tuner.torch.disable()


def errors(found: list[torch.Tensor], exact: list[torch.Tensor]) -> list[float]:
    """The relative L2 distance of the output, and of each gradient that is not zero."""
    pairs = zip(found, exact, strict=True)
    return [float((a.double() - b).norm() / size) for a, b in pairs if (size := b.double().norm()) > 0]


def is_close(ours: list[float], theirs: list[float]) -> bool:
    """In bf16, rounding swamps some gradients on both sides. Each of the others counts on its own."""
    return ours[0] <= max(2 * theirs[0], 1e-3) and all(
        a <= 3 * b + 0.02 for a, b in zip(ours[1:], theirs[1:], strict=False) if b < 0.25
    )


def seconds(side: Side, inputs: list[torch.Tensor]) -> float:
    synchronize()
    start = time.perf_counter()
    for x in inputs:
        side(x)
    synchronize()
    return time.perf_counter() - start


def peak_mb(side: Side, x: torch.Tensor) -> int:
    if DEVICE == "cpu":
        return 0
    side.model.zero_grad()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    side(x)
    return (torch.cuda.max_memory_allocated() - before) >> 20


def warm_up(sides: dict[str, Side], given: torch.Tensor, exact: list[torch.Tensor]) -> dict:
    row, distances = {}, {}
    for name, side in sides.items():
        with side.active():
            row[f"{name}_first_s"] = round(seconds(side, [given]), 2)
            if name == "convtune":
                start = time.perf_counter()
                tuner.wait()
                row["ready_s"] = round(time.perf_counter() - start, 1)
            seconds(side, [given] * 2)
            distances[name] = errors(side(given), exact)
            row[f"{name}_error"] = float(f"{distances[name][0]:.3g}")
            row[f"{name}_peak_mb"] = peak_mb(side, given)
        torch.cuda.empty_cache()
    return row | {"correct": is_close(distances["convtune"], distances["pytorch"])}


def time_sides(spec, mode: str, sides: dict[str, Side], given: torch.Tensor) -> dict:
    times = {name: [] for name in sides}
    seconds(sides["pytorch"], [given])
    inputs = [given] * max(2, round(ROUND_S / seconds(sides["pytorch"], [given])))
    sizes = itertools.count(spec.shape[spec.varying_axis] + spec.varying_step, spec.varying_step)
    for turn in range(ROUNDS):
        for name, side in sorted(sides.items(), reverse=turn % 2 == 1):
            if (
                mode == "varying"
            ):  # sizes of its own, or a fallback would share cuDNN's plans with the other side
                shapes = [list(spec.shape) for _ in range(VARYING_CALLS)]
                for shape in shapes:
                    shape[spec.varying_axis] = next(sizes)
                inputs = [side.prepare(torch.randn(shape)) for shape in shapes]
            with side.active():
                side(given)
                times[name].append(seconds(side, inputs) * 1e3 / len(inputs))
    middle = statistics.mean if mode == "varying" else statistics.median  # a stall on a new size counts
    return {f"{name}_ms": round(middle(values), 3) for name, values in times.items()}


def operators_ms(profile: torch.profiler.profile) -> dict[str, float]:
    on_host = (each for each in profile.key_averages() if each.device_type.name == "CPU")
    ranked = sorted(on_host, key=lambda each: -each.self_device_time_total)
    return {
        each.key: round(each.self_device_time_total / 1e3, 3)
        for each in ranked
        if each.self_device_time_total
    }


def profile_sides(sides: dict[str, Side], given: torch.Tensor) -> dict:
    row = {"operators": {}}
    for name, side in sides.items():
        with side.active(), torch.profiler.profile() as profile:
            seconds(side, [given])
        events, row["operators"][name] = profile.events(), operators_ms(profile)
        busy_us = until = 0
        on_gpu = (each for each in events if each.device_type.name == "CUDA" and not each.is_user_annotation)
        for start, end in sorted((each.time_range.start, each.time_range.end) for each in on_gpu):
            busy_us += max(0, end - max(start, until))  # a kernel may start before its predecessor ends
            until = max(until, end)
        row[f"{name}_gpu_ms"] = round(busy_us / 1e3, 3)
        if name == "pytorch":
            convolutions = (
                each for each in events if each.name in ("aten::convolution", "aten::convolution_backward")
            )
            row["pytorch_conv_ms"] = round(sum(each.device_time_total for each in convolutions) / 1e3, 3)
    return row


def work(args: argparse.Namespace, name: str, mode: str, parent: Connection) -> None:
    import torch._inductor.config

    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 3
    spec = load_models(args.models)[name]
    torch.manual_seed(0)
    model, x = spec.build(), torch.randn(spec.shape)
    reference = Side(spec, model, mode, fp32=True, exact=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = reference(reference.prepare(x))
    del reference
    torch.cuda.empty_cache()
    torch.backends.cudnn.benchmark = args.cudnn_benchmark
    sides = {"pytorch": Side(spec, model, mode, args.fp32), "convtune": ConvtuneSide(spec, model, mode, args)}
    given = sides["pytorch"].prepare(x)
    parent.send(warm_up(sides, given, exact))
    parent.recv()
    with sides["convtune"].active():
        stop = time.monotonic() + args.settle
        while time.monotonic() < stop:
            seconds(sides["convtune"], [given] * 4)
    times = time_sides(spec, mode, sides, given)
    is_profiled = (args.profile or args.operators) and mode != "varying"
    parent.send(times | (profile_sides(sides, given) if is_profiled else {}))


def measure(args: argparse.Namespace, jobs: list[tuple[str, str]]):
    """Yields the row of each job that was warm by the deadline."""
    context, start = multiprocessing.get_context("spawn"), time.monotonic()
    workers, warm = {}, {}
    for job in jobs:
        ours, theirs = context.Pipe()
        workers[ours] = job, context.Process(target=work, args=(args, *job, theirs))
        workers[ours][1].start()
        theirs.close()
    pending = set(workers)
    while pending and (ready := wait(pending, max(0, start + args.deadline - time.monotonic()))):
        for pipe in ready:
            pending.remove(pipe)
            with contextlib.suppress(EOFError):
                warm[pipe] = pipe.recv()
            print(
                *workers[pipe][0],
                "warm" if pipe in warm else "FAILED",
                f"at {time.monotonic() - start:.0f} s",
                flush=True,
            )
    for pipe in pending:
        workers[pipe][1].kill()
        print(*workers[pipe][0], "FAILED: not warm by the deadline", flush=True)
    for pipe, (job, process) in workers.items():
        if pipe in warm:
            try:
                pipe.send(None)
                if not pipe.poll(TIMING_LIMIT_S + args.settle):
                    raise TimeoutError
                yield {"model": job[0], "mode": job[1], **warm[pipe], **pipe.recv()}
            except (EOFError, OSError) as problem:
                print(*job, f"FAILED: {problem!r}", flush=True)
        process.kill()
        process.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES[:3])
    parser.add_argument("--convert-only", action="store_true")
    parser.add_argument("--enable-only", action="store_true")
    parser.add_argument("--fuse-training", action="store_true")
    parser.add_argument("--settle", type=float, default=0)
    parser.add_argument("--fp32", action="store_true")
    parser.add_argument("--cudnn-benchmark", action="store_true")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--operators", type=Path)
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--deadline", type=float, default=200, help="seconds for warming up")
    args = parser.parse_args()
    models = load_models(args.models)
    jobs = [
        (name, mode)
        for mode in args.modes
        for name, spec in models.items()
        if mode in spec.modes and name in (args.only or models)
    ]
    rows = []
    for row in measure(args, jobs):
        rows.append(row)
        if (operators := row.pop("operators", None)) and args.operators:
            with args.operators.open("a") as file:
                print(json.dumps({"model": row["model"], "mode": row["mode"], **operators}), file=file)
        print(
            f"{row['model']:20} {row['mode']:15} {row['pytorch_ms']:7.2f} ms"
            f" {row['pytorch_ms'] / row['convtune_ms']:5.2f}x, first step {row['convtune_first_s']:5.1f} s"
            f" against {row['pytorch_first_s']:5.1f}{'' if row['correct'] else ', WRONG'}",
            flush=True,
        )
        if args.csv:
            with args.csv.open("w", newline="") as file:
                writer = csv.DictWriter(file, FIELDS)
                writer.writeheader()
                writer.writerows(rows)
    for mode in args.modes:
        if speedups := [row["pytorch_ms"] / row["convtune_ms"] for row in rows if row["mode"] == mode]:
            print(
                f"{mode}: {len(speedups)} models, geomean {statistics.geometric_mean(speedups):.2f}"
                f" worst {min(speedups):.2f}"
            )
    return 0 if len(rows) == len(jobs) and all(row["correct"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
