"""Times a model with and without convtune, as a whole and problem by problem."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from torch import nn

from solvers.cuda import pool
from solvers.problem import Problem
from tuner.reports.benchmark import run_benchmark
from tuner.runtime.call import Call
from tuner.torch import fusion, layers, override, scope, steps, survey

_ROUNDS = 5
_ROUND_S = 0.05
# All of a module that converting changes.
_CONVERSION = ("_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called", *fusion.ATTRIBUTES)


@dataclass(frozen=True)
class Row:
    """One problem. Its times are for one call with its epilogue, or None if they cannot be measured."""

    problem: Problem
    calls: int  # in a step
    pytorch_us: float | None
    convtune_us: float | None
    solver: str  # "pytorch" where PyTorch's kernel runs
    source: str  # the solution's, or the reason why PyTorch runs it
    fused: tuple[str, ...]
    not_fused: str  # why no more is


@dataclass(frozen=True, repr=False)
class Benchmark:
    """The wall time of a step, and its problems with the most costly first. It prints as a table."""

    pytorch_ms: float
    convtune_ms: float
    rows: tuple[Row, ...]

    @property
    def speedup(self) -> float:
        return self.pytorch_ms / self.convtune_ms

    def __repr__(self) -> str:
        numbers = [Column(name, justify="right") for name in ("calls", "PyTorch us", "convtune us")]
        table = Table("problem", *numbers, "solver", "fused", "why no more", box=None, pad_edge=False)
        for row in self.rows:
            times = [f"{us:.1f}" if us else "-" for us in (row.pytorch_us, row.convtune_us)]
            fused = " ".join(row.fused) or "-"
            cells = row.problem, row.calls, *times, f"{row.solver} ({row.source})", fused, row.not_fused
            table.add_row(*[Text(str(cell)) for cell in cells])
        console = Console(width=10_000, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(table)
        step = f"a step takes {self.pytorch_ms:.2f} ms with PyTorch, {self.convtune_ms:.2f} ms with convtune"
        return "\n".join([*map(str.rstrip, captured.get().splitlines()), f"{step}: {self.speedup:.2f}x"])


def _remembered(model: nn.Module, names: Sequence[str] = fusion.ATTRIBUTES) -> Callable[[], None]:
    """What brings these attributes of the model and the process's level back to how they are now."""
    level, restore_model = scope.process_level(), steps.remembered(model, names)

    def restore() -> None:
        restore_model()
        override.set_process_level(level)

    return restore


@contextlib.contextmanager
def _sides(model: nn.Module, level: int) -> Iterator[tuple[Callable[[], None], Callable[[], None]]]:
    """What switches to plain PyTorch, and what to convtune. A copy would double the model's memory."""
    restore = _remembered(model, _CONVERSION)
    try:
        fusion.unfuse(model)
        layers.revert(model)
        override.set_process_level(scope.OFF)
        to_pytorch = _remembered(model)
        override.set_process_level(level)
        fusion.fuse(model)
        yield to_pytorch, _remembered(model)
    finally:
        restore()


def _seconds(step: Callable[[], None], count: int, ordinals: set[int]) -> float:
    def synchronize() -> None:
        for ordinal in ordinals:
            torch.cuda.synchronize(ordinal)

    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    synchronize()
    return (time.perf_counter() - start) / count


def _steps_ms(
    step: Callable[[], None], sides: Sequence[Callable[[], None]], ordinals: set[int]
) -> list[float]:
    """The sides take turns, so that a change of clocks or load meets both."""
    counts, samples = [], [list[float]() for _ in sides]
    for switch in sides:
        switch()
        for _ in range(2):  # a shape that comes again earns a better kernel
            step()
            pool.wait()
        counts.append(max(1, round(_ROUND_S / _seconds(step, 2, ordinals))))
        pool.wait()
    for _ in range(_ROUNDS):
        for switch, count, times in zip(sides, counts, samples, strict=True):
            switch()
            times.append(1e3 * _seconds(step, count, ordinals))
    return [statistics.median(times) for times in samples]


def _fused_parts(call: Call) -> tuple[str, ...]:
    problem: Any = call.problem
    parts = {"residual": problem.residual, problem.activation: problem.activation}
    if problem.operation == "conv":
        words = {"scale": "scale", "bias": "bias", "mean": "norm"}
        parts = (
            {"padding": problem.is_padded_unevenly}
            | {words[name]: name in call.operands for name in words}
            | parts
        )
    return tuple(name for name, is_there in parts.items() if is_there)


def _rows(calls: Sequence[survey.LayerCall], force: bool) -> tuple[Row, ...]:
    groups: dict[tuple[int | None, Problem], list[survey.LayerCall]] = defaultdict(list)
    for call in calls:
        groups[call.call.ordinal, call.call.problem].append(call)
    rows = []
    for ordinal in {ordinal for ordinal, _ in groups}:
        problems = [problem for place, problem in groups if place == ordinal]
        for problem, timed in zip(problems, run_benchmark(problems, ordinal, 1, True), strict=True):
            group = groups[ordinal, problem]
            placed = survey.placement("", group[0].call, force)
            fused = tuple(dict.fromkeys(part for call in group for part in _fused_parts(call.call)))
            remarks = "; ".join(dict.fromkeys(call.remark for call in group if call.remark))
            times = timed["torch_us"], timed["time_us"]
            rows.append(Row(problem, len(group), *times, placed.solver, placed.source, fused, remarks))
    return tuple(sorted(rows, key=lambda row: -row.calls * (row.pytorch_us or row.convtune_us or 0)))


class _Function(nn.Module):
    """A callable as a model, whose parts are the modules that it calls."""

    def __init__(self, function: Callable[..., Any], parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts, self.forward = nn.ModuleList(parts), partial(function)
        self.training = any(part.training for part in parts)

    def _call_impl(self, *inputs: Any, **named_inputs: Any) -> Any:
        """This keeps it from being fused as a whole, which the function would not be either."""
        return super()._call_impl(*inputs, **named_inputs)


def _as_model(function: Any, inputs: Sequence[Any], named_inputs: Mapping[str, Any]) -> nn.Module:
    """Calls the function once to see which modules it uses, and leaves each as it was."""
    parts: list[nn.Module] = []
    members: set[int] = set()

    def note(module: Any, _inputs: Any = None) -> None:
        if isinstance(module, nn.Module) and type(module) is not _Function and id(module) not in members:
            stack.enter_context(steps.stepping(module, (), {}))
            parts.append(module)
            members.update(map(id, module.modules()))

    with contextlib.ExitStack() as stack, scope.paused():
        step = stack.enter_context(steps.stepping(_Function(function, ()), inputs, named_inputs))
        note(getattr(function, "__self__", None))
        with nn.modules.module.register_module_forward_pre_hook(note):
            step()
    return _Function(function, parts)


def compare(function: Any, inputs: Sequence[Any], named_inputs: Mapping[str, Any]) -> Benchmark:
    model = function if isinstance(function, nn.Module) else _as_model(function, inputs, named_inputs)
    force = scope.FORCED in (scope.process_level(), *map(scope.level_of, model.modules()))
    with _sides(model, scope.FORCED if force else scope.ON) as sides:
        calls = survey.calls(model, inputs, named_inputs, fuse=True)
        ordinals = {call.call.ordinal for call in calls if call.call.ordinal is not None}
        with steps.stepping(model, inputs, named_inputs) as step:
            pytorch_ms, convtune_ms = _steps_ms(step, sides, ordinals)
    if model.training and torch.is_grad_enabled():
        calls = [
            call._replace(remark="a gradient is needed") if call.call.problem.operation == "conv" else call
            for call in calls
        ]
    return Benchmark(pytorch_ms, convtune_ms, _rows(calls, force))
