"""The work that crosses to a worker. Jobs are plain data, and can start again from their trials."""

from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from perfdb import Trial
from solvers.caching import cached_property
from solvers.ops.conv import Conv
from solvers.ops.norm import Norm
from solvers.problem import Problem
from solvers.solver import Config, Solver

HANG_TIMEOUT_S = 10.0

Identity = tuple[Any, ...]
# A job yields the compilations that it waits for, and other jobs use the device meanwhile.
Steps = Generator[list[Future[None]], None, Any]


@dataclass(frozen=True, eq=False)
class Candidate:
    solver: Solver
    config: Config

    @cached_property
    def identity(self) -> Identity:
        """The same as that of its trials and records."""
        return (self.solver.name, self.solver.version, *sorted(self.config.items()))

    def trial(self, outcome: str, **fields: Any) -> Trial:
        name, version = self.solver.name, self.solver.version
        return Trial(solver=name, solver_version=version, config=self.config, outcome=outcome, **fields)


@dataclass(kw_only=True, eq=False)
class Job:
    """All the work on one problem. The supervisor fills in the fields that follow `time_limit_s`.

    Each kind of job adds `steps(bench) -> Steps`, which runs in the worker and returns the result.
    """

    problem: Problem
    timed: bool = True
    hang_timeout_s: float = HANG_TIMEOUT_S
    time_limit_s: float | None = None
    trials: dict[Identity, Trial] = field(default_factory=dict)
    elapsed_s: float = 0.0  # in workers that have since been replaced
    setbacks: int = 0  # workers lost while no candidate was running
    result: Any = None
    failure: str | None = None  # why there is no result


def pytorch_runs(problem: Problem) -> bool:
    """Whether PyTorch has anything to compare with. It has no 8-bit kernels, and pads only a forward pass."""
    if isinstance(problem, Conv):
        return not problem.is_quantised and (problem.direction == "fwd" or not problem.is_padded_unevenly)
    return isinstance(problem, Norm)
