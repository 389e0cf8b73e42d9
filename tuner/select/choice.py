"""A way to run one problem, and where it came from."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from perfdb import Trial
from solvers.caching import cached_property
from solvers.device import Device
from solvers.plan import LibraryCall, Plan
from solvers.problem import Problem
from solvers.registry import all_solvers
from solvers.solver import Config
from tuner.settings import Settings

TIE_RATIO = 1.03
_LIBRARY_LAUNCHES = 2.5  # what a cuBLASLt call costs the host, in launches of our own


class NotTunedError(LookupError):
    """The find mode is "db-only", and no record serves the problem."""


class NoSolverError(ValueError):
    """The solver filter or the workspace limit leaves nothing that can run the problem."""


@dataclass(frozen=True)
class Solution:
    """`source` is "user", "shipped", "job" or "predicted". A prediction has no time."""

    solver: str
    config: Config
    time_us: float | None
    source: str
    problem: Problem = field(repr=False)
    device: Device = field(repr=False)
    pytorch_us: float | None = field(default=None, repr=False)  # where it was measured beside this
    measured_at: float = field(default=0, repr=False)  # in seconds since 1970, if a job measured that

    @cached_property
    def identity(self) -> Hashable:
        return self.solver, *sorted(self.config.items())

    @cached_property
    def plan(self) -> Plan:
        return all_solvers()[self.solver].plan(self.problem, self.device, self.config)

    @cached_property
    def cost_us(self) -> float:
        """The solver's rough guess, which is no measurement."""
        return all_solvers()[self.solver].cost_us(self.problem, self.device, self.config)

    @property
    def workspace_bytes(self) -> int:
        return self.plan.workspace_bytes

    def fits(self, settings: Settings) -> bool:
        """Whether the workspace is within the limit. Without one, nothing needs planning."""
        return settings.workspace_limit is None or settings.allows_workspace(self.workspace_bytes)

    def is_compiled(self, settings: Settings) -> bool:
        architecture = self.device.architecture
        return all(settings.kernels.contains(kernel, architecture) for kernel in self.plan.kernels)

    def as_trial(self, time_us: float | None) -> Trial:
        """Without a time, its result was wrong."""
        return Trial(
            solver=self.solver,
            solver_version=all_solvers()[self.solver].version,
            config=dict(self.config),
            workspace_bytes=self.workspace_bytes,
            time_us=time_us,
            outcome="ok" if time_us else "wrong",
            detail="" if time_us else "it disagreed with PyTorch",
        )

    @property
    def config_text(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.config.items())


def _launch_cost(solution: Solution) -> float:
    return sum(_LIBRARY_LAUNCHES if isinstance(step, LibraryCall) else 1 for step in solution.plan.steps)


def cheapest_launch_first(solutions: Sequence[Solution], times_us: Sequence[float]) -> list[Solution]:
    """Of solutions in order of time, those that all but tie with the first are put in order of host cost."""
    tied = sum(time_us <= TIE_RATIO * times_us[0] for time_us in times_us)
    return [*sorted(solutions[:tied], key=_launch_cost), *solutions[tied:]] if tied > 1 else [*solutions]


def fastest_first(measured: Sequence[Solution]) -> list[Solution]:
    return cheapest_launch_first(measured, [solution.time_us or 0 for solution in measured])
