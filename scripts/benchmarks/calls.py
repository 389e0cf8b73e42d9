"""The host's cost of a warm call and of a new shape, and kernels and memory over many lengths, on a GPU.

Usage: python scripts/benchmarks/calls.py [warm] [new] [lengths] [--lengths N]
"""

import argparse
import itertools
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2]))

import torch
from torch import Tensor

import tuner
from scripts.benchmarks.models import MODELS
from solvers.cuda.context import context_of

ROUNDS, CALLS_PER_ROUND = 15, 50  # few enough launches never to fill the driver's queue
NEW_SIZES = 100
LAYERS = list(itertools.product((1, 3), (torch.channels_last, torch.contiguous_format)))
Rows = Iterator[dict[str, Any]]


def operands(taps: int, layout: torch.memory_format, width: int = 16, channels: int = 64) -> list[Tensor]:
    shapes = (2, channels, 16, width), (channels, channels, taps, taps)
    return [torch.zeros(shape, dtype=torch.half, device="cuda").to(memory_format=layout) for shape in shapes]


def host_us(call: Callable[[], object], is_enabled: bool, count: int = 1) -> float:
    """The mean time to enqueue one, starting from an idle GPU."""
    tuner.torch.enable() if is_enabled else tuner.torch.disable()
    torch.cuda.synchronize()
    start_s = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start_s) * 1e6 / count


def warm_row(taps: int, layout: torch.memory_format) -> dict[str, Any]:
    x, w = operands(taps, layout)
    leaves = [each.clone().requires_grad_() for each in (x, w)]
    forward = partial(torch.conv2d, x, w, padding=taps // 2)

    def step() -> object:
        return torch.autograd.grad(torch.conv2d(*leaves, padding=taps // 2), leaves, x)

    sides = {
        "torch_forward_us": (forward, False),
        "forward_us": (forward, True),
        "conv_forward_us": (partial(tuner.conv_forward, x, w, padding=taps // 2), False),
        "torch_step_us": (step, False),
        "step_us": (step, True),
    }
    for side in sides.values():
        host_us(*side)
        tuner.wait()
    rounds = [{name: host_us(*side, CALLS_PER_ROUND) for name, side in sides.items()} for _ in range(ROUNDS)]
    times_us = {name: round(statistics.median(each[name] for each in rounds), 1) for name in sides}
    ratios = {
        f"{name}_ratio": round(times_us[f"{name}_us"] / times_us[f"torch_{name.removeprefix('conv_')}_us"], 2)
        for name in ("forward", "step", "conv_forward")
    }
    return {"part": "warm", "taps": taps, "layout": str(layout), **times_us, **ratios}


def warm(_: argparse.Namespace) -> Rows:
    return itertools.starmap(warm_row, LAYERS)


def new(_: argparse.Namespace) -> Rows:
    """Widths that neither side has seen, of layers that have run at another."""
    torch.empty(2**28, dtype=torch.uint8, device="cuda")  # what is timed is not the allocator's growth
    times_us: dict[bool, list[float]] = {True: [], False: []}
    for taps, layout in LAYERS:
        widths = random.Random(0).sample(range(24, 400), NEW_SIZES + 1)
        for width, is_enabled in itertools.product(widths, times_us):
            call = partial(torch.conv2d, *operands(taps, layout, width, 128), padding=taps // 2)
            time_us = host_us(call, is_enabled)
            if tuner.wait(0) and width != widths[0]:
                times_us[is_enabled].append(time_us)
            tuner.wait()
    for is_enabled, found in times_us.items():
        percentiles = statistics.quantiles(found, n=100)
        spread = {"median_us": round(percentiles[49]), "p99_us": round(percentiles[98])}
        yield {"part": "new", "side": "convtune" if is_enabled else "pytorch", "shapes": len(found), **spread}


@torch.no_grad()
def lengths(arguments: argparse.Namespace) -> Rows:
    """Kernels and resident memory after the vocoder's first request, and after each fifth of the others."""
    model, draw = MODELS["vocoder"].build().cuda().bfloat16().eval(), random.Random(0)
    earlier, served = len(context_of(0).functions), 0
    tuner.torch.enable()
    for count in (1, *[arguments.lengths // 5] * 5):
        for _ in range(count):
            model(torch.zeros(1, draw.randrange(50, 1500), 80, device="cuda", dtype=torch.bfloat16))
            tuner.wait()
        served, kernels = served + count, len(context_of(0).functions) - earlier
        resident_mb = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20
        yield {"part": "lengths", "lengths": served, "kernels": kernels, "resident_mb": resident_mb}


def main() -> None:
    parts = {"warm": warm, "new": new, "lengths": lengths}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", type=parts.get, help="default: all three")
    parser.add_argument("--lengths", type=int, default=1000)
    arguments = parser.parse_args()
    if None in arguments.parts:
        parser.error(f"the parts are {', '.join(parts)}")
    for part in arguments.parts or parts.values():
        for row in part(arguments):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
