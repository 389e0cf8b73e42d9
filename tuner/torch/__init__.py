"""convtune for PyTorch models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from solvers.problem import Problem
from tuner.runtime import table
from tuner.torch import fusion, inductor, layers, override, scope, survey
from tuner.torch import saved as saved
from tuner.torch.survey import Placement

if TYPE_CHECKING:
    from tuner.torch.comparison import Benchmark

__all__ = [
    "Placement",
    "Usage",
    "benchmark",
    "convert",
    "disable",
    "enable",
    "placements",
    "problems",
    "revert",
    "usage",
]

Model = TypeVar("Model", bound=nn.Module)


def _check(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def enable(force: bool = False, fuse: bool = False) -> None:
    """Make every convolution in the process use convtune, whoever calls it.

    `force` uses convtune's kernels wherever they can run, on the CPU too, and waits for the compiler.
    `fuse` fuses every model as it is first called, as `convert` does for one.
    """
    override.set_process_level(max(scope.process_level(), scope.FORCED if force else scope.ON))
    inductor.install()
    if fuse:
        fusion.fuse_every_model()


def disable() -> None:
    """Undo `enable`. Converted models stay converted."""
    override.set_process_level(scope.OFF)
    inductor.uninstall()
    fusion.stop_fusing_every_model()


@dataclass(frozen=True)
class Usage:
    """`source` is a solution's, or why PyTorch ran it. What convtune cannot describe has no problem."""

    problem: Problem | None
    calls: int
    solver: str  # "pytorch" for PyTorch's own kernel
    source: str
    pytorch_us: float | None = None  # of one call, and None until measured
    convtune_us: float | None = None

    def __str__(self) -> str:
        return f"{self.calls:8}  {self.problem or '-'}  {self.solver} ({self.source})"


def usage() -> list[Usage]:
    """What has run so far, the most called first. Each gradient counts as a call."""
    rows = []
    for use, calls in table.usage().most_common():
        solver, convtune_us, pytorch_us = table.times.get(use.key, (None, None, None))
        is_timed = use.solver in (solver, "pytorch")
        problem = Problem.from_key(use.key) if use.key else None
        rows.append(
            Usage(problem, calls, use.solver, use.source, pytorch_us, convtune_us if is_timed else None)
        )
    return rows


def convert(model: Model, *, fuse: bool = False, force: bool = False) -> Model:
    """Make this model's convolutions use convtune, in place, and return it.

    `fuse` also fuses convolutions and norms with what surrounds them. `force` is as in `enable`.
    """
    _check(model)
    layers.convert(model, scope.FORCED if force else scope.ON)
    if fuse:
        fusion.fuse(model)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place, and return the model."""
    _check(model)
    fusion.unfuse(model)
    layers.revert(model)
    return model


def problems(model: nn.Module, /, *inputs: Any, fuse: bool = False, **named_inputs: Any) -> list[Problem]:
    """The distinct problems that the converted model would look up for these inputs, here and now.

    Call it under the same autocast and gradient mode. A model in training mode adds its backward pass.
    The model is left as it was, converted or not. `fuse` asks about one that is not fused yet.
    """
    _check(model)
    return list(dict.fromkeys(call.problem for _, call, _ in survey.calls(model, inputs, named_inputs, fuse)))


def placements(model: nn.Module, /, *inputs: Any, fuse: bool = False, **named_inputs: Any) -> list[Placement]:
    """What would run each problem of each layer, and why. The arguments are those of `problems`."""
    _check(model)
    names = {module: name for name, module in model.named_modules()}

    def is_forced(layer: nn.Module) -> bool:
        return scope.FORCED in (scope.process_level(), scope.level_of(layer) or scope.level_of(model))

    calls = survey.calls(model, inputs, named_inputs, fuse)
    return list(
        dict.fromkeys(survey.placement(names[layer], call, is_forced(layer)) for layer, call, _ in calls)
    )


def benchmark(function: Callable[..., Any], /, *inputs: Any, **named_inputs: Any) -> "Benchmark":
    """Time a step of a model, or of any function that calls models, with and without convtune.

    The result has each problem too, and prints as a table.
    Call it under the autocast and gradient mode of the real run. The model is left as it was.
    """
    from tuner.torch import comparison  # which loads the whole of measuring

    if not callable(function):
        raise TypeError(f"function must be a model or another callable, not {type(function).__name__}")
    return comparison.compare(function, inputs, named_inputs)
