"""Checks configs against PyTorch's result on a call's own operands, and times both, in one short burst.

All results are scratch, and operands that a call updates are cloned, so the job sees none of it.
"""

import contextlib
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from tuner.log import log
from tuner.runtime.adaptive import Measurement, scheduler
from tuner.runtime.call import Arrays, BoundCall, Call
from tuner.select.choice import Solution
from tuner.settings import Settings
from tuner.torch import native, scope

# Between two kernels that are both right, relative to the result's norm. Each rounds in its own way.
LIMITS = {"bf16": 2e-2, "fp16": 4e-3, "tf32": 4e-3, "fp32": 2e-4}
SAMPLES = 3
SAMPLE_US, MAX_RUNS = 60, 6  # a short kernel runs several times in a sample, since events cost microseconds
STEADY_RATIO, STEADY_US = 1.15, 1.0  # how far the median sample may lie above the least
MEMORY_RATIO = 6  # scratch takes about twice the operands' bytes, and must leave the job plenty
CYCLES_PER_US = 2000

Run = Callable[[], object]


def has_room(call: Call) -> bool:
    cached_bytes = torch.cuda.memory_reserved(call.ordinal) - torch.cuda.memory_allocated(call.ordinal)
    return torch.cuda.mem_get_info(call.ordinal)[0] + cached_bytes > MEMORY_RATIO * call.problem.total_bytes


@contextlib.contextmanager
def idle_gpu(call: Call) -> Iterator[None]:
    """Waiting for the job's own work costs the job nothing, so the budget is charged from here on."""
    with torch.cuda.device(call.ordinal), call.context.beside_captures():
        torch.cuda.current_stream().synchronize()
        yield


def sample_us(sides: Sequence[Run], runs: int) -> list[list[float]]:
    """The sides take turns. The GPU spins while each sample is enqueued, so the host's time is not in it."""
    events: list[list[tuple[torch.cuda.Event, ...]]] = [[] for _ in sides]
    for _ in range(SAMPLES):
        for run, pairs in zip(sides, events, strict=True):
            for spin_us in (60, 240, 1000):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                torch.cuda._sleep(CYCLES_PER_US * spin_us * (runs + 1))
                start.record()
                for _ in range(runs):
                    run()
                end.record()
                if not start.query():
                    break
            pairs.append((start, end))
    torch.cuda.current_stream().synchronize()
    return [[1e3 * start.elapsed_time(end) / runs for start, end in pairs] for pairs in events]


def _distances(found: Arrays, expected: Arrays, names: Sequence[str], order: float) -> list[float]:
    """Each as a norm over all these results: of their difference, and of what is expected."""
    dtype = torch.promote_types(expected[names[0]].dtype, torch.float32)
    norm = partial(torch.linalg.vector_norm, ord=order, dtype=dtype)
    norms = [norm(values) for name in names for values in (found[name] - expected[name], expected[name])]
    listed = torch.stack(norms).tolist()
    return [math.hypot(*listed[::2]), math.hypot(*listed[1::2])]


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
    orders = {2: limit, math.inf: 2 * limit} if problem.operation == "conv" else {2: limit}
    for names in groups.values():
        for order, allowed in orders.items():
            distance, size = _distances(ours, theirs, names, order)
            if not 0 < size < math.inf:
                return None
            if not distance <= allowed * size:
                our_error, _ = _distances(ours, exact(), names, order)
                their_error, _ = _distances(theirs, exact(), names, order)
                if not our_error <= 3 * their_error + allowed * size:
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
        return Measurement([found.get(index, math.inf) for index in range(count)], pytorch_us, is_steady)

    def measure(self, configs: Sequence[Solution], settings: Settings) -> Measurement | None:
        """None where the job could notice: in a graph capture or a profile, or short of memory."""
        call = self._call
        forbids_waiting = call.ordinal is not None and torch.cuda.get_sync_debug_mode()
        if (
            forbids_waiting
            or torch._C._autograd._profiler_enabled()
            or call.is_capturing()
            or not has_room(call)
        ):
            return None
        with (
            idle_gpu(call),
            native.unobserved(),
            scope.paused(),
            torch.no_grad(),
            torch._C._DisableAutocast(),
        ):
            start_s = time.perf_counter()
            try:
                checked = self._check(configs, settings)
                return self._time(checked, len(configs)) if checked else None
            except Exception as error:  # out of memory, say. A fault of the GPU's shows in the call itself
                log.info("%s is not measured: %s", call.problem, str(error))
                return None
            finally:
                scheduler.charge(time.perf_counter() - start_s, self._first_call_s)
