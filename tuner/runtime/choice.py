"""A way to run one problem, and where it came from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from solvers.device import Device
from solvers.plan import Plan
from solvers.problem import Problem
from solvers.registry import all_solvers
from solvers.solver import Config
from tuner.settings import Settings


@dataclass(frozen=True)
class Solution:
    """`source` is "user", "shipped" or "predicted". A prediction has no time."""

    solver: str
    config: Config
    time_us: float | None
    source: str
    problem: Problem = field(repr=False)
    device: Device = field(repr=False)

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
        return all(settings.kernels.contains(each, self.device.architecture) for each in self.plan.kernels)

    @property
    def config_text(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.config.items())


@dataclass(frozen=True)
class Choice:
    """What a find mode gives. `others` may be worked out on demand, and can be gone through once."""

    best: Solution
    others: Iterable[Solution]
    is_final: bool = True  # False if a search had to be put off
