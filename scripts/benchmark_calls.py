"""The host's cost of a warm call and of the first on a new shape, and its memory over many shapes.

Usage: python scripts/benchmark_calls.py [warm] [first] [memory] [--shapes N]
"""

import argparse
import copy
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from torch import Tensor

import tuner

ROOT = Path(__file__).parents[1]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS, CALLS_PER_ROUND = 15, 100  # few enough launches never to fill the driver's queue
NEW_SHAPES = 40
Rows = Iterator[dict[str, Any]]


def layer(n: int, c: int, k: int, size: tuple[int, int], taps: int, channels_last: bool) -> tuner.Problem:
    geometry: dict[str, Any] = {"input": size, "filter": (taps, taps), "pad": (taps // 2,) * 2}
    return tuner.Problem(dtype="fp16", channels_last=channels_last, n=n, c=c, k=k, **geometry)


def operands(problem: tuner.Problem) -> list[Tensor]:
    layout = torch.channels_last if problem.channels_last else torch.contiguous_format
    shapes = (problem.shape(name)[:2] + problem.shape(name)[3:] for name in "xw")
    return [
        torch.empty(shape, dtype=torch.half, device=DEVICE, memory_format=layout).zero_() for shape in shapes
    ]


def host_us(calls: list[Callable[[], object]]) -> float:
    """The mean time to enqueue one, starting from an idle GPU."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    start_s = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start_s) * 1e6 / len(calls)


def warm_row(problem: tuner.Problem) -> dict[str, Any]:
    pad, sets = problem.pad[-1], [operands(problem) for _ in range(10)] * (CALLS_PER_ROUND // 10)
    module = torch.nn.Conv2d(problem.c, problem.k, problem.filter[-1], padding=pad, bias=False)
    module.weight = torch.nn.Parameter(sets[0][1], requires_grad=False)
    converted = tuner.torch.convert(copy.deepcopy(module), force=True)
    sides: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "host_us": lambda x, w: tuner.conv_forward(x, w, padding=pad),
        "torch_host_us": lambda x, w: torch.conv2d(x, w, padding=pad),
        "layer_host_us": lambda x, w: converted(x),
        "torch_layer_host_us": lambda x, w: module(x),
    }
    calls = {name: [partial(side, *each) for each in sets] for name, side in sides.items()}
    rounds = [{name: host_us(each) for name, each in calls.items()} for _ in range(ROUNDS)]
    times_us = {name: statistics.median(each[name] for each in rounds) for name in sides}
    ratio = times_us["host_us"] / times_us["torch_host_us"]
    steps = len(tuner.find(problem)[0].plan.steps)
    return {
        "part": "warm",
        "key": problem.key,
        "steps": steps,
        **times_us,
        "ratio": ratio,
        "met": ratio <= 1.5,
    }


def warm(_: argparse.Namespace) -> Rows:
    for taps, channels_last in itertools.product((1, 3), (True, False)):
        yield warm_row(layer(2, 64, 64, (16, 16), taps, channels_last))


def compile_elsewhere(problems: Iterable[tuner.Problem]) -> None:
    """Another process fills the kernel cache, so that this one meets new shapes and compiles nothing."""
    if DEVICE == "cuda":
        keys = "\n".join(map(str, problems))
        subprocess.run(
            [sys.executable, "-m", "tuner", "compile", "-"], input=keys, text=True, cwd=ROOT, check=True
        )


def first(_: argparse.Namespace) -> Rows:
    draw = random.Random(0).choice
    problems = {
        layer(
            draw(range(1, 33)),
            *(draw((64, 128, 256, 512)) for _ in "ck"),
            size,
            draw((1, 3)),
            draw((True, False)),
        ): None
        for size in ((side, side + 1) for side in range(8, 9 + NEW_SHAPES))
    }
    compile_elsewhere(problems)
    times_us = []
    for problem in problems:
        x, w = operands(problem)
        torch.empty(2**28, dtype=torch.uint8, device=DEVICE)  # what is timed is not the allocator's growth
        times_us.append(host_us([partial(tuner.conv_forward, x, w, padding=problem.pad[-1])]))
    very_first_us, *later_us = times_us
    median_us = statistics.median(later_us)
    spread = {"median_us": median_us, "worst_us": max(later_us), "very_first_us": very_first_us}
    yield {"part": "first", "shapes": len(later_us), **spread, "met": median_us < 5000}


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def memory(arguments: argparse.Namespace) -> Rows:
    """Resident memory after each fifth of the shapes. The caches should be full by half way."""

    def problems() -> Iterator[tuner.Problem]:
        sides = range(4, 54)
        every = (
            layer(n, 16, 16, size, 3, True)
            for n in itertools.count(1)
            for size in itertools.product(sides, sides)
        )
        return itertools.islice(every, arguments.shapes)

    compile_elsewhere(problems())
    sizes_mb, remaining = [resident_mb()], problems()
    for _ in range(5):
        for problem in itertools.islice(remaining, arguments.shapes // 5):
            tuner.conv_forward(*operands(problem), padding=1)
        sizes_mb.append(resident_mb())
    yield {
        "part": "memory",
        "shapes": arguments.shapes,
        "resident_mb": sizes_mb,
        "met": sizes_mb[5] - sizes_mb[3] < 5,
    }


def main(words: list[str] | None = None) -> int:
    parts = {"warm": warm, "first": first, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", type=parts.get, help="default: all three")
    parser.add_argument("--shapes", type=int, default=10_000)
    arguments, passed = parser.parse_args(words), True
    if None in arguments.parts:
        parser.error(f"the parts are {', '.join(parts)}")
    torch.backends.cudnn.benchmark = True
    for part in arguments.parts or parts.values():
        for row in part(arguments):
            print(json.dumps(row), flush=True)
            passed &= row["met"]
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
