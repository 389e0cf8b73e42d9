"""Checks configs against PyTorch's result on a call's own operands, and times both, in one short burst.

All results are scratch, and operands that a call updates are cloned, so the job sees none of it.
"""

import contextlib
import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuner.log import log
from tuner.runtime.adaptive import scheduler
from tuner.runtime.call import Arrays, BoundCall, Call
from tuner.runtime.rounds import Measurement
from tuner.select.choice import Solution
from tuner.settings import Settings
from tuner.torch import native, scope

# Between two kernels that are both right, relative to the result's norm. Each rounds in its own way.
LIMITS = {"bf16": 2e-2, "fp16": 4e-3, "tf32": 4e-3, "fp32": 2e-4}
SAMPLES = 3
SAMPLE_US, MAX_RUNS = 30, 3  # a short kernel runs several times in a sample, since events cost microseconds
STEADY_RATIO, STEADY_US = 1.15, 1.0  # how far the median sample may lie above the least
MEMORY_RATIO = 6  # scratch takes about twice the operands' bytes, and must leave the job plenty
# The GPU spins this much longer than the last sample took to enqueue. If that is too short, it is retaken.
SPIN_RATIO, MAX_TRIES, CYCLES_PER_US = 1.4, 3, 2000
FIRST_HOST_US, MAX_HOST_US = 80, 3000

Run = Callable[[], object]


def has_room(call: Call) -> bool:
    """The driver is slow to ask, so PyTorch's cache is asked first."""
    stats = torch.cuda.memory_stats_as_nested_dict(call.ordinal)
    cached_bytes = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
    lacking_bytes = MEMORY_RATIO * call.problem.total_bytes - cached_bytes
    return lacking_bytes < 0 or lacking_bytes < torch.cuda.mem_get_info(call.ordinal)[0]


@contextlib.contextmanager
def idle_gpu(call: Call) -> Iterator[None]:
    """Waiting for the job's own work costs the job nothing."""
    with torch.cuda.device(call.ordinal), call.context.beside_captures():
        start_s = time.perf_counter()
        torch.cuda.current_stream().synchronize()
        scheduler.budget.excused_s += time.perf_counter() - start_s
        yield


def sample_us(sides: Sequence[Run], runs: int) -> list[list[float]]:
    """The sides take turns. The GPU spins while each sample is enqueued, so the host's time is not in it."""
    events: list[list[tuple[torch.cuda.Event, ...]]] = [[] for _ in sides]
    stream, host_us = torch.cuda.current_stream(), [FIRST_HOST_US * (runs + 1.0)] * len(sides)
    for _, (index, run) in itertools.product(range(SAMPLES), enumerate(sides)):
        for _ in range(MAX_TRIES):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(round(CYCLES_PER_US * SPIN_RATIO * host_us[index]))
            start_s = time.perf_counter()
            start.record(stream)
            for _ in range(runs):
                run()
            end.record(stream)
            was_spinning = not start.query()
            host_us[index] = min(MAX_HOST_US, 1e6 * (time.perf_counter() - start_s))
            if was_spinning:
                break
        events[index].append((start, end))
    stream.synchronize()
    return [[1e3 * start.elapsed_time(end) / runs for start, end in pairs] for pairs in events]


def _distances(found: Arrays, expected: Arrays, names: Sequence[str], orders: Sequence[float]) -> Any:
    """For each order, two norms over all these results: of their difference, and of what is expected."""
    dtype = torch.promote_types(expected[names[0]].dtype, torch.float32)
    compared = [values for name in names for values in (found[name] - expected[name], expected[name])]
    norms = [torch.linalg.vector_norm(values, order, dtype=dtype) for order in orders for values in compared]
    return np.linalg.norm(np.reshape(torch.stack(norms).tolist(), (len(orders), len(names), 2)), axis=1)


def _agrees(call: Call, ours: Arrays, theirs: Arrays, exact: Callable[[], Arrays]) -> bool | None:
    """None if these operands could not show a mistake. Sums that cancel magnify any rounding, so before a
    config is called wrong, both sides are held against float64."""
    problem = call.problem
    limit = LIMITS["tf32" if getattr(problem, "tf32", False) else problem.dtype]
    # A norm's small results are judged together, since a mean or a bias's gradient may be all but zero.
    groups: dict[object, list[str]] = defaultdict(list)
    for name in (name for name in problem.written if name in theirs):
        groups[name == problem.result or theirs[name].numel()].append(name)
    # A norm's activation may round a single value to the other side of its kink.
    orders = [2, math.inf] if problem.operation == "conv" else [2]
    for names in groups.values():
        distances, sizes = _distances(ours, theirs, names, orders).T
        if not all(0 < size < math.inf for size in sizes):
            return None
        allowed = limit * sizes * [1, 2][: len(orders)]  # single values stray further than their mean
        if not all(distances <= allowed):
            our_errors, their_errors = (
                _distances(side, exact(), names, orders)[:, 0] for side in (ours, theirs)
            )
            if not all(our_errors <= 3 * their_errors + allowed):
                return False
    return True


class Burst:
    """`pytorch` computes the call's results from arrays like `arrays`."""

    def __init__(
        self, call: Call, arrays: Arrays, momentum: float, pytorch: Callable[[Arrays], Arrays]
    ) -> None:
        self._call, self._arrays, self._momentum, self._pytorch = call, arrays, momentum, pytorch
        self._first_call_s = 0.0

    def _operands(self) -> dict[str, Tensor]:
        return {**self._arrays, **{name: self._arrays[name].clone() for name in self._call.problem.updated}}

    def _by_pytorch(self, operands: Arrays) -> Arrays:
        return {**{name: operands[name] for name in self._call.problem.updated}, **self._pytorch(operands)}

    def _check(self, configs: Sequence[Solution], settings: Settings) -> dict[int, Run | None]:
        """For each config that could be judged, by its index: what runs it, or None if it was wrong."""
        call, start_s = self._call, time.perf_counter()
        theirs = self._by_pytorch(self._operands())
        self._first_call_s = time.perf_counter() - start_s
        exact = cache(lambda: self._by_pytorch({name: t.double() for name, t in self._operands().items()}))
        results = {name: call.allocator(call.results[name])() for name in call.problem.results}
        checked: dict[int, Run | None] = {}
        for index, config in enumerate(configs):
            # A config that writes nothing must not pass on what an earlier one left.
            given = self._operands() | {name: result.fill_(math.nan) for name, result in results.items()}
            try:
                run = partial(BoundCall(call, config, settings), given, self._momentum)
                ours = run()
            except Exception as error:  # libraries raise what they like, and a workspace may not fit
                log.info("%s: %s is not measured: %s", call.problem, config.solver, str(error))
                continue
            if (is_right := _agrees(call, ours, theirs, exact)) is None:
                return {}
            checked[index] = run if is_right else None
        return checked

    def _time(self, checked: dict[int, Run | None], count: int) -> Measurement:
        right = {index: run for index, run in checked.items() if run}
        sides: list[Run] = [partial(self._pytorch, self._operands()), *right.values()]
        runs = max(1, min(MAX_RUNS, round(SAMPLE_US / self._call.problem.floor_us(self._call.device))))
        samples = sample_us(sides, runs)
        is_steady = all(statistics.median(us) <= STEADY_RATIO * min(us) + STEADY_US for us in samples)
        # Another process on the GPU only ever adds time, so the least sample is the truest.
        pytorch_us, *ours_us = map(min, samples)
        found = dict.fromkeys(checked) | dict(zip(right, ours_us, strict=True))
        times_us = [found.get(index, math.inf) for index in range(count)]
        return Measurement(times_us, pytorch_us, is_steady, self._first_call_s)

    def measure(self, configs: Sequence[Solution], settings: Settings) -> Measurement | None:
        """None where the job could notice: in a graph capture or a profile, or short of memory."""
        call = self._call
        forbids_waiting = call.ordinal is not None and torch.cuda.get_sync_debug_mode()
        if forbids_waiting or torch._C._autograd._profiler_enabled() or call.is_capturing():
            return None
        try:
            if not has_room(call):  # which raises under a pluggable allocator
                return None
            with (
                idle_gpu(call),
                native.unobserved(),
                scope.paused(),
                torch.no_grad(),
                torch._C._DisableAutocast(),
            ):
                checked = self._check(configs, settings)
                return self._time(checked, len(configs)) if checked else None
        except Exception as error:  # out of memory, say. A fault of the GPU's shows in the call itself
            log.info("%s is not measured: %s", call.problem, str(error))
            return None
